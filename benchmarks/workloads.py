"""Creates the workspaces, the home directory and the peer installations that the benchmarks use."""

import json
import shutil
import subprocess
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
CODEX_CONFIG = (
    "check_for_update_on_startup = false\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
)
SRT_SETTINGS = {
    "network": {"allowedDomains": [], "deniedDomains": []},
    "filesystem": {"denyRead": ["~/.ssh"], "allowWrite": ["."], "denyWrite": []},
}


def ensure_directory(directory, populate_directory):
    """Create `directory` and call `populate_directory` on it, unless an earlier run completed both."""
    marker_path = directory.with_name(f"{directory.name}.done")
    if not marker_path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        populate_directory(directory)
        marker_path.touch()
    return directory


def install_npm_packages(directory, *packages):
    subprocess.run(
        ["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory, *packages], check=True
    )


def install_peers(directory):
    install_npm_packages(directory, "@openai/codex", "@anthropic-ai/sandbox-runtime")
    (directory / "srt.json").write_text(json.dumps(SRT_SETTINGS))


def create_home(directory):
    """Create a developer's home directory, with credential stores to hide and caches to overlay."""
    for name in (".ssh", ".aws", ".gnupg", ".config/gh", ".cache", ".npm", ".cargo", ".codex"):
        (directory / name).mkdir(parents=True)
    (directory / ".netrc").touch()
    (directory / ".gitconfig").write_text("[user]\nname = Benchmark\nemail = benchmark@example.com\n")
    (directory / ".codex/config.toml").write_text(CODEX_CONFIG)
    (directory / "stockade.toml").write_text('hidden = [".env"]\nprotected = [".github"]\n')


def create_empty_repository(directory):
    subprocess.run(["git", "init", "-q", directory], check=True)


def create_typical_repository(directory):
    subprocess.run(["git", "clone", "-q", REPOSITORY_ROOT, directory], check=True)
    install_npm_packages(directory, "eslint", "jest", "typescript", "webpack")


def create_file_tree(directory, file_count):
    """Create a repository with ten subdirectories per directory, and 100 files in each leaf directory."""
    create_empty_repository(directory)
    leaf_count = file_count // 100
    for leaf_index in range(leaf_count):
        (leaf_directory := directory.joinpath(*str(leaf_count + leaf_index)[1:])).mkdir(parents=True)
        for file_index in range(100):
            (leaf_directory / f"{file_index}.txt").touch()


WORKSPACE_CREATORS = {
    "empty": create_empty_repository,
    "repository": create_typical_repository,
    "100,000 files": lambda directory: create_file_tree(directory, 100_000),
    "1,000,000 files": lambda directory: create_file_tree(directory, 1_000_000),
}
