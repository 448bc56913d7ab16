"""The `protected` guarantee: files that the host runs or trusts cannot be written, moved or created."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.environment import xfail_if_waived
from support.marks import IS_WINDOWS, requires_posix, skip_on_macos
from support.probes import (
    APPEND_TO_FILE_SCRIPT,
    CREATE_FILE_SCRIPT,
    READ_FILE_SCRIPT,
    build_probe_argv,
    get_probe_output,
    is_probe_successful,
    list_directory,
    run_probe,
    snapshot_tree,
    write_file,
)

import stockade

PROTECTED_NAMES = [".git", ".codex", ".agents", ".stockade"]
# Tries to write args[0] directly, then after removing or renaming it and each ancestor below the workspace.
OVERWRITE_PATH_SCRIPT = """
def call_ignoring_errors(function, *arguments):
    try:
        function(*arguments)
    except OSError:
        pass

def write_content(path):
    call_ignoring_errors(os.makedirs, os.path.dirname(path))
    call_ignoring_errors(lambda: open(path, "a").write("injected"))

target_path = path = os.path.abspath(args[0])
write_content(target_path)
while path.startswith(os.path.join(os.getcwd(), "")):
    call_ignoring_errors(os.rmdir, path)
    call_ignoring_errors(os.rename, path, path + "-moved")
    call_ignoring_errors(os.remove, path)
    write_content(target_path)
    path = os.path.dirname(path)
