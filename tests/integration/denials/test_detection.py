"""The denials that real programs cause in a real sandbox, and whether each suggested grant is effective."""

import os
import socket
import sys
from contextlib import chdir

import pytest
from support.marks import IS_ROOT, find_tool, requires_linux
from support.probes import write_file

from stockade import PIPE, Policy, Sandbox
from stockade.denials.model import Grant
from stockade.policy.model import GUARANTEES

pytestmark = requires_linux
UNUSUAL_FILE_NAME = "it's \u00e9 x"
PYTHON_COMMAND = f"'{sys.executable}' -IS"


@pytest.fixture(params=["output", "trace"])
def source(request):
    return request.param


def open_sandbox(environment, source, **policy_fields):
    environment.require_namespaces("read-only mount")
    return environment.exit_stack.enter_context(
        Sandbox(environment.build_policy(**policy_fields), trace=source == "trace")
    )


def run_script(sandbox, source, script):
    """Run `script`. For the source "trace", stderr is discarded, so only system calls can report a denial."""
    return sandbox.run(
        f"exec 2>/dev/null; {script}" if source == "trace" else script, shell=True, capture_output=True
    )


def assert_grant_allows(sandbox, denial, script):
    with sandbox.widened([denial.grant]) as widened_sandbox:
        result = widened_sandbox.run(script, shell=True, capture_output=True)
    assert (result.returncode, result.denials) == (0, []), result.stderr


def test_file_creation_outside_workspace_is_reported_for_each_program(environment, source):
    sandbox = open_sandbox(environment, source)
    write_file(environment.workspace / "a.c", "int main() {}")
    environment.monkeypatch.setenv("F", str(environment.outside / UNUSUAL_FILE_NAME))
    environment.monkeypatch.setenv("R", f"../outside/{UNUSUAL_FILE_NAME}")
    for script in (
        'touch "$F"',
        'LC_ALL=C touch "$R"',
        'LC_ALL=C mkdir "$F"',
        'LC_ALL=C.UTF-8 mkdir -p "$F/deeper"',
        ': > "$R"',
        "bash -c ': > \"$F\"'",
        'cp a.c "$F"',
        'mv a.c "$F"',
        'ln -s a.c "$F"',
        'tar cf "$F" a.c',
        'git init -q "$F"',
        f"""{PYTHON_COMMAND} -c 'import sys; open(sys.argv[1], "w")' "$F" """,
        f"""{find_tool("node")} -e 'fs.writeFileSync(process.env.F, "")'""",
        f'{find_tool("gcc")} -c a.c -o "$F"',
    ):
        environment.monkeypatch.setenv("LC_ALL", "C.UTF-8")
        summaries = [
            (denial.operation, denial.target, denial.source, denial.grant)
            for denial in run_script(sandbox, source, script).denials
        ]
        expected_grant = Grant("writable_roots", str(environment.outside))
        assert summaries == [
            ("write", str(environment.outside / UNUSUAL_FILE_NAME), source, expected_grant)
        ], script
    assert os.listdir(environment.outside) == []


@pytest.mark.parametrize(
    ("script", "expected_root"),
    [
        ("echo more >> ../outside/old", "old"),
        ("chmod 600 ../outside/old", "old"),
        ("rm ../outside/old", ""),
        (f"{PYTHON_COMMAND} remove.py", ""),
        ("sed -i s/o/0/ ../outside/old", ""),
        ("mkdir -p ../outside/a/b", ""),
        ("ln -sf ../outside/old link; echo more >> link", "old"),
    ],
)
def test_write_denial_has_narrowest_effective_grant(environment, source, script, expected_root):
    write_file(environment.outside / "old")
    write_file(environment.workspace / "remove.py", "import os\nos.remove('../outside/old')")
    sandbox = open_sandbox(environment, source)
    [denial] = run_script(sandbox, source, script).denials
    assert denial.grant == Grant("writable_roots", str(environment.outside / expected_root))
    assert_grant_allows(sandbox, denial, script)


