"""Invalid input produces one error message and the documented exit status, and has no other effect."""

import os

import pytest
from support.marks import requires_posix
from support.probes import APPEND_TO_FILE_SCRIPT, build_probe_argv, list_directory, write_file

from stockade import Policy, PolicyError, Sandbox


def assert_cli_rejects(environment, *args, expected_fragments, expected_status=125):
    names_before = list_directory(environment.workspace)
    result = environment.run_cli(*args)
    assert (result.returncode, result.stdout) == (expected_status, "")
    assert result.stderr.startswith("stockade: ")
    assert len(result.stderr.splitlines()) <= 2
    assert [fragment for fragment in expected_fragments if fragment not in result.stderr] == [], result.stderr
    assert list_directory(environment.workspace) == names_before


def build_marker_command(environment):
    """Return the CLI arguments of a command that would create a file in the workspace."""
    return "--", *build_probe_argv(APPEND_TO_FILE_SCRIPT, environment.workspace / "ran")


@pytest.mark.parametrize(
    ("flags", "expected_fragments"),
    [
        (["-C", "missing"], ["missing", "does not exist"]),
        (["-C", "~"], ["home directory"]),
        (["-C", ".."], ["home directory"]),
        (["-C", os.path.abspath(os.sep)], ["drive root"]),
        (["--netwrok"], ["--netwrok", "--network"]),
        (["--mode", "readonly"], ["readonly", "read-only"]),
        (["--timeout", "soon"], ["--timeout", "soon"]),
        (["--write", "missing"], ["missing", "does not exist"]),
        (["--waive", "write"], ["'writes'"]),
        (["--config", "missing.toml"], ["missing.toml"]),
        (["--hide"], ["--hide", "needs a value"]),
    ],
    ids=" ".join,
)
def test_invalid_flag_is_rejected(module_environment, flags, expected_fragments):
    assert_cli_rejects(
        module_environment,
        *flags,
        *build_marker_command(module_environment),
        expected_fragments=expected_fragments,
    )


@pytest.mark.parametrize(
    ("content", "expected_fragments"),
    [
        (b"mode = [", ["not valid TOML"]),
        (b'hiden = ["x"]', ["hiden", "'hidden'"]),
        (b'network = "no"', ["network", "true or false"]),
        ('mode = "read-only"'.encode("utf-16"), ["UTF-8"]),
    ],
    ids=["syntax", "key", "value", "encoding"],
)
def test_invalid_config_file_is_rejected(module_environment, content, expected_fragments):
    (config_path := module_environment.outside / "policy.toml").write_bytes(content)
    assert_cli_rejects(
        module_environment,
        "--config",
        config_path,
        *build_marker_command(module_environment),
        expected_fragments=[str(config_path), *expected_fragments],
    )


def test_empty_command_is_rejected(module_environment):
    assert_cli_rejects(module_environment, expected_fragments=["no command"])


def test_missing_program_exits_with_127(module_environment):
    assert_cli_rejects(
        module_environment,
        "no-such-program",
        expected_fragments=["no-such-program", "not found"],
        expected_status=127,
    )


@requires_posix
def test_non_executable_program_exits_with_126(module_environment):
    write_file(module_environment.workspace / "not-executable")
    assert_cli_rejects(
        module_environment, "./not-executable", expected_fragments=["./not-executable"], expected_status=126
    )


def test_error_message_escapes_control_characters(module_environment):
    stderr_text = module_environment.run_cli("-C", "\x1b[2Jmissing", "anything").stderr
    assert "[2Jmissing" in stderr_text
    assert "\x1b" not in stderr_text


@requires_posix
@pytest.mark.parametrize("field_name", ["workspace", "writable_roots", "protected", "hidden", "unhidden"])
def test_symlink_loop_raises_policy_error(environment, field_name):
    (loop_path := environment.outside / "loop").symlink_to("loop")
    policy = (
        Policy(loop_path)
        if field_name == "workspace"
        else environment.build_policy(**{field_name: [loop_path]})
    )
    with pytest.raises(PolicyError, match="loop"):
        Sandbox(policy)
    assert list_directory(environment.workspace) == []


@requires_posix
def test_fifo_as_workspace_config_raises_policy_error(environment):
    (environment.workspace / ".stockade").mkdir()
    os.mkfifo(environment.workspace / ".stockade/config.toml")
    with pytest.raises(PolicyError, match="not a regular file"):
        Sandbox(environment.build_policy())


def test_library_raises_subprocess_exceptions_and_stays_usable(module_environment):
    sandbox = module_environment.open_sandbox()
    with pytest.raises(FileNotFoundError):
        sandbox.run(["no-such-program"])
    with pytest.raises((FileNotFoundError, NotADirectoryError)):
        sandbox.run(build_probe_argv("pass"), cwd="missing")
    with pytest.raises(ValueError, match="preexec_fn"):
        sandbox.run(build_probe_argv("pass"), preexec_fn=print)
    assert sandbox.run(build_probe_argv("pass")).returncode == 0
    sandbox.close()
