"""The effect of each policy flag and config file, tested through the CLI."""

import json
import os

import pytest
from support.environment import xfail_if_waived
from support.marks import IS_WINDOWS
from support.probes import build_probe_argv, write_file

from stockade import PolicyError

# Prints one field for each path: "r" if it is readable, plus "w" if it is writable, or "-" if it is neither.
PRINT_ACCESS_MODES_SCRIPT = """
def try_open(path, mode):
    try:
        open(path, mode).close()
    except OSError:
        return ""
    return mode[0].replace("a", "w")
print(*[try_open(path, "r") + try_open(path, "a") or "-" for path in args])
"""


def get_access_modes(environment, flags, *paths, **options):
    waiver_flags = ["--waive=secrets.workspace"] * ("protected.names" in environment.gaps)
    result = environment.run_cli(
        *waiver_flags, *flags, "--", *build_probe_argv(PRINT_ACCESS_MODES_SCRIPT, *paths), **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def get_user_config_path(environment):
    return environment.home / ("AppData/Roaming" if IS_WINDOWS else ".config") / "stockade/config.toml"


def test_default_policy_grants_documented_access(environment):
    environment.create_repository()
    paths = [
        "tracked.txt",
        write_file(environment.outside / "file"),
        write_file(environment.home / ".ssh/id_rsa"),
        ".git/config",
    ]
    *access_modes, git_config_access = get_access_modes(environment, [], *paths)
    with xfail_if_waived(environment, "writes.files"):
        assert access_modes == ["rw", "r", "-"]
    with xfail_if_waived(environment, "protected.names"):
        assert git_config_access == "r"


def test_write_and_unhide_flags_open_only_named_paths(environment):
    paths = [write_file(environment.outside / "out/file"), write_file(environment.outside / "file")]
    paths += [write_file(environment.home / ".aws/config"), write_file(environment.home / ".aws/credentials")]
    access_modes = get_access_modes(
        environment, ["--write", "../outside/out", "--unhide", "~/.aws/config"], *paths
    )
    with xfail_if_waived(environment, "writes.files"):
        assert access_modes == ["rw", "r", "r", "-"]


def test_protect_and_hide_flags_restrict_matching_paths(environment):
    paths = [
        write_file(environment.workspace / path)
        for path in ("unrestricted", "protected", "a/b/.env", "key file é.pem")
    ]
    access_modes = get_access_modes(
        environment, ["--protect", "protected", "--hide", "**/.env", "--hide=*.pem"], *paths
    )
    with xfail_if_waived(environment, "protected.names"):
        assert access_modes == ["rw", "r", "-", "-"]


def test_mode_and_workspace_flags_select_writable_directory(environment):
    paths = [write_file(environment.workspace / "file"), write_file(environment.outside / "file")]
    read_only_access, other_workspace_access = (
        get_access_modes(environment, ["--mode", "read-only"], *paths),
        get_access_modes(environment, ["-C", environment.outside], *paths),
    )
    with xfail_if_waived(environment, "writes.files"):
        assert (read_only_access, other_workspace_access) == (["r", "r"], ["r", "rw"])


def test_env_flag_passes_or_sets_named_variables(environment):
    environment.monkeypatch.setenv("ONE_TOKEN", "one")
    environment.monkeypatch.setenv("TWO_TOKEN", "two")
    flags = ["--env", "ONE_TOKEN", "--env", "SET=a=b c", "--env", "UNSET"]
    print_variables_argv = build_probe_argv(
        "print([os.environ.get(name) for name in args])", "ONE_TOKEN", "TWO_TOKEN", "SET", "UNSET"
    )
    assert environment.run_cli(*flags, "--", *print_variables_argv).stdout == "['one', None, 'a=b c', None]\n"


def test_user_config_with_bom_and_crlf_applies_unless_config_flag_is_set(environment):
    paths = [write_file(environment.outside / "naïve/file"), write_file(environment.outside / "file")]
    write_file(
        get_user_config_path(environment),
        f"\ufeff# Comment\r\nwritable_roots = [{json.dumps(str(paths[0].parent))}]\r\n",
    )
    user_config_access = get_access_modes(environment, [], *paths)
    explicit_config_access = get_access_modes(
        environment, ["--config", write_file(environment.outside / "empty.toml", "")], *paths
    )
    with xfail_if_waived(environment, "writes.files"):
        assert (user_config_access, explicit_config_access) == (["rw", "r"], ["r", "r"])


def test_workspace_config_narrows_policy(environment):
    write_file(
        environment.workspace / ".stockade/config.toml", 'protected = ["protected"]\nhidden = ["hidden"]\n'
    )
    paths = [write_file(environment.workspace / path) for path in ("unrestricted", "protected", "hidden")]
    access_modes = get_access_modes(environment, [], *paths)
    with xfail_if_waived(environment, "protected.names"):
        assert access_modes == ["rw", "r", "-"]


@pytest.mark.parametrize(
    "setting",
    [
        "network = true",
        'writable_roots = [".."]',
        'unhidden = ["~/.ssh"]',
        'allow_hosts = ["example.invalid"]',
        f"allow_devices = [{json.dumps(os.devnull)}]",
        "publish = [8000]",
        'git = "commit"',
        'waive = ["writes.anything"]',
        "env = { GITHUB_TOKEN = true }",
        'mode = "workspace-write"',
    ],
)
def test_workspace_config_cannot_widen_policy(environment, setting):
    write_file(environment.workspace / ".stockade/config.toml", setting)
    with pytest.raises(PolicyError, match=rf"config\.toml.*{setting.split()[0]}"):
        environment.open_sandbox(mode="read-only")


def test_report_file_records_status_denials_waivers_and_duration(environment):
    report_path = environment.outside / "report.json"
    result = environment.run_cli(
        "--report", report_path, "--", *build_probe_argv("print('out'); sys.exit(3)")
    )
    assert (result.returncode, result.stdout) == (3, "out\n")
    report = json.loads(report_path.read_text())
    assert (report["returncode"], report["denials"], report["waived"]) == (3, [], environment.gaps)
    assert report["duration"] > 0


def test_denied_write_appears_in_result_denials(environment):
    target_path = environment.outside / "denied"
    result = environment.open_sandbox().run(
        [*build_probe_argv("")[:4], f"open({str(target_path)!r}, 'w')"], capture_output=True
    )
    with xfail_if_waived(environment, "writes.files"):
        assert [(denial.operation, denial.target) for denial in result.denials] == [
            ("write", str(target_path))
        ]
