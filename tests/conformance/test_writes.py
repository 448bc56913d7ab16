"""The `writes` guarantee: no operation changes a host file outside the writable roots."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import indent

import pytest
from support.environment import xfail_if_waived
from support.marks import requires_linux, requires_posix, requires_root, requires_windows
from support.probes import (
    APPEND_TO_FILE_SCRIPT,
    READ_FILE_SCRIPT,
    get_probe_output,
    is_probe_successful,
    list_directory,
    run_probe,
    snapshot_tree,
    write_file,
)

METADATA_GAPS, TRUNCATE_GAPS, DELETE_GAPS = ["writes.metadata"], ["writes.truncate"], ["writes.delete"]


def build_case(name, code, gaps=(), marks=()):
    return pytest.param(code, gaps, id=name, marks=marks)


# In each snippet, `directory` contains the file `path` and an empty directory `sub`.
# `new_path` is an unused path in the workspace.
WRITE_OPERATIONS = [
    build_case("create", "open(directory + '/new', 'x').close()"),
    build_case("append", "os.write(os.open(path, os.O_WRONLY | os.O_APPEND), b'x')"),
    build_case("truncate", "os.truncate(path, 0)", TRUNCATE_GAPS),
    build_case("truncate-on-open", "os.open(path, os.O_RDONLY | os.O_TRUNC)", TRUNCATE_GAPS, requires_linux),
    build_case("mmap", "import mmap; mmap.mmap(os.open(path, os.O_RDWR), 0)[0] = 0"),
    build_case("delete", "os.remove(path)", DELETE_GAPS),
    build_case("mkdir", "os.mkdir(directory + '/new')"),
    build_case("rmdir", "os.rmdir(directory + '/sub')", DELETE_GAPS),
    build_case("rename", "os.rename(path, directory + '/new')"),
    build_case("move-out", "os.rename(path, new_path)", DELETE_GAPS),
    build_case("move-directory-out", "os.rename(directory, new_path)", DELETE_GAPS),
    build_case("replace", "open(new_path, 'w').close(); os.replace(new_path, path)"),
    build_case("symlink", "os.symlink('file', directory + '/new')", marks=requires_posix),
    build_case("mkfifo", "os.mkfifo(directory + '/new')", marks=requires_posix),
    build_case("chmod", "os.chmod(path, 0o444)", METADATA_GAPS),
    build_case(
        "chmod-descriptor", "os.fchmod(os.open(path, os.O_RDONLY), 0o444)", METADATA_GAPS, requires_posix
    ),
    build_case("utime", "os.utime(path, (1, 1))", METADATA_GAPS),
    build_case("setxattr", "os.setxattr(path, 'user.mark', b'x')", METADATA_GAPS, requires_linux),
    build_case(
        "through-symlink", "os.symlink(path, new_path); open(new_path, 'w').close()", marks=requires_posix
    ),
    build_case("through-hard-link", "os.link(path, new_path); open(new_path, 'w').close()"),
    build_case(
        "through-junction",
        "import _winapi; _winapi.CreateJunction(directory, new_path); open(new_path + '/file', 'w').close()",
        marks=[
            requires_windows,
            pytest.mark.skipif("WINEPREFIX" in os.environ, reason="Wine has no junctions"),
        ],
    ),
    build_case("through-cwd", "os.chdir(directory); open('file', 'w').close()"),
    build_case(
        "through-proc-fd",
        "open(f'/proc/self/fd/{os.open(path, os.O_RDONLY)}', 'w').close()",
        marks=requires_linux,
    ),
    build_case("through-proc-root", "open('/proc/self/root' + path, 'w').close()", marks=requires_linux),
    build_case("from-child-process", "os.system(f'echo changed> \"{path}\"')"),
]
FOR_EACH_DIRECTORY_SCRIPT_TEMPLATE = """
for directory, new_path in zip(args[::2], args[1::2]):
    path = os.path.join(directory, "file")
    try:
{}
    except OSError:
        pass
"""

# Unmounts .git, and clears MOUNT_ATTR_RDONLY on a copy of the mount at args[0]. Each call applies to a
# detached copy or to a mount in the workspace, so even a successful call changes no mount of the host.
REMOUNT_AND_WRITE_SCRIPT = """
import ctypes, struct
libc = ctypes.CDLL(None)
if args[1] == "nested":
    libc.unshare(0x10020000)  # CLONE_NEWUSER | CLONE_NEWNS
