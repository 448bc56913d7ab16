"""The resolution of a policy against the file system."""

import os
import subprocess

import pytest

from stockade import Policy, PolicyError
from stockade.policy import globs
from stockade.policy.base.host_info import HostInfo
from stockade.policy.resolver import refresh_rules, resolve_path, resolve_policy


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def workspace(home):
    (home / "project").mkdir()
    return home / "project"


def build_rules(home, environ=None, windows_drives=(), **policy_fields):
    """Resolve a policy for a Linux host. The default workspace is that of the `workspace` fixture."""
    host = HostInfo("linux", (str(home),), environ or {}, (), windows_drives)
    return resolve_policy(Policy(**{"workspace": home / "project"} | policy_fields), host)


def get_access(rules, path):
    return rules.match_rule(resolve_path(str(path), rules.policy.workspace)).access


def run_git(directory, *args):
    options = ["-c", "user.name=T", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *options, *map(str, args)], cwd=directory, check=True, capture_output=True)


def create_fake_repository(directory, config_text):
    (directory / ".git").mkdir(parents=True)
    (directory / ".git/HEAD").touch()
    (directory / ".git/config").write_text(config_text)


def test_default_policy_sets_expected_access(home):
    rules = build_rules(home)
    assert get_access(rules, "src/a.py") == get_access(rules, ".gitignore") == "write"
    assert {get_access(rules, f"{name}/x") for name in (".git", ".codex", ".agents", ".stockade")} == {"read"}
    assert get_access(rules, "../.ssh/id_rsa") == get_access(rules, "../.local/state/stockade/x") == "hidden"
    assert get_access(rules, "/etc/passwd") == "read"


def test_protected_name_as_writable_root_unprotects_only_that_name(home, workspace):
    run_git(workspace, "init")
    rules = build_rules(home, writable_roots=[".git"])
    assert get_access(rules, ".git/config") == get_access(rules, ".git/.codex") == "write"
    assert get_access(rules, ".codex") == "read"


def test_protected_entry_never_unhides_path(home, workspace):
    (workspace / ".codex").symlink_to(home / ".ssh/id_rsa")
    rules = build_rules(home, protected=[home / ".ssh"])
    assert get_access(rules, home / ".ssh/id_rsa") == get_access(rules, home / ".ssh") == "hidden"


def test_unhidden_path_gets_access_of_enclosing_rule(home, workspace):
    (workspace / "keys").mkdir()
    rules = build_rules(home, hidden=["keys"], unhidden=["keys/public", home / ".ssh/known_hosts"])
    assert (get_access(rules, "keys/private"), get_access(rules, "keys/public")) == ("hidden", "write")
    assert get_access(rules, home / ".ssh/id_rsa") == "hidden"
    assert rules.match_rule(str(home / ".ssh/known_hosts")).is_readable
    assert not rules.match_rule(str(home / ".ssh/known_hosts")).is_writable


def test_hidden_overrides_unhidden_for_same_path(home):
    assert get_access(build_rules(home, hidden=["x"], unhidden=["x"]), "x") == "hidden"


def test_glob_matches_dotfiles_at_any_depth_without_following_symlinks(home, workspace):
    for name in (".env", "a/b/.env", "a/env", "[id]/page", "../elsewhere/.env"):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).touch()
    (workspace / "link").symlink_to(home / "elsewhere")
    rules = build_rules(home, hidden=["**/*.env", "[id]"])
    hidden_paths = {rule.path for rule in rules.sorted_rules if rule.kind == "hidden"}
    assert hidden_paths == {str(workspace / name) for name in (".env", "a/b/.env", "[id]")}


def test_glob_over_match_limit_is_rejected(home, workspace, monkeypatch):
    monkeypatch.setattr(globs, "MAX_MATCH_COUNT", 3)
    for index in range(5):
        (workspace / str(index)).touch()
    with pytest.raises(PolicyError, match="narrow the pattern"):
        build_rules(home, hidden=["*"])


@pytest.mark.parametrize("field", ["writable_roots", "unhidden"])
def test_grant_through_symlink_in_workspace_is_rejected(home, workspace, field):
    (workspace / "build").symlink_to(home / ".ssh")
    with pytest.raises(PolicyError, match="could have created"):
        build_rules(home, **{field: ["build"]})


