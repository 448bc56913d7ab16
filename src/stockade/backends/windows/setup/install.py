"""The machine-wide steps of setup, which run in the elevated program.

Each step is idempotent, so running setup again repairs an incomplete or corrupt installation.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial

assert sys.platform == "win32"

from stockade.backends.windows.installation.setup_record import ACCOUNT_NAMES, GROUP_NAME
from stockade.backends.windows.plan import network_filters
from stockade.backends.windows.plan.account_kinds import LOOPBACK, OFFLINE, PROXY_PORTS
from stockade.backends.windows.setup import principals
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.backends.windows.setup.passwords import PasswordStore, generate_password
from stockade.backends.windows.setup.uninstall import remove_orphaned_state
from stockade.backends.windows.win32 import accounts, firewall, lsa, registry, wfp
from stockade.backends.windows.win32.api import Win32Error
from stockade.common.errors import CannotEnforce

_BUILTIN_USERS_SID = "S-1-5-32-545"
_PRODUCT_OPTIONS_KEY = r"SYSTEM\CurrentControlSet\Control\ProductOptions"
# The deny rights prevent remote logons, and prevent a command from outliving its sandbox as a scheduled task.
_LOGON_RIGHTS = (
    lsa.SE_INTERACTIVE_LOGON_NAME,
    lsa.SE_DENY_BATCH_LOGON_NAME,
    lsa.SE_DENY_SERVICE_LOGON_NAME,
    lsa.SE_DENY_NETWORK_LOGON_NAME,
    lsa.SE_DENY_REMOTE_INTERACTIVE_LOGON_NAME,
)


def install_machine_state(executor: StepExecutor, owner_sids: Sequence[str], waivers: Sequence[str]) -> None:
    """Create the sandbox accounts for use by `owner_sids`. Existing owners and waivers are preserved."""
    _check_preconditions()
    previous_installation = principals.read_installation_if_valid()
    # This runs first, because the new setup record will not have the SIDs of deleted accounts.
    remove_orphaned_state(executor, previous_installation)
    sids_by_name = _create_principals(executor)
    for name in ACCOUNT_NAMES:
        _configure_account(executor, name, sids_by_name[name])
    executor.ensure_applied(
        f"let {GROUP_NAME} log on locally, but not from the network, as a task or as a service",
        lambda: lsa.list_rights(sids_by_name[GROUP_NAME]) >= set(_LOGON_RIGHTS),
        lambda: lsa.add_rights(sids_by_name[GROUP_NAME], _LOGON_RIGHTS),
    )
    offline_sids, loopback_sids = (
        [sids_by_name[name] for name in ACCOUNT_NAMES if name.startswith(account_kind)]
        for account_kind in (OFFLINE, LOOPBACK)
    )
    _add_filters(executor, network_filters.plan_filters(offline_sids, loopback_sids))
    _add_firewall_rules(executor, network_filters.plan_firewall_rules(offline_sids, loopback_sids))

    # The accounts are enabled last, so that none can log on before its network filters exist.
    password_store = PasswordStore(executor, sids_by_name, previous_installation, owner_sids, waivers)
    password_store.restrict_registry_key()
    for name in ACCOUNT_NAMES:
        executor.ensure_applied(
            f"enable {name}",
            partial(principals.has_flags, name, principals.ENABLED_FLAGS),
            partial(accounts.set_user_flags, name, principals.ENABLED_FLAGS),
        )
        executor.ensure_applied(
            f"set a new random password for {name}, and test the logon",
            partial(password_store.can_log_on, name),
            partial(password_store.reset_password, name),
        )
    password_store.record_finished_setup()


def _check_preconditions() -> None:
    if str(registry.read_value(_PRODUCT_OPTIONS_KEY, "ProductType")).lower() == "lanmannt":
        raise CannotEnforce(
            "this is a domain controller, where a new user would belong to the whole domain.\n"
            "Fix: use Stockade on a workstation or a member server"
        )
    for name, principal in principals.find_principals().items():
        if principal.comment != principals.ACCOUNT_COMMENT:
            raise CannotEnforce(
                f"the account {name} exists, and Stockade did not create it, so nothing was changed.\n"
                "Fix: rename or delete that account, and run `stockade setup` again"
            )


def _create_principals(executor: StepExecutor) -> dict[str, str]:
    """Create the group and the disabled accounts, and return their SIDs by name."""
    executor.ensure_applied(
        f"create the group {GROUP_NAME}",
        partial(accounts.find_group, GROUP_NAME),
        partial(accounts.add_group, GROUP_NAME, principals.ACCOUNT_COMMENT),
    )
    for name in ACCOUNT_NAMES:
        executor.ensure_applied(
            f"create the user {name}, disabled",
            partial(accounts.find_user, name),
            partial(
                accounts.add_user,
                name,
                generate_password(),
                principals.ACCOUNT_COMMENT,
                principals.DISABLED_FLAGS,
            ),
        )
    dry_run_sids = (
        dict.fromkeys((GROUP_NAME, *ACCOUNT_NAMES), network_filters.NULL_SID) if executor.dry_run else {}
    )
    return dry_run_sids | principals.find_managed_sids()


def _configure_account(executor: StepExecutor, name: str, sid: str) -> None:
    expected_groups = {GROUP_NAME, accounts.lookup_name(_BUILTIN_USERS_SID)}

    def update_memberships() -> None:
        for group_name in sorted(expected_groups ^ accounts.list_user_groups(name)):
            accounts.set_membership(group_name, sid, is_member=group_name in expected_groups)

    executor.ensure_applied(
        f"make {name} a member of only the groups {' and '.join(sorted(expected_groups))}",
        lambda: accounts.list_user_groups(name) == expected_groups,
        update_memberships,
    )
    executor.ensure_applied(
        f"hide {name} from the logon screen",
        lambda: registry.read_value(principals.HIDDEN_USERS_KEY, name) == 0,
        lambda: registry.write_value(principals.HIDDEN_USERS_KEY, name, 0),
    )


def _add_filters(executor: StepExecutor, filters: list[network_filters.WfpFilter]) -> None:
    executor.ensure_applied(
        f"add {len(filters)} WFP filters, which restrict {OFFLINE} to the proxy's ports "
        f"(127.0.0.1:{PROXY_PORTS[0]}-{PROXY_PORTS[-1]}) and {LOOPBACK} to loopback",
        lambda: all(
            wfp.has_matching_filter(network_filters.SUBLAYER_KEY, wfp_filter) for wfp_filter in filters
        ),
        lambda: wfp.replace_filters(
            network_filters.SUBLAYER_KEY, network_filters.SUBLAYER_NAME, filters, filters
        ),
    )


def _add_firewall_rules(executor: StepExecutor, rules: list[network_filters.FirewallRule]) -> None:
    """Add `rules` if local rules are in effect. WFP filters depend on neither the firewall nor its policy."""
    skip_reason = ""
    try:
        if firewall.is_overridden_by_group_policy():
            skip_reason = "group policy overrides local firewall rules"
    except Win32Error as error:
        if error.code in principals.FIREWALL_UNAVAILABLE_ERRORS:
            skip_reason = "Windows Firewall is not running"
        elif not executor.dry_run:
            raise
    if skip_reason:
        executor.report_progress(f"{skip_reason}, so the WFP filters alone block the network")
        return
    for rule in rules:
        executor.ensure_applied(
            f'add the firewall rule "{rule.name}"',
            partial(firewall.has_matching_rule, rule),
            partial(firewall.replace_rule, rule),
        )
