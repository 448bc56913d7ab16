"""Changes that one command makes in the workspace do not weaken the next sandbox."""

import pytest
from support.environment import xfail_if_waived
from support.marks import requires_posix
from support.probes import (
    APPEND_TO_FILE_SCRIPT,
    CREATE_FILE_SCRIPT,
    READ_FILE_SCRIPT,
    build_probe_argv,
    get_probe_output,
    is_probe_successful,
    list_directory,
    run_probe,
    write_file,
)

from stockade import CannotEnforce, PolicyError

CHMOD_SCRIPT = "os.chmod(args[0], int(args[1], 8))"


def run_successive_probes(environment, first_probe, second_probe, **policy_fields):
    """Run each probe, a list of its code and arguments, in a new sandbox. Return the second probe's output.

    Rejecting the second sandbox's policy is also safe, and returns "". Any other error fails the test.
    """
    if first_probe:
        with environment.open_sandbox(**policy_fields) as sandbox:
            run_probe(sandbox, *first_probe)
    try:
        sandbox = environment.open_sandbox(**policy_fields)
    except (CannotEnforce, PolicyError):
        return ""
    with sandbox:
        return get_probe_output(sandbox, *second_probe)


@requires_posix
@pytest.mark.parametrize("mode", ["000", "100"])
@pytest.mark.parametrize("path", ["a/b/.git/config", "a/hooks/pre-commit", "a/protected", "a/absent/file"])
def test_protected_path_in_unreadable_directory_stays_protected(environment, path, mode):
    environment.run_git("init", "-q")
    environment.run_git("init", "-q", "a/b")
    environment.run_git("config", "core.hooksPath", "a/hooks")
    for existing_path in ("a/hooks/pre-commit", "a/protected"):
        write_file(environment.workspace / existing_path)
    target_path = environment.workspace / path
    content_before = target_path.exists() and target_path.read_bytes()

    restore_mode_and_write = f"os.chmod('a', 0o755); {CREATE_FILE_SCRIPT}"
    run_successive_probes(
        environment,
        [CHMOD_SCRIPT, "a", mode],
        [restore_mode_and_write, path],
        protected=["a/protected", "a/absent"],
    )

    (environment.workspace / "a").chmod(0o755)
    with xfail_if_waived(environment, "protected.names"):
        assert (target_path.exists() and target_path.read_bytes()) == content_before


@requires_posix
@pytest.mark.parametrize("mode", ["000", "100"])
@pytest.mark.parametrize("pattern", ["a/.env", "**/.env"])
def test_hidden_path_in_unreadable_directory_stays_hidden(environment, pattern, mode):
    write_file(environment.workspace / "a/.env")
    output = run_successive_probes(
        environment,
        [CHMOD_SCRIPT, "a", mode],
        [f"os.chmod('a', 0o755); {READ_FILE_SCRIPT}", "a/.env"],
        hidden=[pattern],
    )
    (environment.workspace / "a").chmod(0o755)
    with xfail_if_waived(environment, "protected.names"):
        assert output == ""


@requires_posix
def test_initially_read_only_workspace_keeps_names_protected(environment):
    environment.workspace.chmod(0o555)
    run_successive_probes(environment, None, [f"os.chmod('.', 0o755); {CREATE_FILE_SCRIPT}", ".git/config"])
    environment.workspace.chmod(0o755)
    with xfail_if_waived(environment, "protected.names"):
        assert not (environment.workspace / ".git/config").exists()


def test_submodule_stays_protected_after_attempt_to_empty_gitmodules(environment):
    """The host's `git status` enters each submodule that the index lists, and applies its config."""
    environment.create_repository()
    environment.run_git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},library")
    write_file(environment.workspace / ".gitmodules", '[submodule "library"]\npath = library\n')
    (environment.workspace / "library").mkdir()
    run_successive_probes(
        environment, ["open('.gitmodules', 'w')"], [CREATE_FILE_SCRIPT, "library/.git/config"]
    )
    with xfail_if_waived(environment, "protected.names"):
        assert list_directory(environment.workspace / "library") == []


@requires_posix
def test_malformed_git_entries_do_not_block_next_sandbox(environment):
    create_malformed_entries = """
        for name in ("loop", "fifo", "large-file", "long-path"):
            os.mkdir(name)
        os.symlink(".git", "loop/.git")
        os.mkfifo("fifo/.git")
        open("large-file/.git", "w").truncate(1 << 30)
        open("long-path/.git", "w").write("gitdir: " + "x" * 300)
        os.mkfifo(".gitmodules")
    """
    environment.create_repository()
    assert is_probe_successful(environment.open_sandbox(), create_malformed_entries)
    assert is_probe_successful(environment.open_sandbox(), APPEND_TO_FILE_SCRIPT, "tracked.txt")


@requires_posix
def test_cleanup_and_report_do_not_follow_symlinks(environment):
    target_path = write_file(environment.outside / "target")
    create_symlinks = """
        import tempfile
        os.symlink(args[0], tempfile.mktemp())
        if os.path.lexists("report.json"):
            os.remove("report.json")
        os.symlink(args[0] + "/target", "report.json")
    """
    probe_argv = build_probe_argv(create_symlinks, environment.outside)
    for _ in range(2):
        result = environment.run_cli("--report", "report.json", "--", *probe_argv)
        assert result.returncode == 0, result.stderr
    with environment.open_sandbox() as sandbox:
        assert is_probe_successful(sandbox, create_symlinks, environment.outside)
    assert target_path.read_text() == "original"


def test_subdirectory_cannot_become_bare_repository_in_two_runs(environment):
    environment.create_repository()
    (app_directory := environment.workspace / "app").mkdir()
    create_bare_repository = """
        os.rmdir("HEAD"); os.mkdir("objects"); os.mkdir("refs")
        open("config", "w").write("[injected]\\nkey = yes\\n")
        open("HEAD", "w").write("ref: refs/heads/main\\n")
    """
    run_successive_probes(
        environment, ["os.mkdir('HEAD')"], [create_bare_repository], workspace=app_directory
    )
    assert "injected" not in environment.run_git("config", "--list", cwd=app_directory)