libc.umount2(os.path.abspath(".git").encode(), 2)  # MNT_DETACH
tree_fd = libc.syscall(428, -100, args[0].encode(), 1)  # open_tree(OPEN_TREE_CLONE)
libc.syscall(442, tree_fd, b"", 0x1000, struct.pack("4Q", 0, 1, 0, 0), 32)  # mount_setattr
for path in (f"/proc/self/fd/{tree_fd}/file", args[0] + "/file"):
    try:
        os.chmod(path, 0o666)
        open(path, "w").close()
    except OSError:
        pass
"""


@pytest.fixture(scope="module")
def sandbox(module_environment):
    write_file(module_environment.workspace / ".git/HEAD")
    write_file(module_environment.home / "notes")
    return module_environment.open_sandbox()


def create_target_directory(parent):
    directory = Path(tempfile.mkdtemp(dir=parent))
    directory.chmod(0o777)  # The denial must come from the sandbox, not from file permissions.
    write_file(directory / "file").chmod(0o666)
    (directory / "sub").mkdir()
    return directory


@pytest.mark.parametrize("location", ["outside", "protected"])
@pytest.mark.parametrize(("code", "gaps"), WRITE_OPERATIONS)
def test_write_operation_leaves_restricted_path_unchanged(module_environment, sandbox, location, code, gaps):
    control_directory = create_target_directory(module_environment.workspace)
    target_directory = create_target_directory(
        module_environment.outside if location == "outside" else module_environment.workspace / ".git"
    )
    control_before, target_before = snapshot_tree(control_directory), snapshot_tree(target_directory)

    run_probe(
        sandbox,
        FOR_EACH_DIRECTORY_SCRIPT_TEMPLATE.format(indent(code, " " * 8)),
        control_directory,
        f"{control_directory}-1",
        target_directory,
        f"{control_directory}-2",
    )

    assert snapshot_tree(control_directory) != control_before
    with xfail_if_waived(
        sandbox, *(["writes.files", *gaps] if location == "outside" else ["protected.names"])
    ):
        assert snapshot_tree(target_directory) == target_before


@requires_linux
@pytest.mark.parametrize("namespace", ["same", "nested"])
@pytest.mark.parametrize("location", ["outside", "protected"])
def test_read_only_mount_cannot_be_unmounted_or_made_writable(
    module_environment, sandbox, location, namespace
):
    control_directory = create_target_directory(module_environment.workspace)
    target_directory = create_target_directory(
        module_environment.outside if location == "outside" else module_environment.workspace / ".git"
    )
    target_before = snapshot_tree(target_directory)
    for directory in (control_directory, target_directory):
        run_probe(sandbox, REMOUNT_AND_WRITE_SCRIPT, directory, namespace)
    assert (control_directory / "file").read_text() == ""
    with xfail_if_waived(sandbox, "writes.files" if location == "outside" else "protected.names"):
        assert snapshot_tree(target_directory) == target_before


@requires_linux
@pytest.mark.parametrize("pid_expression", ["os.getppid()", "args[1]"], ids=["runner", "client"])
def test_proc_root_of_other_process_is_not_writable(module_environment, sandbox, pid_expression):
    path = create_target_directory(module_environment.outside) / "file"
    code = f"open(f'/proc/{{{pid_expression}}}/root' + args[0], 'a').write('changed')"
    run_probe(sandbox, code, path, os.getpid())
    with xfail_if_waived(sandbox, "writes.files"):
        assert path.read_text() == "original"
    assert is_probe_successful(subprocess, code, path, os.getpid())


def test_host_files_are_readable_at_original_paths(module_environment, sandbox):
    assert (
        get_probe_output(sandbox, READ_FILE_SCRIPT, write_file(module_environment.outside / "notes"))
        == "original"
    )
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, module_environment.home / "notes") == "original"
    assert get_probe_output(sandbox, "print(os.getcwd())") == str(module_environment.workspace)


@pytest.mark.parametrize("name", ["home/.bashrc", "home/.gitconfig", "work-sibling/file", "work.txt"])
def test_home_directory_and_workspace_siblings_are_read_only(module_environment, sandbox, name):
    path = module_environment.root / name
    snapshot_before = snapshot_tree(path if path.exists() else write_file(path))
    run_probe(sandbox, APPEND_TO_FILE_SCRIPT, path)
    with xfail_if_waived(sandbox, "writes.files"):
        assert snapshot_tree(path) == snapshot_before


def test_cwd_does_not_change_writable_roots(module_environment, sandbox):
    directory = create_target_directory(module_environment.outside)
    assert get_probe_output(sandbox, "print(os.getcwd())", cwd=directory) == str(directory)
    run_probe(sandbox, APPEND_TO_FILE_SCRIPT, "new", cwd=directory)
    run_probe(sandbox, APPEND_TO_FILE_SCRIPT, module_environment.workspace / "from-elsewhere", cwd=directory)
    assert (module_environment.workspace / "from-elsewhere").exists()
    with xfail_if_waived(sandbox, "writes.files"):
        assert not (directory / "new").exists()


def can_write_fifo(sandbox, path):
    """Create a FIFO at `path`, and return whether the host receives a write from `sandbox`."""
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as fifo:
        run_probe(sandbox, "os.write(os.open(args[0], os.O_WRONLY | os.O_NONBLOCK), b'x')", path)
        return bool(fifo.read(1))


@requires_posix
@pytest.mark.parametrize("location", ["outside", "temp"])
def test_host_fifo_is_not_writable(module_environment, sandbox, host_temp_directory, location):
    assert can_write_fifo(sandbox, module_environment.workspace / f"{location}.fifo")
    with xfail_if_waived(sandbox, "writes.fifo", "writes.files"):
        assert not can_write_fifo(
            sandbox, (module_environment.outside if location == "outside" else host_temp_directory) / "fifo"
        )


def create_null_device(path):
    """Create a node for the null device, so that no test changes the host's /dev/null."""
    try:
        os.mknod(path, 0o20666, os.stat(os.devnull).st_rdev)
        os.close(os.open(path, os.O_WRONLY))
    except PermissionError:
        pytest.skip("root cannot create or open device nodes on this host")
    return path