@pytest.mark.parametrize("name", [".ssh/id", ".netrc"])
def test_secret_read_grant_has_warning_and_names_only_that_file(environment, source, name):
    secret_path = write_file(environment.home / name, "hunter2")
    sandbox = open_sandbox(environment, source)
    [denial] = run_script(sandbox, source, f"cat ~/{name}").denials
    assert (denial.operation, denial.grant) == (
        "read",
        Grant("unhidden", str(secret_path), "the grant exposes a secret"),
    )
    assert_grant_allows(sandbox, denial, f"grep -q hunter2 ~/{name}")


def test_failure_unrelated_to_policy_is_not_reported(environment, source):
    write_file(environment.home / ".ssh/id")
    write_file(environment.outside / "data")
    locked_file = write_file(environment.outside / "locked/file")
    locked_file.chmod(0)
    locked_file.parent.chmod(0o555)
    environment.exit_stack.callback(locked_file.parent.chmod, 0o755)
    sandbox = open_sandbox(environment, source)
    scripts = [
        "cat ../outside/missing",
        "cat ~/.ssh/missing",
        "rm ../outside/missing",
        "touch ../outside/missing/file",
        "mkdir ../outside/locked",
        "../outside/data",
        "../outside/data; exit 1",
        "cat ../outside",
        "flock -s ../outside/data false",
        "cat /dev/missing",
        "echo ~/.ssh/id /etc/passwd >&2; touch /tmp/private /dev/shm/private; : > /dev/fd/1; false",
    ]
    scripts += [] if IS_ROOT else ["cat ../outside/locked/file", "touch ../outside/locked/new", "touch /new"]
    for script in scripts:
        result = run_script(sandbox, source, script)
        assert result.returncode and result.denials == [], script


def test_too_broad_or_ineffective_grant_is_omitted(environment, source):
    write_file(environment.workspace / "private")
    write_file(environment.workspace / "protected-file")
    environment.create_repository(environment.workspace / "nested")
    sandbox = open_sandbox(environment, source, hidden=["private"], protected=["protected-file"])
    for script in (
        "touch ~/new",
        "touch ../beside-home",
        "git config --global a.b c",
        "cat private",
        "echo x > protected-file",
        "mv nested moved",
        *["touch /stockade-test-new"] * IS_ROOT,
    ):
        assert [denial.grant for denial in run_script(sandbox, source, script).denials] == [None], script


def test_git_directory_write_gets_commit_grant_or_warning(environment, source):
    environment.create_repository()
    write_file(environment.workspace / "tracked.txt", "changed")
    sandbox = open_sandbox(environment, source)
    [denial] = run_script(sandbox, source, "git commit -qam Second").denials
    assert denial.grant == Grant("git", "commit")
    assert_grant_allows(sandbox, denial, "git commit -qam Second")
    assert environment.run_git("log", "-1", "--format=%s") == "Second\n"
    for script in ("git config a.b c", "touch .git/new"):
        [denial] = run_script(sandbox, source, script).denials
        assert denial.grant.field == "writable_roots" and "protected" in denial.grant.warning
        assert_grant_allows(sandbox, denial, script)


def test_placeholder_conflict_is_explained(environment, source):
    sandbox = open_sandbox(environment, source)
    for script in ("mkdir .agents", "echo x > .codex", "rmdir .stockade", "git init -q"):
        *_, denial = run_script(sandbox, source, script).denials
        assert "empty read-only directory is a placeholder" in denial.rule, script
    assert denial.grant.value == str(environment.workspace / ".git")
    assert_grant_allows(sandbox, denial, "git init -q")
    sandbox.close()
    assert environment.run_git("rev-parse", "--git-dir") == ".git\n"


def test_clone_into_workspace_with_placeholders_is_explained(environment):
    environment.create_repository(environment.outside)
    sandbox = open_sandbox(environment, "output")
    [denial] = run_script(sandbox, "output", "git clone ../outside .").denials
    assert "placeholders" in denial.rule and "subdirectory" in denial.rule
    write_file(environment.workspace / "real")
    assert run_script(sandbox, "output", "git clone ../outside .").denials == []


