"""The confirmation of denials from synthetic output and system calls. No test opens a connection."""

import itertools
import os
import socket

import pytest
from support.marks import requires_linux
from support.probes import write_file

from stockade import Policy
from stockade.backends.interface import Command, DeniedSyscall
from stockade.denials.detection import MAX_DENIAL_COUNT, find_denials
from stockade.denials.model import Denial, Grant
from stockade.policy.base.host_info import HostInfo
from stockade.policy.resolver import resolve_policy

pytestmark = requires_linux


def detect_denials(environment, output="", syscalls=(), known_denials=(), system="linux", **policy_fields):
    rules = resolve_policy(
        Policy(environment.workspace, **policy_fields), HostInfo.detect().replace(system=system)
    )
    command = Command([], str(environment.workspace), {})
    return find_denials(rules, command, 1, [output.encode()], syscalls, known_denials)


def test_stale_socket_with_name_of_bound_socket_is_not_reported(environment):
    stale_path, bound_path = (
        directory / f"s{os.getpid()}" for directory in (environment.outside, environment.home)
    )
    with socket.socket(socket.AF_UNIX) as stale_server, socket.socket(socket.AF_UNIX) as server:
        stale_server.bind(str(stale_path))
        stale_server.close()
        server.bind(str(bound_path))
        server.listen()
        output = "".join(f"Error: connect ECONNREFUSED {path}\n" for path in (stale_path, bound_path))
        assert [denial.target for denial in detect_denials(environment, output)] == [str(bound_path)]


def test_connect_grant_depends_on_address_and_policy(environment):
    def find_grants(target, **policy_fields):
        syscalls = [DeniedSyscall("connect", target, "connect()")]
        return [denial.grant for denial in detect_denials(environment, syscalls=syscalls, **policy_fields)]

    assert find_grants("8.8.8.8:443") == [Grant("allow_hosts", "8.8.8.8:443")]
    assert find_grants("169.254.169.254:80")[0].warning
    assert find_grants("8.8.8.8:53") == find_grants("8.8.8.8:443", allow_hosts=["@pypi"]) == [None]
    assert find_grants("8.8.8.8:443", network=True) == []
    assert find_grants("*.com:443") == find_grants("8.8.8.8:99999") == []
    known_denials = [Denial("connect", "example.com:443", "", "proxy", "")]
    assert (
        detect_denials(environment, "Could not resolve host: example.com", known_denials=known_denials) == []
    )


def test_host_device_is_reported_unless_allowed(environment):
    devices = [path for path in ("/dev/net/tun", "/dev/fuse", "/dev/kmsg") if os.access(path, os.R_OK)]
    if not devices:
        pytest.skip("this host has only the basic devices")
    message = f"cat: {devices[0]}: No such file or directory"
    [denial] = detect_denials(environment, message)
    assert (denial.grant.field, denial.grant.value) == ("allow_devices", devices[0])
    assert detect_denials(environment, message, allow_devices=devices[:1]) == []


def test_forged_syscalls_are_not_reported(environment):
    syscalls = [
        DeniedSyscall("write", str(environment.workspace / "a"), "open()"),
        DeniedSyscall("read", "/etc/passwd", "open()"),
        *(DeniedSyscall("write", target, "") for target in ("", "/a" * 5000, "/\0")),
    ]
    assert detect_denials(environment, syscalls=syscalls) == []


def test_denials_are_limited_in_count_and_printable(environment):
    syscalls = [
        DeniedSyscall("write", f"{environment.outside}/\x1b]0;{index}\a", "\x1b[2J" * 999)
        for index in range(5000)
    ]
    denials = detect_denials(environment, syscalls=syscalls)
    assert len(denials) == MAX_DENIAL_COUNT
    assert all((str(denial) + denial.evidence).isprintable() for denial in denials)


def test_path_over_symlink_component_limit_is_not_reported(environment):
    (environment.workspace / "first").symlink_to("absent/../" * 300)
    (environment.workspace / "second").symlink_to("other/../" * 300)
    for prefix, expected_count in (("first", 1), ("first/second", 0)):
        message = f"touch: cannot touch '{prefix}/../outside/new': Read-only file system"
        assert len(detect_denials(environment, message)) == expected_count


def test_confirmation_stops_at_cpu_time_limit(environment):
    environment.monkeypatch.setattr("time.thread_time", itertools.count(step=0.01).__next__)
    syscalls = [DeniedSyscall("write", f"{environment.outside}/{index}", "open()") for index in range(100)]
    assert 0 < len(detect_denials(environment, syscalls=syscalls)) <= 20


@pytest.mark.parametrize(
    ("relative_path", "expected_warning"),
    [
        ("home/.config/stockade/config.toml", "protected"),
        ("home/.gitconfig", "protected"),
        ("outside/hooks/pre-commit", "protected"),
        ("home/.bashrc", "may run"),
        ("home/.config/autostart/a.desktop", "may run"),
        ("outside/bin/tool", "may run"),
        ("home/notes/page", None),
    ],
)
def test_write_grant_has_warning_only_for_sensitive_path(environment, relative_path, expected_warning):
    environment.create_repository()
    environment.run_git("config", "core.hooksPath", str(environment.outside / "hooks"))
    environment.monkeypatch.setenv("PATH", str(environment.outside / "bin"), prepend=os.pathsep)
    (environment.workspace / "link").symlink_to(path := write_file(environment.root / relative_path, ""))
    [denial] = detect_denials(environment, "sh: 1: cannot create link: Read-only file system")
    assert denial.grant.value == str(path)
    assert expected_warning in denial.grant.warning if expected_warning else denial.grant.warning is None


def test_home_and_kernel_directories_get_no_grant(environment):
    (environment.workspace / "link").symlink_to("/proc/self/comm")
    for path in ("link", "/proc", "/dev"):
        denials = detect_denials(environment, f"touch: cannot touch '{path}': Read-only file system")
        assert not any(denial.grant for denial in denials)
    message = f"ls: cannot access '{environment.home}': Permission denied"
    [denial] = detect_denials(environment, message, hidden=[str(environment.root)])
    assert denial.grant is None


@pytest.mark.parametrize(
    ("message", "expected_substring", "allow_hosts_entry"),
    [
        ("touch: /tmp/stockade-absent: Operation not permitted", "write under $TMPDIR", None),
        ("Error: listen EPERM: operation not permitted /tmp/a.sock", "except under $TMPDIR", None),
        ("listen unix /tmp/a.sock: bind: operation not permitted", "except under $TMPDIR", None),
        ("Error: listen EPERM: operation not permitted :::3000", "--allow-host localhost ", "localhost"),
        ("listen tcp 127.0.0.1:0: bind: operation not permitted", "--allow-host localhost ", "localhost"),
        ("Error: connect EPERM 127.0.0.1:1 - Local (0.0.0.0:0)", "--allow-host localhost:1", "localhost"),
        ("dial tcp [::1]:1: connect: operation not permitted", "--allow-host localhost:1", "localhost:1"),
        ("tls: failed to verify certificate: x509: OSStatus -26276", "--waive network.trust", None),
    ],
)
def test_macos_restriction_is_reported_only_on_macos(
    environment, message, expected_substring, allow_hosts_entry
):
    [denial] = detect_denials(environment, message, system="darwin", allow_hosts=["@pypi"])
    assert expected_substring in str(denial)
    assert detect_denials(environment, message, system="linux", allow_hosts=["@pypi"]) == []
    if allow_hosts_entry:
        assert detect_denials(environment, message, system="darwin", allow_hosts=[allow_hosts_entry]) == []