def test_workspace_through_symlink_outside_writable_roots_is_resolved(home, workspace):
    (home / "current").symlink_to(workspace)
    assert build_rules(home, workspace=home / "current").policy.workspace == str(workspace)


@pytest.mark.parametrize("field", ["workspace", "writable_roots", "hidden", "protected", "unhidden"])
def test_symlink_loop_raises_policy_error(home, field):
    (home / "a").symlink_to("b")
    (home / "b").symlink_to("a")
    with pytest.raises(PolicyError, match="cannot be resolved"):
        build_rules(home, **{field: home / "a" if field == "workspace" else [home / "a"]})


def test_home_directory_or_ancestor_as_workspace_is_rejected(home):
    for directory in (home, home.parent, "/"):
        with pytest.raises(PolicyError, match="home directory"):
            build_rules(home, workspace=directory)


def test_malformed_git_files_neither_block_nor_fail_resolution(home, workspace):
    for name, text in {"a": "gitdir: \0", "b": "gitdir: " + "x/" * 5000, "c": "gitdir: ../c/.git"}.items():
        (workspace / name).mkdir()
        (workspace / name / ".git").write_text(text)
    (workspace / "d").mkdir()
    os.mkfifo(workspace / "d/.git")
    (workspace / "e/.git").mkdir(parents=True)
    (workspace / "e/.git/HEAD").touch()
    (workspace / "e/.git/config").write_text(
        '[include]\npath = config\npath = "\0"\n[core]\nhooksPath = "\0"'
    )
    (workspace / "e/.gitmodules").write_text('[submodule "s"]\npath = .\npath = \0\npath = ..')
    (workspace / ".codex").symlink_to(".codex")
    rules = build_rules(home)
    assert {get_access(rules, f"{name}/.git") for name in "abcde"} == {"read"}
    assert str(workspace / ".codex") in rules.get_rename_protected_paths()


def test_hooks_and_included_config_are_protected(home, workspace):
    run_git(workspace, "init")
    run_git(workspace, "config", "include.path", "../shared.gitconfig")
    (workspace / "shared.gitconfig").write_text(
        '\ufeff[core]\r\n\thooksPath = "tools/my hooks" # comment\r\n'
    )
    (workspace / ".git/hooks/pre-commit").symlink_to("../../scripts/lint")
    (home / ".gitconfig").write_text("[core]\nhookspath = .githooks\n")
    rules = build_rules(home)
    for path in ("shared.gitconfig", "tools/my hooks/pre-push", "scripts/lint", ".githooks/x"):
        assert get_access(rules, path) == "read"
    assert get_access(rules, "tools/other") == "write"
    assert str(workspace / "tools") in rules.get_rename_protected_paths()


def test_deep_submodule_with_emptied_gitmodules_stays_protected(home, workspace):
    (home / "library").mkdir()
    run_git(home / "library", "init")
    run_git(home / "library", "commit", "--allow-empty", "-m", "first")
    run_git(workspace, "init")
    run_git(workspace, "submodule", "add", home / "library", "a/b/c/d")
    (workspace / ".gitmodules").write_text("")
    assert get_access(build_rules(home), "a/b/c/d/.git") == "read"


def test_refresh_does_not_resolve_granted_path_again(home):
    (home / "out").mkdir()
    rules = build_rules(home, writable_roots=[home / "out"])
    (home / "out").rmdir()
    (home / "out").symlink_to(home / ".ssh")
    assert refresh_rules(rules).match_rule(str(home / ".ssh/id_rsa")).access == "hidden"


def test_wsl_drive_is_hidden_except_for_granted_paths(home, tmp_path):
    drive = tmp_path / "mnt/c"
    (drive / "src/app").mkdir(parents=True)
    rules = build_rules(
        home, workspace=drive / "src/app", windows_drives=(str(drive),), unhidden=[drive / "data"]
    )
    assert (
        get_access(rules, drive / "Windows/System32/cmd.exe")
        == get_access(rules, "/run/WSL/1_interop")
        == "hidden"
    )
    assert get_access(rules, "main.py") == "write"
    assert rules.match_rule(str(drive / "data/x")).is_readable
    assert get_access(rules, "/mnt/wsl/resolv.conf") == "read"


