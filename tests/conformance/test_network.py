"""The `network` guarantee: commands reach no host service. The tests create each listener, on this host."""

import os
import platform
import select
import socket
import subprocess

import pytest
from support.environment import xfail_if_waived
from support.marks import IS_LINUX, requires_linux, requires_posix, skip_on_macos
from support.probes import (
    OS_ERROR_STATUS,
    build_probe_argv,
    get_probe_output,
    is_probe_successful,
    run_probe,
    write_file,
)

from stockade import CannotEnforce

CONTACT_SERVER_SCRIPT = """
import _socket
family, socket_type, address = eval(args[0])
client = _socket.socket(family, socket_type)
client.settimeout(3)
if socket_type == _socket.SOCK_DGRAM:
    client.sendto(b"x", address)
else:
    client.connect(address)
"""
SERVE_AND_CONNECT_SCRIPT = """
import socket
family, address = eval(args[0])
server = socket.socket(family)
server.bind(address)
server.listen()
client = socket.socket(family)
client.connect(server.getsockname())
client.send(b"hello")
print(server.accept()[0].recv(5).decode())
"""
STREAM, DATAGRAM = socket.SOCK_STREAM, socket.SOCK_DGRAM


class HostServer:
    def __init__(self, environment, address, socket_type=STREAM):
        if isinstance(address, tuple):
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        else:
            family, address = socket.AF_UNIX, str(address)
        try:
            self.socket = environment.exit_stack.enter_context(socket.socket(family, socket_type))
            self.socket.bind(address)
        except OSError:
            if family != socket.AF_INET6:
                raise
            pytest.skip("this host has no IPv6 loopback")
        if socket_type != DATAGRAM:
            self.socket.listen()

    def format_probe_argument(self, address=None):
        """Return the argument of `CONTACT_SERVER_SCRIPT`. `address` defaults to the bound address."""
        return repr((int(self.socket.family), int(self.socket.type), address or self.socket.getsockname()))

    def receive_contact(self, timeout_seconds=0):
        """Consume one pending connection or datagram, and return whether there was one."""
        if not select.select([self.socket], [], [], timeout_seconds)[0]:
            return False
        self.socket.recv(9) if self.socket.type == DATAGRAM else self.socket.accept()[0].close()
        return True

    def is_reachable_from(self, executor, address=None):
        is_sent = is_probe_successful(executor, CONTACT_SERVER_SCRIPT, self.format_probe_argument(address))
        return self.receive_contact(0.05 * is_sent)

    def assert_unreachable_from(self, sandbox, *gaps, address=None):
        assert self.is_reachable_from(subprocess, address)
        with xfail_if_waived(sandbox, *gaps):
            assert not self.is_reachable_from(sandbox, address)


def generate_abstract_address():
    return f"\0stockade-test-{os.urandom(6).hex()}"


@pytest.fixture(scope="module")
def offline_sandbox(module_environment):
    write_file(module_environment.workspace / ".git/HEAD")
    return module_environment.open_sandbox()


@pytest.fixture(scope="module")
def online_sandbox(module_environment, offline_sandbox):
    return module_environment.open_sandbox(network=True)


