"""The entry point of the Windows backend, in the client."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

from stockade.backends.interface import Backend
from stockade.backends.windows.filesystem.sandbox_state import check_volumes
from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.installation.identity import SandboxIdentity, select_identity
from stockade.backends.windows.instance import WindowsSandboxInstance
from stockade.backends.windows.runner_client.account_lock import AccountLock
from stockade.backends.windows.win32 import security
from stockade.common.debug_log import log_debug
from stockade.common.errors import SetupRequired, raise_for_unsupported_options
from stockade.policy.base.host_info import HostInfo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from stockade.backends.interface import BackendOptions
    from stockade.policy.rules import PathRules


class WindowsBackend(Backend):
    name = "windows"

    def open(self, rules: PathRules, options: BackendOptions) -> WindowsSandboxInstance:
        _reject_unsupported_options(rules, options)
        check_volumes(rules)
        account_lock = AccountLock()
        try:
            return WindowsSandboxInstance(rules, _prepare_identity(rules, account_lock), account_lock)
        except BaseException:
            account_lock.close()
            raise

    def setup(self, report_progress: Callable[[str], None], *, dry_run: bool, waive: Sequence[str]) -> None:
        from stockade.backends.windows.setup import client

        client.run_setup(report_progress, dry_run=dry_run, waive=waive)

    def uninstall(self, report_progress: Callable[[str], None], *, dry_run: bool) -> None:
        from stockade.backends.windows.setup import client

        client.run_uninstall(report_progress, dry_run=dry_run)

    def get_host_details(self) -> dict[str, str]:
        details = {"Windows": "{}.{}.{}".format(*sys.getwindowsversion()[:3])}
        try:
            installation = setup_record.load_finished_installation()
        except SetupRequired as error:
            return details | {"setup": str(error).partition("\n")[0]}
        if installation is None:
            return details | {"mode": "unelevated", "setup": "not run"}
        from stockade.backends.windows.setup import profile_read_grants

        return details | {
            "mode": "elevated",
            "setup": "done",
            "read grants": profile_read_grants.describe_progress(HostInfo.detect()),
        }


def _prepare_identity(rules: PathRules, account_lock: AccountLock) -> SandboxIdentity:
    """Select the account for the commands. In elevated mode, also prepare the files that it must read."""
    with security.open_current_token() as token:
        identity = select_identity(
            rules.policy,
            setup_record.load_finished_installation(),
            security.get_user_sid(token),
            account_lock.try_acquire,
        )
    if not (group_sid := identity.principals.group_sid):
        log_debug("selected unelevated mode: commands run as the current user")
        return identity
    from stockade.backends.windows.runner_client import runtime_copy
    from stockade.backends.windows.setup import profile_read_grants

    log_debug("selected elevated mode: commands run as %s", identity.account and identity.account.name)
    runtime = runtime_copy.ensure_runtime_copy(rules.host.state_directory, group_sid)
    profile_read_grants.ensure_grants_started(rules.host, group_sid)
    return identity.replace(python_executable=runtime.python_path, import_directory=runtime.code_directory)


def _reject_unsupported_options(rules: PathRules, options: BackendOptions) -> None:
    policy = rules.policy
    unsupported_options = (
        (
            options.bind_mounts or policy.git == "commit",
            "--git commit",
            "the private git directory requires a bind mount",
            "commit outside the sandbox, use WSL2, or accept --write .git",
        ),
        (
            options.is_traced,
            "--trace",
            "tracing requires seccomp",
            "omit the option; denials are still detected in the command's output",
        ),
        (
            policy.allow_sockets,
            "--allow-socket",
            "access cannot be granted to a single Unix socket",
            "run the service on loopback, and use --allow-host localhost",
        ),
        (
            policy.allow_devices,
            "--allow-device",
            "each device's own ACL controls access to it",
            "omit the option",
        ),
    )
    raise_for_unsupported_options("Windows", unsupported_options)