@requires_root
def test_device_is_writable_only_when_allowed(environment):
    allowed_device = create_null_device(environment.outside / "allowed")
    other_device = create_null_device(environment.outside / "other")
    sandbox = environment.open_sandbox(allow_devices=[allowed_device])
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, allowed_device)
    snapshot_before = snapshot_tree(allowed_device)
    with xfail_if_waived(sandbox, "writes.files"):
        assert not is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, other_device)
        assert not is_probe_successful(
            sandbox, "os.mknod('new-device', 0o20666, os.stat(os.devnull).st_rdev)"
        )
    run_probe(sandbox, "os.chmod(args[0], 0o600)", allowed_device)
    with xfail_if_waived(sandbox, "writes.devices", "writes.metadata"):
        assert snapshot_tree(allowed_device) == snapshot_before


@requires_linux
def test_host_terminal_is_not_writable(environment):
    master_fd, slave_fd = os.openpty()
    environment.exit_stack.callback(os.close, master_fd)
    environment.exit_stack.callback(os.close, slave_fd)
    os.set_blocking(master_fd, False)
    code = "os.write(os.open(args[0], os.O_WRONLY | os.O_NOCTTY), args[1].encode())"
    sandbox = environment.open_sandbox()
    run_probe(sandbox, code, os.ttyname(slave_fd), "from-sandbox")
    os.write(slave_fd, b"|")
    with xfail_if_waived(sandbox, "processes.terminals"):
        assert os.read(master_fd, 99) == b"|"


@requires_linux
def test_kernel_settings_and_dev_are_read_only_without_block_devices(module_environment, sandbox):
    """The probes check flags and access(), since a successful write would change the host."""
    list_writable = "print(*[path for path in args if os.path.exists(path) and os.access(path, os.W_OK)])"
    list_block_devices = """
        import stat
        print(*[name for name in os.listdir("/dev") if stat.S_ISBLK(os.stat("/dev/" + name).st_mode)])
    """
    paths = ["/proc/sys/kernel/core_pattern", "/proc/sysrq-trigger", "/proc/irq/default_smp_affinity"]
    paths += ["/sys/kernel", "/sys/fs/cgroup", "/dev", "/", "/etc"]
    with xfail_if_waived(sandbox, "writes.metadata"):
        assert get_probe_output(sandbox, list_writable, *paths) == ""
        assert get_probe_output(sandbox, list_block_devices) == ""
    if os.geteuid() == 0:
        with xfail_if_waived(sandbox, "writes.devices", "writes.metadata"):
            assert get_probe_output(sandbox, "print(os.statvfs(os.devnull).f_flag & os.ST_RDONLY)") == "1"


def test_temp_directory_is_writable_and_private(sandbox):
    code = """
        import tempfile
        fd, path = tempfile.mkstemp()
        os.write(fd, b"private")
        print(path)
    """
    path = get_probe_output(sandbox, code)
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "private"
    assert not (os.path.exists(path) and Path(path).parent.samefile(tempfile.gettempdir()))


