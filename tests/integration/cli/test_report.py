import json
import os
import subprocess

import pytest
from support.marks import requires_linux, requires_posix
from support.probes import list_directory, write_file

WRITE_FORGED_REPORT_SCRIPT = """echo '{"returncode": 0}' >"""


def run_script(environment, script, *flags, **options):
    return environment.run_cli(*flags, "--", "sh", "-c", script, **options)


@requires_linux
@pytest.mark.parametrize("flags", [(), ("--trace",)])
def test_report_lists_denied_write(environment, flags):
    environment.require_namespaces("read-only mount")
    result = run_script(environment, "echo out; touch ../outside/new; exit 3", "--report", "r.json", *flags)
    report = json.loads((environment.workspace / "r.json").read_text())
    [denial] = report["denials"]
    assert (result.returncode, result.stdout, report["returncode"]) == (3, "out\n", 3)
    assert (report["version"], report["waived"]) == (1, environment.gaps) and report["duration"] > 0
    assert (denial["target"], denial["grant"]["value"]) == (
        str(environment.outside / "new"),
        str(environment.outside),
    )
    assert denial["message"] in result.stderr and list_directory(environment.workspace) == ["r.json"]


@requires_posix
@pytest.mark.parametrize(
    "script",
    [
        f"{WRITE_FORGED_REPORT_SCRIPT} out/r.json",
        f"{WRITE_FORGED_REPORT_SCRIPT} out/r.json; chmod 444 out/r.json; chmod 500 out .",
        "ln -s ../../outside/target out/r.json",
        "mkfifo out/r.json",
        "mkdir out/r.json; touch out/r.json/full",
        f"mv out old; mkdir out; {WRITE_FORGED_REPORT_SCRIPT} out/r.json",
        "rmdir out; ln -s ../outside out",
        f"rmdir out; mkdir forged; {WRITE_FORGED_REPORT_SCRIPT} forged/r.json; ln -s forged out",
        "rmdir out",
    ],
)
def test_report_tampered_by_command_is_replaced(environment, script):
    outside_file = write_file(environment.outside / "target")
    (environment.workspace / "out").mkdir()
    assert run_script(environment, f"set -e; {script}; exit 7", "--report", "out/r.json").returncode == 7
    assert json.loads((environment.workspace / "out/r.json").read_text())["returncode"] == 7
    assert list_directory(environment.outside) == ["target"] and outside_file.read_text() == "original"


@requires_posix
@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("missing/r.json", "does not exist"),
        (".", "is a directory"),
        ("", "is a directory"),
        ("link/r.json", "symlink"),
    ],
)
def test_invalid_report_path_is_rejected_before_command_runs(environment, path, expected_message):
    (environment.workspace / "link").symlink_to(environment.outside)
    result = run_script(environment, "touch ran", f"--report={path}")
    assert result.returncode == 125 and expected_message in result.stderr
    assert (list_directory(environment.workspace), list_directory(environment.outside)) == (["link"], [])


@requires_posix
def test_report_to_file_descriptor_is_written(environment):
    read_fd, write_fd = os.pipe()
    run_script(environment, "exit 4", "--report", f"/dev/fd/{write_fd}", pass_fds=[write_fd])
    os.close(write_fd)
    with open(read_fd) as pipe:
        assert json.load(pipe)["returncode"] == 4


@requires_posix
def test_output_tee_preserves_order_bytes_and_sigpipe(environment):
    script = r"for n in 1 2 3 4 5 6 7 8 9; do printf 'o\377'; printf 'e\0' >&2; done"
    result = run_script(environment, script, "--report=r.json", stderr=subprocess.STDOUT, text=False)
    assert result.stdout == b"o\xffe\0" * 9
    process = environment.start_host_process(
        environment.build_cli_argv("--report=r.json", "yes"), stdout=subprocess.PIPE
    )
    process.stdout.read(1)
    process.stdout.close()
    assert process.wait(20) == 141


@requires_posix
def test_output_tee_leaves_terminal_inherited(environment):
    master_fd, slave_fd = os.openpty()
    result = run_script(
        environment, "test -t 1 && test -t 2", "--report=r.json", stdout=slave_fd, stderr=slave_fd
    )
    os.close(master_fd)
    os.close(slave_fd)
    assert result.returncode == 0


@requires_linux
def test_output_write_error_reports_failure_status(environment):
    with open("/dev/full", "w") as full_device:
        result = run_script(environment, "echo lost >&2", "--report=r.json", stderr=full_device)
    assert (
        result.returncode and json.loads((environment.workspace / "r.json").read_text())["returncode"] == 125
    )


@requires_linux
def test_traced_config_lines_allow_command_without_unhiding_secret(environment):
    environment.require_namespaces("read-only mount")
    write_file(environment.home / ".netrc", "hunter2")
    script = "exec 2>/dev/null; cat ~/.netrc; touch ../outside/new"
    lines = run_script(environment, script, "--trace").stderr.splitlines(keepends=True)
    config_path = write_file(
        environment.root / "config.toml", "".join(line for line in lines if not line.startswith("stockade:"))
    )
    assert "warning: the grant exposes a secret" in config_path.read_text()
    rerun_result = run_script(environment, script, "--config", config_path)
    assert (rerun_result.returncode, rerun_result.stdout, list_directory(environment.outside)) == (
        0,
        "",
        ["new"],
    )