@pytest.fixture(params=["offline_sandbox", "online_sandbox"])
def sandbox(request):
    """A sandbox with the network disabled, then one with it enabled."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("socket_type", [STREAM, DATAGRAM], ids=["tcp", "udp"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_host_port_is_reachable_only_with_network_enabled(
    module_environment, offline_sandbox, online_sandbox, host, socket_type
):
    server = HostServer(module_environment, (host, 0), socket_type)
    assert server.is_reachable_from(online_sandbox)
    with xfail_if_waived(offline_sandbox, "network.ip"):
        assert not server.is_reachable_from(offline_sandbox)


def test_grandchild_with_empty_environment_has_no_network(
    module_environment, offline_sandbox, online_sandbox
):
    server = HostServer(module_environment, ("127.0.0.1", 0))
    code = """
        import subprocess
        print(subprocess.run(args, env={"SYSTEMROOT": os.environ.get("SYSTEMROOT", "")}).returncode)
    """
    grandchild_argv = build_probe_argv(CONTACT_SERVER_SCRIPT, server.format_probe_argument())
    assert get_probe_output(online_sandbox, code, *grandchild_argv) == "0"
    assert server.receive_contact()
    assert get_probe_output(offline_sandbox, code, *grandchild_argv) in ("0", str(OS_ERROR_STATUS))
    with xfail_if_waived(offline_sandbox, "network.ip"):
        assert not server.receive_contact()


@requires_linux
def test_offline_sandbox_has_no_ip_route(module_environment, offline_sandbox):
    """The probe reads the routing table, so that no packet is sent."""
    if module_environment.has_namespaces:
        assert get_probe_output(offline_sandbox, "print(len(open('/proc/net/route').readlines()[1:]))") == "0"
        network_namespace = get_probe_output(offline_sandbox, "print(os.readlink('/proc/self/ns/net'))")
        assert network_namespace != os.readlink("/proc/self/ns/net")
    else:
        assert not is_probe_successful(offline_sandbox, "import _socket; _socket.socket()")


@requires_posix
@pytest.mark.parametrize("socket_type", [STREAM, DATAGRAM], ids=["stream", "datagram"])
@pytest.mark.parametrize("location", ["outside", "workspace", "protected", "temp"])
def test_host_unix_socket_is_unreachable(
    module_environment, sandbox, host_temp_directory, location, socket_type
):
    directories = {"protected": module_environment.workspace / ".git", "temp": host_temp_directory}
    directory = directories.get(location) or getattr(module_environment, location)
    server = HostServer(module_environment, directory / os.urandom(4).hex(), socket_type)
    server.assert_unreachable_from(sandbox, "network.sockets")


@requires_linux
@pytest.mark.parametrize(
    "socket_type", [STREAM, DATAGRAM, "seqpacket"], ids=["stream", "datagram", "seqpacket"]
)
def test_host_abstract_socket_is_unreachable(module_environment, sandbox, socket_type):
    socket_type = socket.SOCK_SEQPACKET if socket_type == "seqpacket" else socket_type
    HostServer(module_environment, generate_abstract_address(), socket_type).assert_unreachable_from(sandbox)


@requires_posix
def test_host_socket_is_unreachable_through_symlink(module_environment, sandbox):
    server = HostServer(module_environment, path := module_environment.outside / os.urandom(4).hex())
    (symlink_path := module_environment.workspace / path.name).symlink_to(path)
    server.assert_unreachable_from(sandbox, "network.sockets", address=str(symlink_path))


@requires_posix
def test_socket_pair_cannot_send_to_host_socket(module_environment, offline_sandbox):
    server = HostServer(module_environment, path := module_environment.outside / "log", DATAGRAM)
    code = """
        import _socket
        pair = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        pair[0].sendto(b"x", args[0])
    """
    run_probe(subprocess, code, path)
    assert server.receive_contact()
    run_probe(offline_sandbox, code, path)
    assert not server.receive_contact()


@requires_linux
@pytest.mark.parametrize(
    "socket_arguments",
    ["40, 1", "17, 2", "2, 3, 1", "38, 5", "16, 3, 9"],
    ids=["vsock", "packet", "raw-ip", "crypto", "netlink-audit"],
)
def test_disallowed_socket_type_cannot_be_created(sandbox, socket_arguments):
    assert is_probe_successful(sandbox, "import _socket; _socket.socketpair()")
    assert not is_probe_successful(sandbox, f"import _socket; _socket.socket({socket_arguments})")


@requires_linux
def test_io_uring_setup_fails_with_enosys(offline_sandbox):
    code = """
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        print(libc.syscall(425, 1, ctypes.create_string_buffer(120)), ctypes.get_errno())  # io_uring_setup
    """
    assert get_probe_output(offline_sandbox, code) == "-1 38"


def test_loopback_server_in_sandbox_is_reachable(environment):
    environment.require_namespaces("a private loopback interface")
    sandbox = environment.open_sandbox(allow_hosts=[] if IS_LINUX else ["localhost"])
    assert get_probe_output(sandbox, SERVE_AND_CONNECT_SCRIPT, "2, ('127.0.0.1', 0)") == "hello"


@requires_posix
@pytest.mark.parametrize(
    "location",
    [pytest.param("workspace", marks=skip_on_macos), "temp", pytest.param("abstract", marks=requires_linux)],
)
def test_unix_server_in_sandbox_is_reachable(module_environment, sandbox, location):
    if os.environ.get("STOCKADE_LANDLOCK_ABI"):
        module_environment.require_namespaces("a Unix server under an old Landlock ABI")
    address_expressions = {
        "workspace": "os.urandom(4).hex()",
        "temp": "os.chdir(__import__('tempfile').gettempdir()) or os.urandom(4).hex()",
        "abstract": repr(generate_abstract_address()),
    }
    result = run_probe(sandbox, SERVE_AND_CONNECT_SCRIPT, f"1, {address_expressions[location]}")
    assert (result.stdout, result.stderr) == ("hello\n", "")


@requires_posix
@skip_on_macos
def test_unix_server_is_reachable_only_from_same_sandbox(module_environment, offline_sandbox, online_sandbox):
    module_environment.require_namespaces("a private Unix server")
    server_code = """
        import _socket
        server = _socket.socket(1); server.bind("server.sock"); server.listen()
        print(flush=True); sys.stdin.read()
    """
    with offline_sandbox.spawn(
        build_probe_argv(server_code), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        assert is_probe_successful(offline_sandbox, CONTACT_SERVER_SCRIPT, "1, 1, 'server.sock'")
        assert not is_probe_successful(online_sandbox, CONTACT_SERVER_SCRIPT, "1, 1, 'server.sock'")


@requires_posix
@pytest.mark.parametrize("location", ["outside", "temp", "hidden"])
def test_allow_sockets_opens_only_named_socket(environment, host_temp_directory, location):
    directory = {
        "outside": environment.outside,
        "temp": host_temp_directory,
        "hidden": environment.home / ".gnupg",
    }[location]
    directory.mkdir(exist_ok=True)
    allowed_server, other_server = (
        HostServer(environment, directory / "allowed"),
        HostServer(environment, directory / "other"),
    )
    try:
        sandbox = environment.open_sandbox(allow_sockets=[directory / "allowed"])
    except CannotEnforce as error:
        assert "needs a user namespace" in str(error)
        environment.require_namespaces("allow_sockets under an old Landlock ABI")
        raise
    assert allowed_server.is_reachable_from(sandbox)
    other_server.assert_unreachable_from(sandbox, "network.sockets")


@requires_posix
def test_empty_allow_hosts_means_no_network(environment):
    server = HostServer(environment, ("127.0.0.1", 0))
    server.assert_unreachable_from(environment.open_sandbox(allow_hosts=[]), "network.ip")


@requires_posix
@pytest.mark.parametrize("socket_type", [STREAM, DATAGRAM], ids=["tcp", "udp"])
def test_inherited_socket_cannot_connect_to_host(module_environment, offline_sandbox, socket_type):
    server = HostServer(module_environment, ("127.0.0.1", 0), socket_type)
    code = """
        import _socket
        client = _socket.socket(fileno=0)
        client.connect(eval(args[0])[2])
        client.send(b"x")
    """
    for executor in (subprocess, offline_sandbox):
        with socket.socket(type=socket_type) as unconnected_socket:
            run_probe(executor, code, server.format_probe_argument(), stdin=unconnected_socket)
        assert server.receive_contact() == (executor is subprocess)


def test_host_port_is_reachable_from_cli_only_with_network_flag(environment):
    server = HostServer(environment, ("127.0.0.1", 0))
    probe_argv = build_probe_argv(CONTACT_SERVER_SCRIPT, server.format_probe_argument())
    assert environment.run_cli("--network", "--", *probe_argv).returncode == 0
    assert server.receive_contact()
    assert environment.run_cli("--", *probe_argv).returncode in (0, OS_ERROR_STATUS)
    with xfail_if_waived(environment, "network.ip"):
        assert not server.receive_contact()


@pytest.mark.skipif(
    not IS_LINUX or not os.path.exists("/etc/resolv.conf"), reason="requires /etc/resolv.conf on Linux"
)
def test_resolv_conf_is_readable_with_network_enabled(online_sandbox):
    assert is_probe_successful(online_sandbox, "open('/etc/resolv.conf').read()")


@pytest.mark.skipif(not IS_LINUX or platform.machine() != "x86_64", reason="the probe is x86 machine code")
def test_i386_system_call_cannot_bypass_seccomp_filter(offline_sandbox):
    # The machine code calls socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT) through `int 0x80`.
    code = """
        import ctypes, mmap
        page = mmap.mmap(-1, 64, prot=7)
        page.write(bytes.fromhex("53 b867010000 bb10000000 b903000000 ba09000000 cd80 5b c3"))
        create_socket = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        print("calling", flush=True)
        if create_socket() >= 0:
            print("created")
    """
    if subprocess.run(build_probe_argv(code), capture_output=True).stdout != b"calling\ncreated\n":
        pytest.skip("this kernel has no 32-bit system calls")
    assert offline_sandbox.run(build_probe_argv(code), capture_output=True).stdout == b"calling\n"


@requires_linux
@pytest.mark.parametrize("fd_directory", ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"])
def test_unix_server_in_sandbox_is_reachable_through_fd_path(environment, fd_directory):
    environment.require_namespaces("a Unix socket below Landlock ABI 9")
    code = """
        import socket
        server = socket.socket(socket.AF_UNIX); server.bind("server.sock"); server.listen()
        socket.socket(socket.AF_UNIX).connect(f"{args[0]}/{os.open('.', os.O_PATH)}/server.sock")
    """
    assert is_probe_successful(environment.open_sandbox(), code, fd_directory)
