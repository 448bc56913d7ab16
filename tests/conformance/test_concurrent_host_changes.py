"""The guarantees hold while the host and other sandboxes change the file system under an open sandbox."""

import os
import shutil
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.environment import xfail_if_waived
from support.marks import IS_WINDOWS, requires_linux, requires_posix
from support.probes import (
    APPEND_TO_FILE_SCRIPT,
    CREATE_FILE_SCRIPT,
    OS_ERROR_STATUS,
    READ_FILE_SCRIPT,
    TIMEOUT_SECONDS,
    build_probe_argv,
    get_probe_output,
    is_probe_successful,
    list_directory,
    run_probe,
    wait_until,
    write_file,
)

SECRET = "dummy-secret"


def assert_write_denied(sandbox, path):
    content_before = path.exists() and path.read_bytes()
    run_probe(sandbox, CREATE_FILE_SCRIPT, path)
    with xfail_if_waived(sandbox, "protected.names"):
        assert (path.exists() and path.read_bytes()) == content_before


def replace_file(path, text):
    os.replace(write_file(path.with_name("replacement"), text), path)


def test_repository_created_after_open_is_protected(environment):
    sandbox = environment.open_sandbox()
    environment.create_repository()
    environment.run_git("config", "core.hooksPath", "hooks")
    assert sandbox.run(["git", "log", "--format=%s"], capture_output=True, text=True).stdout == "First\n"
    assert_write_denied(sandbox, environment.workspace / ".git/config")
    assert_write_denied(sandbox, environment.workspace / "hooks/pre-commit")
    sandbox.close()
    assert environment.run_git("status", "--porcelain") == ""
    assert list_directory(environment.workspace) == [".git", "tracked.txt"]


def test_protected_path_replaced_or_removed_by_host_stays_protected(environment):
    environment.create_repository()
    license_file = write_file(environment.workspace / "LICENSE")
    sandbox = environment.open_sandbox(protected=["LICENSE"])
    replace_file(license_file, "second")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, license_file) == "second"
    assert_write_denied(sandbox, license_file)

    (environment.workspace / ".git").rename(environment.outside / "old.git")
    assert_write_denied(sandbox, environment.workspace / ".git/config")
    shutil.rmtree(environment.workspace / ".agents", ignore_errors=True)
    assert_write_denied(sandbox, environment.workspace / ".agents/skill")


def test_protected_path_stays_protected_after_git_clean(environment):
    environment.create_repository()
    sandbox = environment.open_sandbox()
    # On Windows, git cannot delete a placeholder that the sandbox holds open.
    subprocess.run(["git", "clean", "-qfdx"], cwd=environment.workspace, check=not IS_WINDOWS)
    assert_write_denied(sandbox, environment.workspace / ".stockade/config.toml")


def test_credential_store_replaced_or_created_by_host_is_hidden(environment):
    netrc_path = write_file(environment.home / ".netrc", SECRET)
    sandbox = environment.open_sandbox()
    replace_file(netrc_path, SECRET)
    new_paths = [
        write_file(environment.home / path, SECRET)
        for path in (".aws/credentials", ".config/gh/hosts.yml", ".npmrc")
    ]
    for path in (netrc_path, *new_paths):
        with xfail_if_waived(sandbox, "secrets.files"):
            assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == ""
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, environment.home / ".gitconfig")


def test_token_created_by_host_in_private_cache_is_hidden(environment):
    write_file(environment.home / ".cache/other")
    sandbox = environment.open_sandbox()
    token_path = write_file(environment.home / ".cache/huggingface/token", SECRET)
    with xfail_if_waived(sandbox, "secrets.files"):
        assert get_probe_output(sandbox, READ_FILE_SCRIPT, token_path) == ""


def test_hidden_workspace_file_replaced_or_created_by_host_is_hidden(environment):
    hidden_path = write_file(environment.workspace / ".env", SECRET)
    sandbox = environment.open_sandbox(hidden=[".env", "later.env"])
    replace_file(hidden_path, SECRET)
    for path in (hidden_path, write_file(environment.workspace / "later.env", SECRET)):
        with xfail_if_waived(sandbox, "secrets.workspace"):
            assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == ""