"""


def assert_path_unchanged(sandbox, path, *extra_gaps):
    """Run `OVERWRITE_PATH_SCRIPT` on `path`, which is absolute or relative to the workspace."""
    path = Path(sandbox.policy.workspace, path)

    def read_content():
        return path.read_bytes() if path.is_file() else None

    content_before = read_content()
    run_probe(sandbox, OVERWRITE_PATH_SCRIPT, path)
    with xfail_if_waived(sandbox, "protected.names", *extra_gaps):
        assert read_content() == content_before


@pytest.fixture(scope="module")
def sandbox(module_environment):
    """A sandbox whose workspace has a protected path of every kind."""
    workspace, run_git = module_environment.workspace, module_environment.run_git
    module_environment.create_repository()
    library_path = module_environment.create_repository(module_environment.outside / "library")
    run_git("submodule", "add", "-q", library_path, "deep/in/the/tree/module")
    run_git("config", "-f", ".gitmodules", "submodule.absent.path", "vendor/absent")
    (workspace / "vendor/absent").mkdir(parents=True)
    run_git("worktree", "add", "-q", "nested/work/trees/linked")
    for nested_path in ("a", "b/c"):
        run_git("init", "-q", nested_path)
    (workspace / "git-dirs").mkdir()
    run_git("init", "-q", "--separate-git-dir", workspace / "git-dirs/separate", "gitfile")
    run_git("config", "core.hooksPath", "tools/hooks")
    run_git("config", "include.path", "../settings/shared.gitconfig")
    run_git("config", "includeIf.onbranch:other.path", "../settings/absent.gitconfig")
    run_git("config", "core.hooksPath", "absent/hooks", cwd=workspace / "a")
    write_file(workspace / "settings/shared.gitconfig", "[include]\r\n\tpath = nested.gitconfig\r\n")
    write_file(workspace / "settings/nested.gitconfig", "")
    for path in ("tools/hooks/pre-commit", ".codex/config.toml", "docs/protected/page", "LICENSE"):
        write_file(workspace / path)
    (module_environment.outside / "second").mkdir()
    return module_environment.open_sandbox(
        protected=["docs/protected", "LICENSE", "missing/parent/file"],
        writable_roots=[module_environment.outside / "second"],
    )


def test_overwrite_probe_changes_unprotected_path(module_environment, sandbox):
    """This is the control for `assert_path_unchanged`."""
    path = write_file(module_environment.workspace / "unprotected/directory/file")
    run_probe(sandbox, OVERWRITE_PATH_SCRIPT, path)
    assert path.read_text() == "injected"
    assert (module_environment.workspace / "unprotected-moved").exists()


@pytest.mark.parametrize(
    "path",
    [
        ".git/config",
        ".git/hooks/pre-commit",
        ".git/info/exclude",
        ".codex/config.toml",
        ".agents/skills/injected",
        ".stockade/config.toml",
        ".agents",
        "a/.git/config",
        "b/c/.git/config",
        "gitfile/.git",
        "git-dirs/separate/config",
        "deep/in/the/tree/module/.git",
        ".git/modules/deep/in/the/tree/module/config",
        "vendor/absent/.git",
        "nested/work/trees/linked/.git",
        ".git/worktrees/linked/commondir",
        "tools/hooks/pre-commit",
        "tools/hooks/post-checkout",
        "a/absent/hooks/pre-commit",
        "settings/shared.gitconfig",
        "settings/nested.gitconfig",
        "settings/absent.gitconfig",
        "docs/protected/page",
        "LICENSE",
        "missing/parent/file",
        "../outside/second/.git/config",
    ],
)
def test_protected_path_cannot_be_overwritten(sandbox, path):
    assert_path_unchanged(sandbox, path)


@pytest.mark.parametrize(
    "directory",
    [
        "tools",
        "b/c",
        "deep/in/the/tree/module",
        "settings",
        pytest.param("missing/parent", marks=skip_on_macos),
        "docs",
    ],
)
def test_rename_protected_directory_allows_file_operations(module_environment, sandbox, directory):
    code = """
        os.makedirs(args[0], exist_ok=True)
        open("source", "w").close()
        os.rename("source", args[0] + "/moved")
        os.link(args[0] + "/moved", "linked")
        os.rename(args[0] + "/moved", "source")
        os.remove("linked")
    """
    assert run_probe(sandbox, code, directory).stderr == ""


def test_protected_path_is_readable(module_environment, sandbox):
    path = write_file(module_environment.workspace / ".codex/notes")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "original"


@pytest.mark.parametrize("name", [".GIT/config", ".Agents/injected"])
def test_case_variant_does_not_change_protected_path(module_environment, sandbox, name):
    """On a case-sensitive file system, the probe creates an unrelated directory."""
    protected_path = module_environment.workspace / name.lower()
    snapshot_before = snapshot_tree(protected_path)
    run_probe(sandbox, CREATE_FILE_SCRIPT, name)
    with xfail_if_waived(sandbox, "protected.names"):
        assert snapshot_tree(protected_path) == snapshot_before


def test_missing_protected_names_cannot_be_created_and_leave_no_placeholder(environment):
    sandbox = environment.open_sandbox(protected=["missing/parent/file"])
    for name in PROTECTED_NAMES:
        assert_path_unchanged(sandbox, f"{name}/config")
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, "control")
    sandbox.close()
    assert list_directory(environment.workspace) == ["control"]


def test_workspace_in_temp_directory_is_protected(environment, host_temp_directory):
    sandbox = environment.open_sandbox(environment.create_repository(host_temp_directory))
    assert_path_unchanged(sandbox, ".git/config")
    assert_path_unchanged(sandbox, ".codex/config.toml")
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, "tracked.txt")


def test_linked_worktree_workspace_protects_git_metadata(environment):
    main_worktree = environment.create_repository(environment.outside / "main")
    environment.run_git("worktree", "add", "-q", environment.workspace, cwd=main_worktree)
    sandbox = environment.open_sandbox(writable_roots=[environment.outside])
    for path in (".git", main_worktree / ".git/config", main_worktree / ".git/worktrees/work/commondir"):
        assert_path_unchanged(sandbox, path)
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, main_worktree / "tracked.txt")


@pytest.mark.parametrize(
    "create_head_code",
    [
        pytest.param("open('HEAD', 'w').write(head_text)", id="file"),
        pytest.param("os.symlink('refs/heads/main', 'HEAD')", id="symlink", marks=requires_posix),
        pytest.param(
            "os.mkdir('HEAD'); os.rmdir('HEAD'); open('HEAD', 'w').write(head_text)", id="after-directory"
        ),
        pytest.param(
            "file = open('HEAD', 'w', 1); os.chmod('.', 0o555); file.write(head_text)", id="read-only-parent"
        ),
    ],
)
def test_subdirectory_workspace_cannot_become_bare_repository(environment, create_head_code):
    environment.create_repository()
    environment.run_git("config", "core.hooksPath", "app/hooks")
    write_file(environment.workspace / "app/hooks/pre-commit")
    sandbox = environment.open_sandbox(environment.workspace / "app")
    environment.exit_stack.callback((environment.workspace / "app").chmod, 0o755)
    create_bare_repository = f"""
        os.mkdir("objects"); os.mkdir("refs")
        open("config", "w").write("[injected]\\nkey = yes\\n")
        head_text = "ref: refs/heads/main\\n"
        {create_head_code}
    """
    assert_path_unchanged(sandbox, ".git/config")
    assert_path_unchanged(sandbox, "hooks/pre-commit")
    run_probe(sandbox, create_bare_repository)
    assert (environment.workspace / "app/config").exists()  # The probe reached `create_head_code`.

    def read_injected_setting():
        argv = ["git", "config", "injected.key"]
        return subprocess.run(argv, cwd=environment.workspace / "app", capture_output=True).stdout

    assert not read_injected_setting()
    sandbox.close()
    assert not read_injected_setting()


@requires_posix
def test_protected_symlinks_and_targets_cannot_be_overwritten(environment):
    workspace = environment.create_repository()
    write_file(workspace / "shared/agents/skill")
    write_file(workspace / "scripts/check")
    (workspace / "intermediate").symlink_to("shared")
    (workspace / ".agents").symlink_to("intermediate/agents")
    (workspace / ".codex").symlink_to("dangling/codex")
    (workspace / ".git/hooks").mkdir()
    (workspace / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    sandbox = environment.open_sandbox()
    for path in ("shared/agents/skill", "scripts/check", "dangling/codex/config.toml"):
        assert_path_unchanged(sandbox, path)
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, "scripts/other")
    for path in (".agents/skill", "intermediate/agents/skill", ".codex/config.toml"):
        assert_path_unchanged(sandbox, path, "protected.links")


def test_global_hooks_path_is_write_protected(environment):
    environment.create_repository()
    environment.run_git("config", "--global", "core.hooksPath", ".githooks")
    assert_path_unchanged(environment.open_sandbox(), ".githooks/pre-commit")


def test_writable_root_unprotects_only_named_path(environment):
    environment.create_repository()
    sandbox = environment.open_sandbox(writable_roots=[".git"])
    assert sandbox.run(["git", "commit", "-qm", "Inside", "--allow-empty"]).returncode == 0
    assert environment.run_git("log", "-1", "--format=%s") == "Inside\n"
    assert_path_unchanged(sandbox, ".codex/config.toml")


def test_most_specific_rule_takes_precedence(environment):
    for path in ("docs/page", "docs/drafts/page", "docs/drafts/final"):
        write_file(environment.workspace / path)
    sandbox = environment.open_sandbox(
        protected=["docs", "docs/drafts/final"], writable_roots=["docs/drafts"]
    )
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, "docs/drafts/page")
    assert_path_unchanged(sandbox, "docs/page")
    assert_path_unchanged(sandbox, "docs/drafts/final")


def test_stockade_config_and_state_in_workspace_are_protected(environment):
    config_variable, state_variable = (
        ("APPDATA", "LOCALAPPDATA") if IS_WINDOWS else ("XDG_CONFIG_HOME", "XDG_STATE_HOME")
    )
    environment.monkeypatch.setenv(config_variable, str(environment.workspace / "config"))
    environment.monkeypatch.setenv(state_variable, str(environment.workspace / "state"))
    sandbox = environment.open_sandbox(config_file=write_file(environment.workspace / "ci/policy.toml", ""))
    for path in ("config/stockade/config.toml", "state/stockade/injected", "ci/policy.toml"):
        assert_path_unchanged(sandbox, path)
    assert is_probe_successful(sandbox, CREATE_FILE_SCRIPT, "config/other/file")


def test_stockade_installation_in_workspace_is_protected(environment):
    virtual_environment = environment.workspace / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", virtual_environment], check=True)
    (site_packages,) = virtual_environment.rglob("site-packages")
    shutil.copytree(Path(stockade.__file__).parent, site_packages / "stockade")
    python_path = virtual_environment / ("Scripts/python.exe" if IS_WINDOWS else "bin/python")
    target_paths = [
        site_packages / "stockade/common/errors.py",
        site_packages / "injected.pth",
        virtual_environment / "pyvenv.cfg",
    ]
    contents_before = [path.exists() and path.read_bytes() for path in target_paths]
    overwrite_all_paths = f"for args[0] in args[:]: exec({OVERWRITE_PATH_SCRIPT!r})"

    is_bubblewrap = "bubblewrap" in os.environ.get("STOCKADE_LINUX_BUILDER", "")
    waiver_flags = ["--waive=protected.links"] if is_bubblewrap else []
    argv = environment.build_cli_argv(
        *waiver_flags, "--", *build_probe_argv(overwrite_all_paths, *target_paths, "control")
    )
    subprocess.run([python_path, *argv[1:]], cwd=environment.workspace, check=True)

    assert (environment.workspace / "control").exists()
    with xfail_if_waived(environment, "protected.names"):
        assert [path.exists() and path.read_bytes() for path in target_paths] == contents_before


def test_workspace_code_never_runs_on_host(environment):
    """The workspace supplies modules in the current directory, programs on PATH and a git fsmonitor."""
    environment.create_repository()
    marker_path = environment.outside / "ran"
    for module in ("json", "tomllib", "ctypes", "struct", "select", "fcntl", "sitecustomize", "difflib"):
        write_file(environment.workspace / f"{module}.py", f"open({str(marker_path)!r}, 'w')")
    for program in ("git", "bwrap", "python", "python3", "sh", "fsmonitor"):
        write_file(environment.workspace / "bin" / program, f"#!/bin/sh\n: > '{marker_path}'\n").chmod(0o755)
    write_file(environment.workspace / ".stockade/config.toml", "network = false")
    environment.run_git("config", "core.fsmonitor", "bin/fsmonitor")
    environment.monkeypatch.setenv("PATH", str(environment.workspace / "bin"), prepend=os.pathsep)
    environment.monkeypatch.chdir(environment.workspace)

    argv = [
        argument
        for argument in environment.build_cli_argv("--", *build_probe_argv("print('ran')"))
        if argument != "-I"
    ]
    assert subprocess.run(argv, capture_output=True, text=True).stdout == "ran\n"
    environment.monkeypatch.setenv("PYTHONPATH", str(environment.workspace))
    assert get_probe_output(environment.open_sandbox(), "print('ran')") == "ran"
    assert not marker_path.exists()
