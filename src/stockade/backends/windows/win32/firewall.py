"""Windows Firewall rules that block one user's outbound traffic."""

from __future__ import annotations

import ctypes
import ipaddress
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.wintypes import LONG, LPVOID, PLONG, PSHORT, SHORT
from typing import TYPE_CHECKING

assert sys.platform == "win32"

from stockade.backends.windows.win32 import com
from stockade.backends.windows.win32.api import (
    ERROR_FILE_NOT_FOUND,
    GUID,
    Win32Error,
    format_sddl,
    parse_sddl,
)

if TYPE_CHECKING:
    from stockade.backends.windows.plan.network_filters import FirewallRule

NET_FW_ACTION_BLOCK = 0
NET_FW_RULE_DIR_OUT = 2
NET_FW_IP_PROTOCOL_ANY = 256
NET_FW_PROFILE2_ALL = 0x7FFFFFFF
NET_FW_MODIFY_STATE_GP_OVERRIDE = 1
VARIANT_TRUE = -1
_MAX_RULES_PER_NAME = 100

NetFwPolicy2 = GUID.parse("e2b3c97f-6ae1-41ac-817a-f6f92166d7dd")
NetFwRule = GUID.parse("2c5bc43e-3369-4c33-ab0c-be9469677af4")
INetFwPolicy2 = com.ComInterface(
    "98325047-c671-4174-8d81-defcd3f03186", get_Rules=(18, LPVOID), get_LocalPolicyModifyState=(28, PLONG)
)
INetFwRules = com.ComInterface(
    "9c4c6277-5027-441e-afae-ca1f542da009", Add=(8, LPVOID), Remove=(9, LPVOID), Item=(10, LPVOID, LPVOID)
)
INetFwRule3 = com.ComInterface(
    "b21563ff-d696-4222-ab46-4e89b73ab34a",
    put_Name=(8, LPVOID),
    get_ApplicationName=(11, LPVOID),
    get_ServiceName=(13, LPVOID),
    get_Protocol=(15, PLONG),
    put_Protocol=(16, LONG),
    get_RemoteAddresses=(23, LPVOID),
    put_RemoteAddresses=(24, LPVOID),
    get_Direction=(27, PLONG),
    put_Direction=(28, LONG),
    get_Enabled=(33, PSHORT),
    put_Enabled=(34, SHORT),
    get_Profiles=(37, PLONG),
    put_Profiles=(38, LONG),
    get_Action=(41, PLONG),
    put_Action=(42, LONG),
    get_LocalUserAuthorizedList=(49, LPVOID),
    put_LocalUserAuthorizedList=(50, LPVOID),
)

_BLOCK_OUTBOUND_PROPERTIES = {
    "Protocol": NET_FW_IP_PROTOCOL_ANY,
    "Direction": NET_FW_RULE_DIR_OUT,
    "Action": NET_FW_ACTION_BLOCK,
    "Profiles": NET_FW_PROFILE2_ALL,
    "Enabled": VARIANT_TRUE,
}


@contextmanager
def _open_rules(action: str, name: str) -> Iterator[com.ComObject]:
    with (
        com.enter_apartment(),
        com.create_instance(NetFwPolicy2, INetFwPolicy2, action, name) as policy,
        policy.get_object(INetFwRules, "get_Rules") as rules,
    ):
        yield rules


def _find_rule(rules: com.ComObject, name: str) -> com.ComObject | None:
    try:
        item = rules.get_object(com.IUnknown, "Item", name)
    except Win32Error as error:
        if error.code == ERROR_FILE_NOT_FOUND:
            return None
        raise
    with item:
        return item.get_object(INetFwRule3, "QueryInterface", ctypes.byref(INetFwRule3.iid))


def is_overridden_by_group_policy() -> bool:
    """Return whether group policy makes the firewall ignore local rules."""
    with (
        com.enter_apartment(),
        com.create_instance(NetFwPolicy2, INetFwPolicy2, "query", "Windows Firewall") as policy,
    ):
        return policy.get_integer("get_LocalPolicyModifyState") == NET_FW_MODIFY_STATE_GP_OVERRIDE


def has_rule(name: str) -> bool:
    with _open_rules("read the firewall rule", name) as rules:
        if (stored_rule := _find_rule(rules, name)) is None:
            return False
        with stored_rule:
            return True


def has_matching_rule(rule: FirewallRule) -> bool:
    with _open_rules("read the firewall rule", rule.name) as rules:
        if (stored_rule := _find_rule(rules, rule.name)) is None:
            return False
        with stored_rule:
            return (
                all(
                    stored_rule.get_integer(f"get_{name}") == value
                    for name, value in _BLOCK_OUTBOUND_PROPERTIES.items()
                )
                and not stored_rule.get_string("get_ApplicationName")
                and not stored_rule.get_string("get_ServiceName")
                and _parse_address_ranges(stored_rule.get_string("get_RemoteAddresses"))
                == _parse_address_ranges(rule.remote_addresses)
                and _has_users(stored_rule, rule.user_sddl)
            )


def replace_rule(rule: FirewallRule) -> None:
    remove_rules(rule.name)
    error_context = "add the firewall rule", rule.name
    with (
        _open_rules(*error_context) as rules,
        com.create_instance(NetFwRule, INetFwRule3, *error_context) as new_rule,
    ):
        new_rule.call_method("put_Name", rule.name)
        for name, value in _BLOCK_OUTBOUND_PROPERTIES.items():
            new_rule.call_method(f"put_{name}", value)
        new_rule.call_method("put_RemoteAddresses", rule.remote_addresses)
        new_rule.call_method("put_LocalUserAuthorizedList", rule.user_sddl)
        # If the user list were dropped, the rule would block the outbound traffic of every account.
        if _has_users(new_rule, rule.user_sddl):
            rules.call_method("Add", new_rule.pointer)


def remove_rules(name: str) -> None:
    """Remove every rule named `name`. Names are not unique, and each `Remove` call removes only one rule."""
    for _ in range(_MAX_RULES_PER_NAME):
        if not has_rule(name):
            return
        with _open_rules("remove the firewall rule", name) as rules:
            rules.call_method("Remove", name)


def _has_users(rule: com.ComObject, user_sddl: str) -> bool:
    return _normalize_sddl(rule.get_string("get_LocalUserAuthorizedList")) == _normalize_sddl(user_sddl)


def _normalize_sddl(sddl: str) -> str:
    return sddl and format_sddl(parse_sddl(sddl))


def _parse_address_ranges(addresses: str) -> set[tuple[str, str]]:
    """Return the first and last address of each entry in `addresses`.

    The firewall may return the entries in a different order, and a range as a subnet.
    """
    address_ranges = set()
    for entry in addresses.split(","):
        start, _, end = entry.partition("-")
        try:
            address_ranges.add(
                (str(ipaddress.ip_network(start)[0]), str(ipaddress.ip_network(end or start)[-1]))
            )
        except ValueError:
            address_ranges.add((entry, entry))  # The entry is a keyword, such as LocalSubnet.
    return address_ranges
