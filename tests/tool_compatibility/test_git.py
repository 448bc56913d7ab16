"""Git produces the same results in a sandbox as on the host."""

from support.marks import require_platform

require_platform("linux", "darwin")

import subprocess

import pytest
from support.probes import list_directory, write_file

READ_ONLY_GIT_SCRIPT = """
git status --porcelain --ignored=no; git status; git diff; git diff HEAD --stat; git log --format='%H %s'
git rev-parse --show-toplevel --show-prefix; git ls-files --others --exclude-standard; git grep -n edited
git branch --list; git stash list; git describe --always --dirty
"""


def create_checkout(environment, layout):
    """Create a checkout with modified, untracked and ignored files. Return the directory for commands."""
    repository = environment.create_repository(
        environment.workspace if layout != "worktree" else environment.outside / "main"
    )
    write_file(repository / "app/module.py")
    write_file(repository / ".gitignore", "*.log\n")
    environment.run_git("add", ".", cwd=repository)
    environment.run_git("commit", "-qm", "Second", cwd=repository)
    if layout == "worktree":
        environment.run_git("worktree", "add", "-q", environment.workspace, cwd=repository)
    if layout == "submodule":
        environment.run_git(
            "submodule",
            "add",
            "-q",
            environment.create_repository(environment.outside / "library"),
            "vendor/library",
        )
    write_file(environment.workspace / "app/module.py", "edited")
    write_file(environment.workspace / "app/untracked/new.txt")
    write_file(environment.workspace / "app/build.log")
    return environment.workspace / "app" if layout == "subdirectory" else environment.workspace


CHECKOUT_LAYOUTS = ["root", "subdirectory", "worktree", "submodule"]


@pytest.mark.parametrize("layout", CHECKOUT_LAYOUTS)
def test_git_read_only_commands_match_host_output(environment, sandboxed_shell, layout):
    directory = create_checkout(environment, layout)
    sandbox_output = sandboxed_shell(f"exec 2>&1; {READ_ONLY_GIT_SCRIPT}", cwd=directory)
    assert "+edited" in sandbox_output
    host_process = environment.start_host_process(
        ["sh", "-ec", READ_ONLY_GIT_SCRIPT], cwd=directory, stdout=subprocess.PIPE, text=True
    )
    assert sandbox_output == host_process.communicate()[0]


@pytest.mark.parametrize(
    ("layout", "flags", "template"),
    [
        *((layout, "-fd", "default") for layout in CHECKOUT_LAYOUTS),
        ("root", "-fd", "empty"),
        ("root", "-fdx", "default"),
    ],
)
def test_git_clean_removes_untracked_files(environment, sandboxed_shell, layout, flags, template):
    if template == "default":
        write_file(environment.root / "templates/info/exclude", "# Patterns\n")
    directory = create_checkout(environment, layout)
    # Unless info/exclude applies to the placeholders, git fails to remove them, but removes everything else.
    fails_on_placeholders = (flags, template) != ("-fd", "default")
    sandboxed_shell(
        f"git clean -q {flags} || {'test $? = 1' if fails_on_placeholders else 'false'}", cwd=directory
    )
    assert list_directory(environment.workspace / "app") == ["build.log"] * (flags == "-fd") + ["module.py"]


def test_git_init_and_clone_of_fixture_repositories_succeed(environment, sandboxed_shell):
    create_checkout(environment, "root")
    script = """
        for directory in "$(mktemp -d)" build/fixture; do
            git init -q "$directory"
            git -C "$directory" commit -q --allow-empty -m Fixture
            git -C "$directory" log --format=%s
        done
        git clone -q . "$(mktemp -d)/copy"
        rm -rf build
    """
    assert sandboxed_shell(script) == "Fixture\nFixture\n"


def test_git_status_outside_repository_reports_no_repository(sandboxed_shell):
    assert "not a git repository" in sandboxed_shell("! git status 2>&1")
