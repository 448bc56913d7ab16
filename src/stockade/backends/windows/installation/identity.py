"""Selects the account for a sandbox's commands, and the gaps of that choice, in the client process.

In elevated mode, commands run as a sandbox account that setup created. In unelevated mode, they run as the
user.
"""

from __future__ import annotations

import os
import sys

from stockade.backends.windows.installation.setup_record import Account, Installation
from stockade.backends.windows.plan.account_kinds import LOOPBACK, OFFLINE, ONLINE
from stockade.backends.windows.plan.permissions import Principals
from stockade.common.errors import CannotEnforce, Gap, SetupRequired, raise_for_unwaived_gaps
from stockade.common.record import Record
from stockade.policy.base.host_info import PACKAGE_DIRECTORY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.policy.model import Policy

_SETUP_FIX = "run `stockade setup` once; it requests administrator rights"
_UNELEVATED_GAPS = (
    Gap(
        "network.advisory",
        "only proxy variables restrict network access, and a command can ignore them",
        _SETUP_FIX,
    ),
    Gap("secrets.account", "commands run under your account, and can read all your files", _SETUP_FIX),
    Gap(
        "writes.delete",
        "commands can delete and move files in directories over which you have full control",
        _SETUP_FIX,
    ),
    Gap(
        "processes.account",
        "commands run under your account, and can terminate your processes or send requests to them",
        _SETUP_FIX,
    ),
)


class SandboxIdentity(Record):
    """The account under which a sandbox's commands run, and the settings that depend on it."""

    principals: Principals
    account: Account | None  # None in unelevated mode.
    gaps: tuple[Gap, ...]  # The gaps that are known before the self-tests run.
    waivers: tuple[str, ...]
    allows_loopback: bool = False
    proxy_ports: range = range(1)  # Port 0 selects any free port.
    # A venv's python.exe is only a launcher, so the runner would be its child and not the started process.
    python_executable: str = getattr(sys, "_base_executable", sys.executable)
    import_directory: str = os.path.dirname(PACKAGE_DIRECTORY)  # The runner imports Stockade from here.


def select_identity(
    policy: Policy, installation: Installation | None, user_sid: str, try_lock_account: Callable[[str], bool]
) -> SandboxIdentity:
    """Return the identity for `policy`, or raise if one of its gaps is not waived.

    Unelevated mode is used only if `installation` is None. `try_lock_account` takes an account's SID and
    returns whether no other sandbox uses the account. If all are in use, the last account is shared.
    """
    if installation is None:
        return _create_unelevated_identity(policy, user_sid)

    from stockade.backends.windows.plan.network_gaps import PERMANENT_NETWORK_GAPS
    from stockade.policy.base.network_rules import allows_all_loopback_ports

    allows_loopback = allows_all_loopback_ports(policy.allow_hosts)
    if policy.publish and not (allows_loopback or policy.network):
        raise CannotEnforce(
            "on Windows, commands share the loopback interface with the host, so --publish cannot allow a "
            "single port.\nFix: add --allow-host localhost, which lets the host connect to their servers"
        )
    gaps = [] if policy.network else [*PERMANENT_NETWORK_GAPS]
    waivers = (*policy.waive, *installation.waivers)
    accounts = installation.get_accounts(
        ONLINE if policy.network else LOOPBACK if allows_loopback else OFFLINE
    )
    for account in accounts:
        if try_lock_account(account.sid):
            break
    else:
        cause = (
            f"all {len(accounts)} {accounts[0].name} accounts are in use, and sandboxes that share an "
            "account can control each other's processes, and so write in any workspace"
        )
        gaps.append(
            Gap("writes.shared", cause, "close another sandbox, or run more commands in each sandbox")
        )
    raise_for_unwaived_gaps(gaps, waivers)
    principals = Principals(user_sid, installation.group_sid, account.sid)
    return SandboxIdentity(
        principals, account, tuple(gaps), waivers, allows_loopback, installation.proxy_ports
    )


def _create_unelevated_identity(policy: Policy, user_sid: str) -> SandboxIdentity:
    gaps = [gap for gap in _UNELEVATED_GAPS if not (policy.network and gap.name.startswith("network"))]
    if unwaived_gaps := [gap for gap in gaps if not gap.is_waived(policy.waive)]:
        raise SetupRequired(
            "this computer is not set up for Stockade, so nothing was run.\n"
            f"Fix: {_SETUP_FIX}\nWithout setup, the sandbox has these gaps:\n"
            + "".join(f"  {gap.name}: {gap.cause}\n" for gap in unwaived_gaps)
            + "Or accept the gaps: "
            + " ".join(f"--waive {gap.name}" for gap in unwaived_gaps)
        )
    return SandboxIdentity(Principals(user_sid), None, tuple(gaps), policy.waive)
