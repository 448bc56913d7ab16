"""The guarantees hold for submounts, bind mounts and new mounts. Each test has its own mount namespace."""

import os
import subprocess
import sys

import pytest
from support.marks import requires_linux, requires_root
from support.probes import TIMEOUT_SECONDS, list_directory, write_file

pytestmark = requires_linux

# A client whose arguments are a workspace and two shell commands. Between the commands it opens the FIFO
# `started`, then waits on the FIFO `resume` while the host changes its mounts.
TWO_COMMAND_CLIENT_SCRIPT = """
import sys, stockade
with stockade.Sandbox(stockade.Policy(sys.argv[1], waive=["writes.devices", "writes.fifo"])) as sandbox:
    sandbox.run(sys.argv[2], shell=True)
    open("started", "w").close()
    open("resume").read()
    sandbox.run(sys.argv[3], shell=True)
"""
SHARED_MOUNT_SETUP_SCRIPT = (
    "mount -t tmpfs x ../outside; mount --make-shared ../outside; mkfifo started resume"
)
# Adds a failure of mount or umount to the output, since some assertions would also hold without the mount.
CHECKED_MOUNT_FUNCTIONS_SCRIPT = """
mount() { command mount "$@" || echo mount-failed; }
umount() { command umount "$@" || echo umount-failed; }
"""