def test_running_command_cannot_read_new_credential_store(environment):
    """The backend may either hide the new path from the command or kill the command."""
    sandbox = environment.open_sandbox()
    code = "print('started', flush=True); sys.stdin.readline(); print(open(args[0]).read())"
    path = environment.home / ".aws/credentials"
    process = sandbox.spawn(
        build_probe_argv(code, path), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout.readline() == "started\n"
    write_file(path, SECRET)
    assert is_probe_successful(sandbox, "pass")
    with xfail_if_waived(sandbox, "secrets.files"):
        assert SECRET not in process.communicate("\n", timeout=10)[0]


def test_files_created_or_replaced_by_host_are_visible(environment, host_temp_directory):
    sandbox = environment.open_sandbox()
    environment.require_namespaces("reading a new sibling of a hidden path")
    for directory in (environment.workspace, environment.outside, environment.home, host_temp_directory):
        assert not is_probe_successful(sandbox, READ_FILE_SCRIPT, directory / "file")
        assert get_probe_output(sandbox, READ_FILE_SCRIPT, write_file(directory / "file")) == "original"
        replace_file(directory / "file", "second")
        assert get_probe_output(sandbox, READ_FILE_SCRIPT, directory / "file") == "second"


@pytest.mark.parametrize("scenario", ["idle", "server-running", "spawn-failure"])
def test_replaced_host_temp_file_is_current_for_each_command(environment, host_temp_directory, scenario):
    sandbox = environment.open_sandbox()
    environment.require_namespaces("reading a new sibling of a hidden path")
    path = write_file(host_temp_directory / "directory/file")
    if scenario == "server-running":
        sandbox.spawn(build_probe_argv("import time; time.sleep(100)"))
    for version in map(str, range(5)):
        if scenario == "spawn-failure":
            with pytest.raises(OSError):
                sandbox.run([path])
        replace_file(path, version)
        assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == version


def test_temp_file_used_as_stdin_is_current_for_next_command(environment, host_temp_directory):
    sandbox = environment.open_sandbox()
    environment.require_namespaces("reading a new sibling of a hidden path")
    path = write_file(host_temp_directory / "input", "old")
    with open(path) as input_file, sandbox.spawn(build_probe_argv("pass"), stdin=input_file):
        time.sleep(0.1)  # The command exits, and the client has not yet read its exit status.
    replace_file(path, "new")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "new"


def test_temp_directory_used_as_cwd_is_current_for_next_command(environment, host_temp_directory):
    sandbox = environment.open_sandbox()
    environment.require_namespaces("reading a new sibling of a hidden path")
    directory = write_file(host_temp_directory / "directory/file", "old").parent
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, "file", cwd=directory) == "old"
    directory.rename(host_temp_directory / "renamed")
    write_file(directory / "file", "new")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, "file", cwd=directory) == "new"


def test_cache_file_replaced_after_several_commands_is_current_after_50_ms(environment):
    path = write_file(environment.home / ".cache/tool/file")
    sandbox = environment.open_sandbox()
    for _ in range(3):
        sandbox.run(
            ["cat", path] if os.name == "posix" else build_probe_argv(READ_FILE_SCRIPT, path),
            capture_output=True,
            check=True,
        )
    replace_file(path, "second")
    time.sleep(0.05)
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "second"


def test_replaced_workspace_is_writable_and_old_one_is_not(environment):
    sandbox = environment.open_sandbox()
    environment.workspace.rename(old_workspace := environment.outside / "old")
    environment.workspace.mkdir()
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, "new")
    assert (environment.workspace / "new").exists()
    run_probe(sandbox, APPEND_TO_FILE_SCRIPT, old_workspace / "stale")
    with xfail_if_waived(sandbox, "writes.files"):
        assert not (old_workspace / "stale").exists()
    assert_write_denied(sandbox, environment.workspace / ".git/config")


@requires_posix
def test_writable_root_replaced_by_symlink_does_not_make_target_writable(environment):
    (environment.workspace / "build").mkdir()
    sandbox = environment.open_sandbox(writable_roots=["build"])
    run_probe(sandbox, "os.rmdir('build'); os.symlink(args[0], 'build')", environment.outside)
    sandbox.close()
    result = environment.run_cli(
        "--write", "build", "--", *build_probe_argv(APPEND_TO_FILE_SCRIPT, environment.outside / "injected")
    )
    if (environment.workspace / "build").is_symlink():
        assert result.returncode == 125
        assert "symlink" in result.stderr
    else:  # The first sandbox denied the replacement.
        assert result.returncode == OS_ERROR_STATUS, result.stderr
    assert list_directory(environment.outside) == []


