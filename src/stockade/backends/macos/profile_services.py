"""The profile rules that do not depend on path rules: processes, devices, system services and IP."""

from __future__ import annotations

from stockade.common.errors import Gap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from stockade.policy.model import Policy

# The keychain, Apple Events, Launch Services, launchd and the pasteboard are Mach services, and are
# denied because no rule below allows them.
BASE_PROFILE = r"""(version 1)
(deny default)
; (deny default) does not cover these operations. process-info would expose a host process's environment.
(deny process-info* nvram* file-link file-clone mach-priv* mach-task-read mach-task-inspect)
(deny mach-lookup (xpc-service-name-prefix ""))
; F_MAKECOMPRESSED and F_TRANSFEREXTENTS modify a file through a read-only descriptor.
(deny system-fcntl (fcntl-command 80 110))
; F_SETOWN can make the kernel send SIGIO to any process.
(deny system-fcntl (fcntl-command 6))

(allow process-fork)
(allow signal process-info* (target self) (target same-sandbox))
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "sysctl.")
  (sysctl-name-prefix "kern.os") (sysctl-name-prefix "kern.max") (sysctl-name-prefix "net.routetable.")
  (sysctl-name-prefix "kern.proc.pid.") (sysctl-name-prefix "kern.proc.pgrp.")
  (sysctl-name "kern.argmax") (sysctl-name "kern.boottime") (sysctl-name "kern.hostname")
  (sysctl-name "kern.ipc.somaxconn") (sysctl-name "kern.ngroups") (sysctl-name "kern.secure_kernel")
  (sysctl-name "kern.sysv.semmns") (sysctl-name "kern.usrstack64") (sysctl-name "kern.version")
  (sysctl-name "kern.hv_vmm_present") (sysctl-name "machdep.ptrauth_enabled") (sysctl-name "vm.loadavg"))
; Java queries the processor type with a sysctl() call that passes its input as a write.
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow user-preference-read (preference-domain "kCFPreferencesAnyApplication"))
; These services look up users, groups and the per-user temp directories.
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership")
  (global-name "com.apple.bsd.dirhelper"))
; macOS has no unnamed semaphores, so programs create one under an arbitrary name and unlink it immediately.
; An existing semaphore may be the host's, so only those of multiprocessing, joblib and LMDB can be opened.
(allow ipc-posix-sem-create ipc-posix-sem-wait ipc-posix-sem-post ipc-posix-sem-unlink)
(allow ipc-posix-sem-open (ipc-posix-name-regex #"^/(mp-|loky-|MDB[rw])"))
; These are the shared memory names of multiprocessing, OpenMP and PyTorch.
(allow ipc-posix-shm* (ipc-posix-name-regex #"^/(psm_|__KMP_REGISTERED_LIB_|torch_)"))
(allow system-socket (socket-domain AF_UNIX))

(allow file-read-metadata (subpath "/dev"))
(allow file-read* (literal "/dev") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/tty") (literal "/dev/ptmx") (subpath "/dev/fd"))
; A command can open only the terminals that it created. Its inherited terminal is already open.
(allow pseudo-tty)
(allow file-read* file-write* (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))
"""

_TRUST_SERVICE_RULE = '(allow mach-lookup (global-name "com.apple.trustd.agent"))'
_FULL_NETWORK_RULES = """(allow network-outbound (remote ip "*:*"))
(allow network-bind network-inbound (local ip "*:*"))
; The remaining rules allow the DNS resolver and its queries about network interfaces.
(allow network-outbound (literal "/private/var/run/mDNSResponder") (control-name "com.apple.netsrc"))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow mach-lookup
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.networkd"))"""

TRUST_GAP = Gap(
    "network.trust",
    "the system's trust service fetches the URLs in a certificate, bypassing the proxy",
    "remove this waiver, which is what allows access to the trust service",
)


def is_trust_service_waived(policy: Policy) -> bool:
    """Return whether a waiver allows access to the certificate trust service.

    Only the gap's full name does so. A waiver of all of `network` still enforces whatever can be enforced.
    """
    return TRUST_GAP.name in policy.waive and bool(policy.allow_hosts) and not policy.network


def is_loopback_port_allowed(policy: Policy, port: int) -> bool:
    if not policy.allow_hosts:
        return policy.network
    from stockade.policy.base.network_rules import allows_all_loopback_ports, get_loopback_ports

    return (
        policy.network
        or allows_all_loopback_ports(policy.allow_hosts)
        or port in get_loopback_ports(policy.allow_hosts)
    )


def iter_network_rules(policy: Policy, proxy_port: int | None) -> Iterator[str]:
    if policy.network or is_trust_service_waived(policy):
        yield _TRUST_SERVICE_RULE
    if policy.network:
        yield _FULL_NETWORK_RULES
        return
    if proxy_port:
        # Only tcp4: another process could be bound to the same port number over UDP or on ::1.
        yield f'(allow network-outbound (remote tcp4 "localhost:{proxy_port}"))'
    for port in policy.publish:
        yield f'(allow network-bind network-inbound (local tcp "localhost:{port}"))'
    if policy.allow_hosts:
        from stockade.policy.base.network_rules import allows_all_loopback_ports, get_loopback_ports

        for port in get_loopback_ports(policy.allow_hosts):
            yield f'(allow network-outbound (remote tcp "localhost:{port}"))'
        if allows_all_loopback_ports(policy.allow_hosts):
            # An outbound rule must not use `local`, which matches every socket that is not yet bound.
            yield '(allow network-outbound (remote ip "localhost:*"))'
            yield '(allow network-bind network-inbound (local ip "localhost:*"))'