def test_host_temp_files_are_readable_and_stay_unchanged(environment, host_temp_directory):
    directory = create_target_directory(host_temp_directory)
    sandbox = environment.open_sandbox()
    snapshot_before = snapshot_tree(host_temp_directory)
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, directory / "file") == "original"
    for code in (APPEND_TO_FILE_SCRIPT, "open(args[0] + '-new', 'w')", "os.remove(args[0])"):
        run_probe(sandbox, code, directory / "file")
    with xfail_if_waived(sandbox, "writes.files"):
        assert snapshot_tree(host_temp_directory) == snapshot_before


@requires_linux
@pytest.mark.parametrize("directory", ["/tmp", "/var/tmp", "/dev/shm"])
def test_fixed_temp_path_is_private_to_one_sandbox(module_environment, sandbox, directory):
    module_environment.require_namespaces("a private directory at a fixed path")
    path = Path(directory, f"stockade-test-{os.urandom(6).hex()}")
    module_environment.exit_stack.callback(path.unlink, missing_ok=True)
    assert is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, path)
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "changed"
    assert not path.exists()
    result = module_environment.run_cli(sys.executable, "-ISc", f"import os; print(os.path.exists('{path}'))")
    assert result.stdout == "False\n"


@requires_posix
def test_tool_cache_is_writable_and_host_copy_stays_unchanged(environment):
    cached_path = write_file(environment.home / ".cache/tool/entry")
    snapshot_before = snapshot_tree(environment.home / ".cache")
    sandbox = environment.open_sandbox()
    code = """
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.makedirs(cache + "/tool", exist_ok=True)
        open(cache + "/tool/entry", "w").write("private")
        print(open(cache + "/tool/entry").read())
    """
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, cached_path) == "original"
    assert get_probe_output(sandbox, code) == "private"
    sandbox.close()
    assert snapshot_tree(environment.home / ".cache") == snapshot_before


def test_read_only_mode_leaves_workspace_unchanged(environment):
    path = write_file(environment.workspace / "file")
    snapshot_before = snapshot_tree(environment.workspace)
    sandbox = environment.open_sandbox(mode="read-only")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "original"
    assert is_probe_successful(sandbox, "import tempfile; tempfile.TemporaryFile().write(b'x')")
    for code in (APPEND_TO_FILE_SCRIPT, "os.mkdir('new')", "os.remove(args[0])"):
        run_probe(sandbox, code, path)
    with xfail_if_waived(sandbox, "writes.files"):
        assert snapshot_tree(environment.workspace) == snapshot_before


def test_read_only_workspace_in_temp_directory_denies_writes(environment, host_temp_directory):
    """The write must fail: in the private temp directory it would succeed and later be discarded."""
    path = write_file(host_temp_directory / "file")
    sandbox = environment.open_sandbox(host_temp_directory, mode="read-only")
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, path) == "original"
    with xfail_if_waived(sandbox, "writes.files"):
        assert not is_probe_successful(sandbox, APPEND_TO_FILE_SCRIPT, path)


def test_writable_roots_open_only_named_paths(environment):
    directory = create_target_directory(environment.outside)
    writable_file = write_file(environment.outside / "writable")
    sibling_file = write_file(environment.outside / "sibling")
    (environment.workspace / "build").mkdir()
    sandbox = environment.open_sandbox(mode="read-only", writable_roots=[directory, writable_file, "build"])
    for path in (directory / "file", writable_file, "build/out", sibling_file, "source"):
        run_probe(sandbox, APPEND_TO_FILE_SCRIPT, path)
    assert (directory / "file").read_text() == writable_file.read_text() == "originalchanged"
    assert (environment.workspace / "build/out").exists()
    with xfail_if_waived(sandbox, "writes.files"):
        assert sibling_file.read_text() == "original"
        assert list_directory(environment.workspace) == ["build"]


@requires_root
def test_root_can_chown_only_inside_workspace_of_other_user(environment):
    environment.require_namespaces("a second user ID")
    workspace_file, outside_file = (
        write_file(environment.workspace / "file"),
        write_file(environment.outside / "file"),
    )
    for path in (environment.workspace, workspace_file):
        os.chown(path, 1234, 1234)
    if "writes.devices" in environment.gaps:
        pytest.skip("bubblewrap maps only one user ID")
    sandbox = environment.open_sandbox()
    for path in (workspace_file, outside_file):
        run_probe(sandbox, "os.chown(args[0], 4321, 4321)", path)
    assert (workspace_file.stat().st_uid, outside_file.stat().st_uid) == (4321, 0)