def test_write_in_read_only_workspace_gets_effective_grant(environment, source):
    sandbox = open_sandbox(environment, source, mode="read-only")
    [denial] = run_script(sandbox, source, "touch 'new file'").denials
    assert denial.rule == "the workspace is read-only"
    assert_grant_allows(sandbox, denial, "touch 'new file'")


@pytest.mark.parametrize("directory_name", ["outside", "workspace"])
def test_host_unix_socket_gets_effective_grant(environment, source, directory_name):
    path = getattr(environment, directory_name) / f"s{os.getpid()}"
    script = f"""{find_tool("node")} -e 'net.connect("{path}", () => process.exit())'"""
    with socket.socket(socket.AF_UNIX) as server:
        with chdir(path.parent):
            server.bind(path.name)
        server.listen()
        sandbox = open_sandbox(environment, source)
        [denial] = run_script(sandbox, source, script).denials
        assert (denial.operation, denial.grant.field, denial.target) == (
            "connect",
            "allow_sockets",
            str(path),
        )
        assert_grant_allows(sandbox, denial, script)
    if source == "trace":
        assert run_script(sandbox, source, script).denials == []  # A stale socket refuses every client.


def test_host_loopback_service_gets_effective_grant(environment):
    sandbox = open_sandbox(environment, "output")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        script = f"""{find_tool("node")} -e 'net.connect({port}, "127.0.0.1", () => process.exit())'"""
        [denial] = run_script(sandbox, "output", script).denials
        assert denial.grant.flag == f"--allow-host localhost:{port}" and denial.grant.warning
        assert_grant_allows(sandbox, denial, script)
    assert run_script(sandbox, "output", script).denials == []


def test_trace_separates_concurrent_commands_and_preserves_outcomes(environment):
    sandbox = open_sandbox(environment, "trace")
    with sandbox.spawn("touch ../outside/first 2>/dev/null; read _; true", shell=True, stdin=PIPE) as process:
        result = run_script(sandbox, "trace", "touch ../outside/second; touch inside")
    assert [os.path.basename(denial.target) for denial in process.denials] == ["first"]
    assert [os.path.basename(denial.target) for denial in result.denials] == ["second"]
    assert result.denials[0].evidence == "openat() by touch"
    assert (environment.workspace / "inside").exists() and os.listdir(environment.outside) == []


def test_trace_follows_symlink_replaced_by_command(environment):
    secret_path = write_file(environment.home / ".netrc")
    write_file(environment.workspace / "readable")
    script = "ln -s readable link; cat link; ln -sfn ~/.netrc link; cat link"
    result = run_script(open_sandbox(environment, "trace"), "trace", script)
    assert [denial.target for denial in result.denials] == [str(secret_path)]


def test_trace_follows_symlink_replaced_by_host_between_commands(environment):
    secret_path = write_file(environment.home / ".netrc")
    (symlink := environment.outside / "link").symlink_to(write_file(environment.outside / "readable"))
    sandbox = open_sandbox(environment, "trace")
    assert run_script(sandbox, "trace", f"cat {symlink}").denials == []
    symlink.unlink()
    symlink.symlink_to(secret_path)
    assert [denial.target for denial in run_script(sandbox, "trace", f"cat {symlink}").denials] == [
        str(secret_path)
    ]


def test_trace_reports_every_denial_of_parallel_processes(environment):
    script = "for n in $(seq 40); do cat /etc/passwd > ../outside/$n & done; wait"
    assert len(run_script(open_sandbox(environment, "trace"), "trace", script).denials) == 40


def test_write_denial_without_namespaces_gets_effective_grant(environment, source):
    if {"writes.files", "writes.fifo"} & set(environment.gaps):
        pytest.skip("without Landlock either, no write is denied")
    environment.monkeypatch.setenv("STOCKADE_LINUX_BUILDER", "no namespaces")
    with Sandbox(Policy(environment.workspace, waive=GUARANTEES), trace=source == "trace") as sandbox:
        [denial] = run_script(sandbox, source, "mktemp; touch ../outside/new").denials
        assert_grant_allows(sandbox, denial, "touch ../outside/new")