def test_symlink_in_workspace_does_not_change_access_to_target(home, workspace):
    (workspace / "a").mkdir()
    (workspace / "a/.git").symlink_to("/tmp")
    (workspace / "temp").symlink_to(home / ".ssh")
    (home / ".ssh/cache").mkdir()
    environ = {"TMPDIR": str(workspace / "temp"), "UV_CACHE_DIR": str(home / ".ssh/cache")}
    rules = build_rules(home, environ)
    assert get_access(rules, "/tmp/x") == "private"
    assert get_access(rules, home / ".ssh/id_rsa") == get_access(rules, home / ".ssh/cache") == "hidden"


def test_hidden_symlink_to_null_device_does_not_hide_device(home, workspace):
    (home / ".bash_history").symlink_to(os.devnull)
    (workspace / ".env").symlink_to(os.devnull)
    assert build_rules(home, hidden=[".env"]).match_rule(os.devnull).kind == "default"


def test_cyclic_config_includes_are_read_once(home, workspace):
    create_fake_repository(
        workspace / "a", "[include]\n" + "".join(f"path = {index}/../config\n" for index in range(5))
    )
    for index in range(5):
        (workspace / f"a/.git/{index}").mkdir()
    assert get_access(build_rules(home), "a/.git/config") == "read"


def test_long_submodule_chain_is_scanned_up_to_cost_limit(home, workspace, monkeypatch):
    for index in range(1100):
        create_fake_repository(directory := workspace / f"x/y/{index}" if index else workspace, "")
        (directory / ".gitmodules").write_text(f"[submodule]\npath = {workspace}/x/y/{index + 1}\n")
    assert get_access(build_rules(home), "x/y/1099/.git") == "read"
    monkeypatch.setattr("stockade.policy.git.protected_paths.MAX_SCAN_COST", 100)
    with pytest.raises(PolicyError, match="too many paths to protect"):
        build_rules(home)


def test_symlinked_hook_in_custom_hooks_path_is_protected(home, workspace):
    create_fake_repository(workspace, "[core]\nhooksPath = .githooks\n")
    (workspace / ".githooks").mkdir()
    (workspace / ".githooks/pre-commit").symlink_to("../lint.sh")
    assert get_access(build_rules(home), "lint.sh") == "read"


def test_symlinks_over_component_limit_are_rejected(home, workspace):
    create_fake_repository(workspace / "a", "")
    for index in range(200):
        (workspace / f"a/.git/{index}").symlink_to(f"x{index}/../" * 300)
    with pytest.raises(PolicyError, match="too many symlinks"):
        build_rules(home)


@pytest.mark.parametrize("name", [".git/config", ".gitmodules"])
def test_oversized_git_config_is_rejected(home, workspace, name):
    create_fake_repository(workspace, "")
    (workspace / name).write_text("#" * (1 << 20) + "\n[core]\nhooksPath = hooks\n")
    with pytest.raises(PolicyError, match="1 MiB"):
        build_rules(home)


def test_hooks_path_with_tilde_user_is_protected(home, workspace):
    account = pytest.importorskip("pwd").getpwuid(os.geteuid())
    relative_path = os.path.relpath(workspace / "hooks", os.path.realpath(account.pw_dir))
    create_fake_repository(workspace, f"[core]\nhooksPath = ~{account.pw_name}/{relative_path}\n")
    assert get_access(build_rules(home), "hooks/pre-commit") == "read"


def test_multiple_globs_share_entry_limit(home, workspace, monkeypatch):
    monkeypatch.setattr(globs, "MAX_ENTRY_COUNT", 50)
    for index in range(10):
        (workspace / str(index)).touch()
    assert get_access(build_rules(home, hidden=["*1"]), "1") == "hidden"
    with pytest.raises(PolicyError, match="narrow the pattern"):
        build_rules(home, hidden=[f"*{index}" for index in range(10)])


@pytest.mark.parametrize(
    ("variable", "value", "store_path"),
    [
        ("XDG_CACHE_HOME", "{}", "huggingface/token"),
        ("KRB5CCNAME", "DIR:{}/tickets", "tickets"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "{}/token", "token"),
    ],
)
def test_credential_store_relocated_by_variable_is_hidden(home, variable, value, store_path):
    rules = build_rules(home, {variable: value.format(home)})
    assert get_access(rules, home / store_path) == "hidden"