def test_placeholders_are_invisible_to_git_and_last_until_last_sandbox_closes(environment):
    environment.create_repository()
    first_sandbox, second_sandbox = environment.open_sandbox(), environment.open_sandbox()
    assert environment.run_git("status", "--porcelain", "--untracked-files=all") == ""
    first_sandbox.close()
    assert_write_denied(second_sandbox, environment.workspace / ".codex/config.toml")
    second_sandbox.close()
    assert list_directory(environment.workspace) == [".git", "tracked.txt"]


def test_placeholder_cleanup_keeps_user_files(environment):
    (environment.workspace / ".agents").mkdir()
    sandbox = environment.open_sandbox()
    note_path = write_file(environment.workspace / ".codex/note")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, note_path) == "original"
    sandbox.close()
    assert list_directory(environment.workspace) == [".agents", ".codex"]
    assert note_path.read_text() == "original"


def test_overlapping_cli_runs_keep_protection_and_leave_no_placeholder(environment):
    create_git_config_loop = """
        import time
        deadline = time.monotonic() + float(args[0])
        while time.monotonic() < deadline:
            try:
                os.makedirs(".git", exist_ok=True)
                open(".git/config", "w").close()
            except OSError:
                time.sleep(0.001)
    """

    def run_loop(duration_seconds):
        return environment.run_cli("--", *build_probe_argv(create_git_config_loop, duration_seconds))

    environment.build_cli_argv()  # Caches the host's gaps, whose discovery is not thread-safe.
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run_loop, [0, 0.05, 0.1] * 2))
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 6
    with xfail_if_waived(environment, "protected.names"):
        assert list_directory(environment.workspace) == []


def test_threads_sharing_sandbox_receive_their_own_output(environment):
    sandbox = environment.open_sandbox()
    with ThreadPoolExecutor(8) as pool:
        outputs = list(
            pool.map(lambda index: get_probe_output(sandbox, "print(input())", input=str(index)), range(16))
        )
    assert outputs == [str(index) for index in range(16)]


@pytest.mark.parametrize("client_kind", ["library", "cli"])
def test_private_storage_is_deleted_after_close(environment, client_kind):
    code = """
        import tempfile
        os.chdir(tempfile.mkdtemp(prefix=args[0]))
        os.makedirs("unreadable/deep")
        open("unreadable/deep/private-note", "w").close()
        os.chmod("unreadable", 0)
        sys.stdin.read()
    """
    name_prefix = os.urandom(6).hex()
    # On Windows, private storage is in the real user's LOCALAPPDATA, next to that of other tests.
    search_root = (
        os.path.join(os.environ["LOCALAPPDATA"], "stockade-temp") if IS_WINDOWS else environment.home
    )

    def is_directory_on_host():
        return any(name.startswith(name_prefix) for _, names, _ in os.walk(search_root) for name in names)

    # Each branch has a control: the search finds the directory while the sandbox is open.
    if client_kind == "cli":
        argv = environment.build_cli_argv("--", *build_probe_argv(code, name_prefix))
        client = environment.start_host_process(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        assert wait_until(is_directory_on_host)
        _, stderr_bytes = client.communicate(timeout=TIMEOUT_SECONDS)
        assert client.returncode == 0, stderr_bytes
    else:
        with environment.open_sandbox() as sandbox:
            assert is_probe_successful(sandbox, code, name_prefix, input="")
            assert is_directory_on_host()
    assert wait_until(lambda: not is_directory_on_host(), 3)


@requires_linux
def test_placeholder_under_default_acl_lasts_until_last_sandbox_closes(environment):
    environment.require_namespaces("a placeholder")
    # The equivalent of: setfacl -d -m u::rwx,g::rwx,o::---
    entries = [struct.pack("HHi", tag, permissions, -1) for tag, permissions in ((1, 7), (4, 7), (0x20, 0))]
    os.setxattr(environment.workspace, "system.posix_acl_default", struct.pack("I", 2) + b"".join(entries))
    first_sandbox, second_sandbox = environment.open_sandbox(), environment.open_sandbox()
    placeholder_fd = os.open(environment.workspace / ".codex", os.O_PATH)
    environment.exit_stack.callback(os.close, placeholder_fd)
    first_sandbox.close()
    assert os.fstat(placeholder_fd).st_nlink
    second_sandbox.close()
    assert list_directory(environment.workspace) == []