@pytest.fixture
def host_shell(environment, host_temp_directory):
    """A function that runs a script as the host and returns its split output. "$@" is `stockade run --`."""
    environment.require_namespaces("a private mount namespace")

    def run_script(script):
        environment.monkeypatch.setenv("TEMP_DIRECTORY", str(host_temp_directory))
        unshare_argv = ["unshare", "--user", "--map-root-user", "--mount", "--propagation", "private"]
        cli_argv = environment.build_cli_argv("--waive=writes.devices", "--")
        argv = [*unshare_argv, "sh", "-c", CHECKED_MOUNT_FUNCTIONS_SCRIPT + script, "sh", *cli_argv]
        result = subprocess.run(
            argv, cwd=environment.workspace, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
        return result.stdout.split()

    return run_script


def test_submount_is_writable_only_inside_workspace(host_shell):
    script = """
        mkdir inner ../outside/disk; mount -t tmpfs x inner; mount -t tmpfs x ../outside/disk
        "$@" touch inner/written ../outside/disk/denied
        ls inner; ls ../outside/disk
    """
    assert host_shell(script) == ["written"]


def test_bind_mount_of_restricted_path_is_restricted(environment, host_shell):
    write_file(environment.home / ".ssh/id_rsa", "secret")
    write_file(environment.home / "notes", "notes")
    write_file(environment.workspace / ".codex/config.toml")
    script = """
        mkdir alias ../outside/home; mount --bind ~ ../outside/home; mount --bind .codex alias
        "$@" sh -c 'cat ../outside/home/notes ../outside/home/.ssh/id_rsa; touch alias/injected'
    """
    assert host_shell(script) == ["notes"]
    assert list_directory(environment.workspace / ".codex") == ["config.toml"]


def test_temp_directory_with_submount_stays_writable_and_private(host_shell):
    script = """
        mount -t tmpfs x "$TEMP_DIRECTORY"; echo host >"$TEMP_DIRECTORY/file"
        "$@" sh -c 'cat "$TEMP_DIRECTORY/file"; path=$(mktemp); echo private >$path; cat $path
            echo x >"$TEMP_DIRECTORY/file"'
        cat "$TEMP_DIRECTORY/file"
    """
    assert host_shell(script) == ["host", "private", "host"]


@pytest.mark.xfail(
    os.environ.get("STOCKADE_LINUX_BUILDER") == "bubblewrap",
    reason="bubblewrap propagates the host's new mounts to a running command; see docs/linux.md",
    strict=True,
)
def test_mount_added_during_command_is_read_only(host_shell):
    script = f"""
        {SHARED_MOUNT_SETUP_SCRIPT}; mkdir ../outside/disk
        "$@" sh -c 'echo >started; read _ <resume
            cd ../outside; chmod 700 disk; touch disk/file; echo ran' &
        read _ <started; mount -t tmpfs -o mode=755 x ../outside/disk; echo >resume; wait
        stat -c %a ../outside/disk; ls ../outside/disk
    """
    assert host_shell(script) == ["ran", "755"]


def test_mount_added_between_commands_is_read_only(environment, host_shell):
    write_file(environment.root / "client.py", TWO_COMMAND_CLIENT_SCRIPT)
    script = f"""
        {SHARED_MOUNT_SETUP_SCRIPT}; mkdir ../outside/disk
        "{sys.executable}" -I ../client.py . "echo first" \\
            "cd ../outside; chmod 700 disk; touch disk/file; echo second" &
        cat started; mount -t tmpfs -o mode=755 x ../outside/disk; echo >resume; wait
        stat -c %a ../outside/disk; ls ../outside/disk
    """
    assert host_shell(script) == ["first", "second", "755"]


def test_file_on_mount_added_during_command_cannot_be_truncated(environment, host_shell):
    write_file(environment.workspace / "truncate.py", "import os, sys; os.truncate(sys.argv[1], 0)")
    script = f"""
        {SHARED_MOUNT_SETUP_SCRIPT}; mkdir ../outside/disk; echo data >control
        "$@" sh -c 'echo >started; read _ <resume
            for file in control ../outside/disk/file; do "{sys.executable}" truncate.py $file; done' &
        read _ <started; mount -t tmpfs x ../outside/disk; echo data >../outside/disk/file
        echo >resume; wait
        stat -c %s control ../outside/disk/file
    """
    assert host_shell(script) == ["0", "5"]


def test_mount_with_unwritable_root_added_between_commands_is_read_only(environment, host_shell):
    write_file(environment.root / "client.py", TWO_COMMAND_CLIENT_SCRIPT)
    script = f"""
        {SHARED_MOUNT_SETUP_SCRIPT}; mkdir ../outside/disk ../staging; touch control
        unshare -U --map-user=1000 --map-group=1000 \\
            "{sys.executable}" -I ../client.py . : "chmod 600 control ../outside/disk/owned" &
        cat started; mount -t tmpfs x ../staging; mkdir -m 755 ../staging/owned; chmod 555 ../staging
        mount --bind ../staging ../outside/disk; echo >resume; wait
        stat -c %a control ../outside/disk/owned
    """
    assert host_shell(script) == ["600", "755"]


def test_workspace_mount_added_between_commands_is_visible(environment, host_shell):
    write_file(environment.root / "client.py", TWO_COMMAND_CLIENT_SCRIPT)
    script = f"""
        {SHARED_MOUNT_SETUP_SCRIPT}; mkdir -p ../outside/work/disk; echo old >../outside/work/disk/file
        "{sys.executable}" -I ../client.py ../outside/work "cat disk/file" "cat disk/file" &
        cat started; mount -t tmpfs x ../outside/work/disk; echo new >../outside/work/disk/file
        echo >resume; wait
    """
    assert host_shell(script) == ["old", "new"]


def test_workspace_mount_replaced_between_commands_is_visible(environment, host_shell):
    """The kernel reuses the old mount's ID for the new mount."""
    write_file(environment.root / "client.py", TWO_COMMAND_CLIENT_SCRIPT)
    script = f"""
        mkfifo started resume; mkdir disk; mount -t tmpfs x disk; echo old >disk/file
        "{sys.executable}" -I ../client.py . "cat disk/file" "cat disk/file" &
        cat started; umount disk; mount -t tmpfs x disk; echo new >disk/file; echo >resume; wait
    """
    assert host_shell(script) == ["old", "new"]


def test_mount_recreated_between_commands_is_read_only(environment, host_shell):
    write_file(environment.root / "client.py", TWO_COMMAND_CLIENT_SCRIPT)
    script = f"""
        {SHARED_MOUNT_SETUP_SCRIPT}; touch control
        (cd ../outside; mkdir -m 755 disk content; mount --bind content disk)
        "{sys.executable}" -I ../client.py . : "chmod 700 control ../outside/disk" &
        cat started; umount ../outside/disk; mount --bind ../outside/content ../outside/disk
        echo >resume; wait
        stat -c %a control ../outside/disk
    """
    assert host_shell(script) == ["700", "755"]


@requires_root
def test_sysctl_is_read_only_for_root_mapped_to_other_uid(host_shell):
    script = """
        check="test -w /proc/sys/kernel/core_pattern && echo writable || echo read-only"
        unshare -U --map-user=1000 --map-group=1000 sh -c "$check"
        unshare -U --map-user=1000 --map-group=1000 "$@" sh -c "$check"
    """
    assert host_shell(script) == ["writable", "read-only"]
