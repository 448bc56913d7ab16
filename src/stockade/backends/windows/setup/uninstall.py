"""The machine-wide steps of uninstall, in the elevated program.

They do not require the installation record, so they also clean up after a failed setup.
"""

from __future__ import annotations

import sys
from functools import partial

assert sys.platform == "win32"

from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.installation.setup_record import ACCOUNT_NAMES, GROUP_NAME, Installation
from stockade.backends.windows.plan import network_filters
from stockade.backends.windows.setup import principals
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.backends.windows.win32 import accounts, firewall, lsa, registry, wfp
from stockade.backends.windows.win32.api import Win32Error
from stockade.common.errors import StockadeError


def has_machine_state() -> bool:
    """Return whether any machine-wide state exists. This needs no administrator rights.

    The filters need not be queried, because the group is created before them and deleted after them.
    """
    return bool(principals.find_managed_sids()) or registry.has_key(setup_record.REGISTRY_KEY)


def remove_machine_state(executor: StepExecutor) -> None:
    """Remove the accounts before their network filters, and remove the group last."""
    installation, sids_by_name = principals.read_installation_if_valid(), principals.find_managed_sids()
    account_sids = {name: sid for name, sid in sids_by_name.items() if name != GROUP_NAME}
    _raise_for_running_processes(account_sids)
    if installation and installation.is_finished and not executor.dry_run:
        registry.write_value(
            setup_record.REGISTRY_KEY,
            setup_record.REGISTRY_VALUE_NAME,
            installation.replace(is_finished=False).to_lines(),
        )
    remove_orphaned_state(executor, installation)
    _remove_accounts(executor, account_sids)
    _remove_network_filters(executor)
    executor.ensure_removed(
        f"delete HKLM\\{setup_record.REGISTRY_KEY}, with the passwords",
        lambda: registry.has_key(setup_record.REGISTRY_KEY),
        lambda: registry.delete_key(setup_record.REGISTRY_KEY),
    )
    if group_sid := sids_by_name.get(GROUP_NAME):
        _remove_logon_rights(executor, group_sid)
        executor.ensure_removed(
            f"delete the group {GROUP_NAME}",
            partial(accounts.find_group, GROUP_NAME),
            partial(accounts.delete_group, GROUP_NAME),
        )


def remove_orphaned_state(executor: StepExecutor, installation: Installation | None) -> None:
    """Remove the profiles and rights of manually deleted accounts. Only `installation` has their SIDs."""
    if not installation:
        return
    # The lookup is by SID, because a lookup by name would also fail for a renamed account.
    for account in installation.accounts:
        if not accounts.is_known_sid(account.sid):
            _remove_profile(executor, account.name, account.sid)
    if not accounts.is_known_sid(installation.group_sid):
        _remove_logon_rights(executor, installation.group_sid)


def _remove_accounts(executor: StepExecutor, account_sids: dict[str, str]) -> None:
    for name in account_sids:
        executor.ensure_applied(
            f"disable {name}",
            partial(principals.has_flags, name, principals.DISABLED_FLAGS),
            partial(accounts.set_user_flags, name, principals.DISABLED_FLAGS),
        )
    _raise_for_running_processes(account_sids)  # A process may have started before its account was disabled.
    for name, sid in account_sids.items():
        _remove_profile(executor, name, sid)
        executor.ensure_removed(
            f"delete the user {name}", partial(accounts.find_user, name), partial(accounts.delete_user, name)
        )
    for name in ACCOUNT_NAMES:
        executor.ensure_removed(
            f"remove {name} from the list of hidden users",
            partial(_has_managed_hidden_user_value, name),
            partial(registry.delete_value, principals.HIDDEN_USERS_KEY, name),
        )
    for key in (principals.HIDDEN_USERS_KEY, principals.SPECIAL_ACCOUNTS_KEY):
        executor.ensure_removed(
            f"delete the empty key HKLM\\{key}",
            partial(registry.is_key_empty, key),
            partial(registry.delete_key, key),
        )


def _remove_profile(executor: StepExecutor, account_name: str, account_sid: str) -> None:
    executor.ensure_removed(
        f"delete the profile of {account_name}",
        partial(registry.has_key, rf"{principals.WINDOWS_NT_KEY}\ProfileList\{account_sid}"),
        partial(accounts.delete_profile, account_sid, account_name),
    )


def _remove_logon_rights(executor: StepExecutor, group_sid: str) -> None:
    executor.ensure_removed(
        f"remove the logon rights of {GROUP_NAME}",
        partial(lsa.list_rights, group_sid),
        partial(lsa.remove_all_rights, group_sid),
    )


def _remove_network_filters(executor: StepExecutor) -> None:
    try:
        for rule in network_filters.plan_firewall_rules():
            executor.ensure_removed(
                f'remove the firewall rule "{rule.name}"',
                partial(firewall.has_rule, rule.name),
                partial(firewall.remove_rules, rule.name),
            )
    except Win32Error as error:
        if error.code not in principals.FIREWALL_UNAVAILABLE_ERRORS:
            raise
        executor.report_progress(
            'Windows Firewall is not running, so any rules named "Stockade: ..." remain, but have no effect'
        )
    executor.ensure_removed(
        "remove the WFP filters and their sublayer",
        lambda: wfp.has_sublayer(network_filters.SUBLAYER_KEY),
        lambda: wfp.replace_filters(
            network_filters.SUBLAYER_KEY, network_filters.SUBLAYER_NAME, network_filters.plan_filters(), []
        ),
    )


def _has_managed_hidden_user_value(account_name: str) -> bool:
    """Return whether `account_name` is hidden, unless it names an account that Stockade did not create."""
    user = accounts.find_user(account_name)
    is_unmanaged = user is not None and user.comment != principals.ACCOUNT_COMMENT
    return not is_unmanaged and registry.read_value(principals.HIDDEN_USERS_KEY, account_name) is not None


def _raise_for_running_processes(account_sids: dict[str, str]) -> None:
    """Raise if an account has a process, which would outlive the account and have full network access."""
    if running_processes := accounts.list_processes_owned_by(set(account_sids.values())):
        raise StockadeError(
            f"sandboxed processes are still running: {', '.join(running_processes[:10])}.\n"
            "Fix: close every sandbox, and run `stockade uninstall` again"
        )
