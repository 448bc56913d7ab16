"""The machine-wide steps of setup and uninstall, run against `FakeWindows`."""

import ctypes

import pytest
from support.marks import require_platform

require_platform("win32")

import winreg

import win32api
import win32security
from support.windows.fake_machine import HKLM, TEST_ROOT_KEY, patch_account_names, snapshot_machine
from support.windows.fake_windows import MUTATING_CALL_PATTERN, USERS_GROUP_NAME, SimulatedCrash

from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.installation.setup_record import (
    ACCOUNT_NAMES,
    GROUP_NAME,
    load_finished_installation,
)
from stockade.backends.windows.plan import network_filters
from stockade.backends.windows.plan.account_kinds import LOOPBACK, OFFLINE, ONLINE
from stockade.backends.windows.setup import principals
from stockade.backends.windows.setup.idempotent_steps import StepExecutor
from stockade.backends.windows.setup.install import install_machine_state
from stockade.backends.windows.setup.uninstall import has_machine_state, remove_machine_state
from stockade.backends.windows.win32 import accounts, registry, wfp
from stockade.common.errors import CannotEnforce, SetupRequired, StockadeError

ALICE_SID, BOB_SID = "S-1-5-21-7-7-7-1001", "S-1-5-21-7-7-7-1002"
BLOCK_FILTER_COUNTS = {OFFLINE: 8, LOOPBACK: 6}


def run_install(owner_sid=ALICE_SID, waivers=(), dry_run=False):
    output_lines = []
    install_machine_state(StepExecutor(output_lines.append, dry_run=dry_run), [owner_sid], waivers)
    return output_lines


def run_uninstall(dry_run=False):
    output_lines = []
    remove_machine_state(StepExecutor(output_lines.append, dry_run=dry_run))
    return output_lines


def get_passwords(windows):
    return {name: user.password for name, user in windows.users.items()}


def count_block_filters(windows, account_names):
    return [windows.count_block_filters(windows.users[name].sid) for name in account_names]


def write_record_value(value):
    registry.write_value(setup_record.REGISTRY_KEY, setup_record.REGISTRY_VALUE_NAME, value)


def assert_record_matches_accounts(windows):
    installation = load_finished_installation()
    stored_passwords = {account.name: account.decrypt_password() for account in installation.accounts}
    assert stored_passwords == get_passwords(windows)
    assert [account.sid for account in installation.accounts] == [
        windows.users[name].sid for name in setup_record.ACCOUNT_NAMES
    ]
    assert installation.group_sid == windows.groups[GROUP_NAME].sid


def assert_security_invariants(windows):
    """Assert that each enabled account has its filters, and that a finished record is correct."""
    for name in {OFFLINE, LOOPBACK} & set(windows.users):
        user = windows.users[name]
        is_disabled = user.flags & accounts.UF_ACCOUNTDISABLE
        assert is_disabled or windows.count_block_filters(user.sid) == BLOCK_FILTER_COUNTS[name]
    if (installation := setup_record.read_installation()) and installation.is_finished:
        assert_record_matches_accounts(windows)


def test_setup_creates_hidden_accounts_with_network_filters(windows):
    assert load_finished_installation() is None
    run_install(waivers=["network.dns"])

    assert_record_matches_accounts(windows)
    assert load_finished_installation().waivers == ("network.dns",)
    account_names = (OFFLINE, LOOPBACK, ONLINE)
    account_sids = {windows.users[name].sid for name in account_names}
    members_by_group = {name: group.members for name, group in windows.groups.items() if group.members}
    assert members_by_group == {USERS_GROUP_NAME: account_sids, GROUP_NAME: account_sids}
    assert count_block_filters(windows, account_names) == [8, 6, 0]
    assert [registry.read_value(principals.HIDDEN_USERS_KEY, name) for name in account_names] == [0, 0, 0]
    assert {user.flags for user in windows.users.values()} == {0x10241}
    assert "SeDenyBatchLogonRight" in windows.rights[windows.groups[GROUP_NAME].sid]
    assert len(set(get_passwords(windows).values())) == 3
    assert windows.firewall_rules[0] == {
        "Name": "Stockade: block StockadeOffline",
        "Protocol": 256,
        "Direction": 2,
        "Action": 0,
        "Profiles": 0x7FFFFFFF,
        "Enabled": -1,
        "RemoteAddresses": network_filters.plan_firewall_rules()[0].remote_addresses,
        "LocalUserAuthorizedList": f"O:LSD:(A;;CC;;;{windows.users[OFFLINE].sid})",
    }


def test_all_accounts_are_filtered_by_kind_and_removed_by_uninstall(windows, monkeypatch):
    patch_account_names(monkeypatch, ACCOUNT_NAMES)
    initial_state = snapshot_machine(windows)
    run_install()
    assert_record_matches_accounts(windows)
    assert count_block_filters(windows, ACCOUNT_NAMES) == [8] * 8 + [6] * 4 + [0] * 4
    assert [rule["LocalUserAuthorizedList"].count("(A;") for rule in windows.firewall_rules] == [8, 4]
    run_uninstall()
    assert snapshot_machine(windows) == initial_state


def get_filter_conditions(windows, name):
    (named_filter,) = (
        wfp_filter
        for wfp_filter in windows.filters.values()
        if wfp_filter.displayData.name == f"Stockade: {name}"
    )
    conditions = named_filter.filterCondition[: named_filter.numFilterConditions]
    return {str(condition.fieldKey): condition.conditionValue for condition in conditions}


def test_filter_addresses_and_ports_use_wfp_byte_order(windows):
    run_install()
    address_key = str(wfp.FWPM_CONDITION_IP_REMOTE_ADDRESS)

    proxy_conditions = get_filter_conditions(windows, "permit the proxy (connect, IPv4)")
    assert proxy_conditions[address_key].uint32 == 0x7F000001
    port_range = proxy_conditions[str(wfp.FWPM_CONDITION_IP_REMOTE_PORT)].rangeValue[0]
    assert (port_range.valueLow.uint16, port_range.valueHigh.uint16) == (46400, 46463)
    accept_conditions = get_filter_conditions(windows, "permit the proxy (accept, IPv4)")
    assert str(wfp.FWPM_CONDITION_IP_LOCAL_PORT) in accept_conditions
    ipv4_range = get_filter_conditions(windows, "permit loopback (accept, IPv4)")[address_key].rangeValue[0]
    assert (ipv4_range.valueLow.uint32, ipv4_range.valueHigh.uint32) == (0x7F000000, 0x7FFFFFFF)
    ipv6_address = get_filter_conditions(windows, "permit loopback (connect, IPv6)")[address_key]
    assert ctypes.string_at(ipv6_address.byteArray16, 16) == bytes(15) + b"\1"


def read_record_key_aces():
    key = win32api.RegOpenKeyEx(HKLM, setup_record.REGISTRY_KEY, 0, winreg.KEY_READ)
    dacl = win32api.RegGetKeySecurity(key, 4).GetSecurityDescriptorDacl()
    aces = map(dacl.GetAce, range(dacl.GetAceCount()))
    return [(kind, mask, win32security.ConvertSidToStringSid(sid)) for (kind, _), mask, sid in aces]


def test_passwords_are_encrypted_and_unreadable_by_sandbox_accounts(windows):
    output_lines = run_install()

    assert read_record_key_aces() == [
        (1, winreg.KEY_ALL_ACCESS, windows.groups[GROUP_NAME].sid),
        (0, winreg.KEY_ALL_ACCESS, "S-1-5-18"),
        (0, winreg.KEY_ALL_ACCESS, "S-1-5-32-544"),
        (0, winreg.KEY_READ, ALICE_SID),
    ]
    installation = load_finished_installation()
    for account in installation.accounts:
        assert account.decrypt_password().encode() not in account.encrypted_password
        assert account.decrypt_password() not in str(output_lines)
        assert repr(account.encrypted_password) not in repr(installation)


def test_second_setup_changes_nothing(windows):
    run_install()
    windows.calls.clear()
    assert run_install() == []
    assert windows.mutating_calls == []


def test_setup_for_second_user_preserves_passwords_owners_and_waivers(windows):
    run_install(ALICE_SID, ["network.dns"])
    initial_passwords = get_passwords(windows)
    run_install(BOB_SID)

    assert get_passwords(windows) == initial_passwords
    assert [sid for *_, sid in read_record_key_aces()[3:]] == [ALICE_SID, BOB_SID]
    assert load_finished_installation().waivers == ("network.dns",)


def test_uninstall_restores_initial_state(windows):
    windows.add_user("unrelated")
    initial_state = snapshot_machine(windows)
    assert not has_machine_state()
    run_install()
    windows.add_profile(windows.users[OFFLINE].sid)
    windows.add_profile(windows.users[ONLINE].sid)
    del windows.users[ONLINE]
    assert has_machine_state()

    run_uninstall()

    assert snapshot_machine(windows) == initial_state
    assert not has_machine_state()
    assert run_uninstall() == []


@pytest.mark.parametrize("reruns_setup", [False, True])
def test_uninstall_removes_state_of_manually_deleted_accounts(windows, reruns_setup):
    initial_state = snapshot_machine(windows)
    run_install()
    windows.add_profile(windows.users.pop(ONLINE).sid)
    del windows.groups[GROUP_NAME]
    if reruns_setup:
        run_install()
    run_uninstall()
    assert snapshot_machine(windows) == initial_state


def test_setup_preserves_profile_of_renamed_account(windows):
    run_install()
    windows.users["renamed"] = renamed_user = windows.users.pop(ONLINE)
    windows.add_profile(renamed_user.sid)
    run_install()
    assert registry.has_key(rf"{principals.WINDOWS_NT_KEY}\ProfileList\{renamed_user.sid}")


@pytest.mark.parametrize("is_elevated", [True, False])
def test_dry_run_lists_every_change_and_applies_none(windows, is_elevated):
    for action in (run_install, run_uninstall):
        initial_state = snapshot_machine(windows)
        windows.calls.clear()
        windows.is_elevated = is_elevated
        planned_changes = [
            line.removeprefix("would ").removesuffix(", if necessary") for line in action(dry_run=True)
        ]
        assert (snapshot_machine(windows), windows.mutating_calls) == (initial_state, [])
        assert "LogonUserW" not in windows.calls

        windows.is_elevated = True
        applied_changes = [line for line in action() if "the empty key" not in line]
        assert planned_changes == applied_changes


def list_faults(windows, action):
    """Run `action`, and return the values of `FakeWindows.fault` to inject into later runs.

    They are an error and a crash for each mutating call, and an error for the last call of each function.
    """
    windows.calls.clear()
    action()
    # Of consecutive calls of one function, as for the filters of a transaction, only the first and the last
    # are used.
    calls = [
        (index, name)
        for index, name in enumerate(windows.calls)
        if windows.calls[index - 1 : index + 2] != [name] * 3
    ]
    mutation_faults = [
        (index, fault_kind)
        for index, name in calls
        if MUTATING_CALL_PATTERN.search(name)
        for fault_kind in ("error", "crash")
    ]
    last_index_by_name = {name: index for index, name in calls}
    return mutation_faults + [(index, "error") for index in last_index_by_name.values()]


def assert_fails_safely(windows, action, fault):
    windows.calls.clear()
    windows.fault = fault
    with pytest.raises((StockadeError, SimulatedCrash)) as error_info:
        action()
    windows.fault = None
    if fault[1] == "crash":
        windows.allocations.clear()
    else:
        assert "Windows error 5" in str(error_info.value) and "\nFix: " in str(error_info.value)
    assert_security_invariants(windows)


@pytest.mark.parametrize("next_action", ["setup", "uninstall"])
def test_setup_failure_at_any_step_is_recoverable(windows, next_action):
    initial_state = snapshot_machine(windows)
    faults = list_faults(windows, run_install)
    installed_state = snapshot_machine(windows)
    assert len(faults) > 80
    for fault in faults:
        run_uninstall()
        assert snapshot_machine(windows) == initial_state, fault
        assert_fails_safely(windows, run_install, fault)
        if next_action == "setup":
            run_install()
            assert snapshot_machine(windows) == installed_state, fault
            assert_record_matches_accounts(windows)


@pytest.mark.parametrize("next_action", ["setup", "uninstall"])
def test_uninstall_failure_at_any_step_is_recoverable(windows, next_action):
    def install_with_profile():
        run_install()
        windows.add_profile(windows.users[OFFLINE].sid)

    initial_state = snapshot_machine(windows)
    install_with_profile()
    for fault in list_faults(windows, run_uninstall):
        install_with_profile()
        assert_fails_safely(windows, run_uninstall, fault)
        assert has_machine_state() or snapshot_machine(windows) == initial_state, fault
        if next_action == "setup":
            run_install()
            assert_record_matches_accounts(windows)
            assert_security_invariants(windows)
        run_uninstall()
        assert snapshot_machine(windows) == initial_state, fault


def get_first_filter(windows):
    return next(iter(windows.filters.values()))


CORRUPTION_FUNCTIONS = {
    "password changed": lambda windows: setattr(windows.users[OFFLINE], "password", "other"),
    "account locked out": lambda windows: setattr(
        windows.users[ONLINE], "flags", principals.ENABLED_FLAGS | accounts.UF_LOCKOUT
    ),
    "password expiry enabled": lambda windows: setattr(windows.users[ONLINE], "flags", 0x201),
    "user deleted": lambda windows: windows.users.pop(OFFLINE),
    "user added to administrators": lambda windows: windows.groups["Administratoren"].members.add(
        windows.users[ONLINE].sid
    ),
    "logon rights removed": lambda windows: windows.rights.clear(),
    "filter deleted": lambda windows: windows.filters.popitem(),
    "filter disabled": lambda windows: setattr(get_first_filter(windows), "flags", 0x21),
    "filter conditions removed": lambda windows: setattr(get_first_filter(windows), "numFilterConditions", 1),
    "rule disabled": lambda windows: windows.firewall_rules[0].update(Enabled=0),
    "rule limited to subnet": lambda windows: windows.firewall_rules[0].update(RemoteAddresses="LocalSubnet"),
    "rule limited to one program": lambda windows: windows.firewall_rules[1].update(ApplicationName="a.exe"),
    "rule duplicated": lambda windows: windows.firewall_rules.insert(
        0, windows.firewall_rules[0] | {"Action": 1}
    ),
    "user shown on logon screen": lambda _: registry.write_value(principals.HIDDEN_USERS_KEY, ONLINE, 1),
    "record zeroed": lambda _: write_record_value(0),
    "record deleted": lambda _: registry.delete_key(setup_record.REGISTRY_KEY),
}


@pytest.mark.parametrize("corruption", CORRUPTION_FUNCTIONS)
def test_setup_repairs_corrupt_installation(windows, corruption):
    run_install()
    installed_state = snapshot_machine(windows)
    CORRUPTION_FUNCTIONS[corruption](windows)

    assert run_install() != []

    assert snapshot_machine(windows) == installed_state
    assert_record_matches_accounts(windows)
    assert run_install() == []


def test_exposed_passwords_are_replaced_after_interrupted_repair(windows):
    def expose_passwords():
        registry.set_key_dacl(setup_record.REGISTRY_KEY, "D:(A;;KA;;;WD)")
        return set(get_passwords(windows).values())

    run_install()
    expose_passwords()
    for fault in list_faults(windows, run_install):
        exposed_passwords = expose_passwords()
        assert_fails_safely(windows, run_install, fault)
        run_install()
        assert exposed_passwords.isdisjoint(get_passwords(windows).values()), fault


@pytest.mark.parametrize(
    "function_name",
    [
        "NetUserAdd",
        "NetUserSetInfo",
        "NetLocalGroupAdd",
        "NetLocalGroupAddMembers",
        "LsaAddAccountRights",
        "FwpmFilterAdd0",
        "FwpmTransactionCommit0",
        "Add",
        "put_LocalUserAuthorizedList",
    ],
)
def test_setup_fails_if_successful_call_has_no_effect(windows, function_name):
    windows.no_op_calls.add(function_name)
    with pytest.raises(CannotEnforce, match="does not read back"):
        run_install()
    assert all(user.flags & accounts.UF_ACCOUNTDISABLE for user in windows.users.values())
    assert all("LocalUserAuthorizedList" in rule for rule in windows.firewall_rules)


def test_denied_logon_error_names_missing_right(windows):
    windows.logon_error = 1385  # ERROR_LOGON_TYPE_NOT_GRANTED
    with pytest.raises(StockadeError, match=r"(?s)log on as StockadeOffline.*1385.*Allow log on locally"):
        run_install()
    with pytest.raises(SetupRequired, match="did not finish"):
        load_finished_installation()


@pytest.mark.parametrize(("attribute", "value"), [("modify_state", 1), ("firewall_error", 0x800706D9)])
def test_setup_without_firewall_uses_only_wfp_filters(windows, attribute, value):
    initial_state = snapshot_machine(windows)
    setattr(windows, attribute, value)
    assert any("WFP filters alone" in line for line in run_install())
    assert_record_matches_accounts(windows)
    assert_security_invariants(windows)
    run_uninstall()
    assert snapshot_machine(windows) == initial_state


def test_unmanaged_account_with_same_name_is_unchanged(windows):
    windows.add_user(ONLINE, "unmanaged password")
    registry.write_value(principals.HIDDEN_USERS_KEY, ONLINE, 0)
    initial_state = snapshot_machine(windows)
    with pytest.raises(CannotEnforce, match="StockadeOnline exists, and Stockade did not create it"):
        run_install()
    run_uninstall()
    assert snapshot_machine(windows) == initial_state


def test_setup_on_domain_controller_is_rejected(windows):
    with winreg.CreateKey(HKLM, TEST_ROOT_KEY) as key:
        winreg.SetValueEx(key, "ProductType", 0, winreg.REG_SZ, "LanmanNT")
    with pytest.raises(CannotEnforce, match="domain controller"):
        run_install()
    assert windows.mutating_calls == []


def test_uninstall_with_running_sandboxed_process_changes_nothing(windows):
    run_install()
    installed_state = snapshot_machine(windows)
    windows.processes = [("explorer.exe", ALICE_SID), ("node.exe", windows.users[OFFLINE].sid)]
    with pytest.raises(StockadeError, match=r"running: node.exe \(40\)\."):
        run_uninstall()
    assert snapshot_machine(windows) == installed_state


@pytest.mark.parametrize("action", [run_install, run_uninstall])
def test_record_with_newer_format_is_rejected_and_unchanged(windows, action):
    run_install()
    write_record_value([f"format {setup_record.FORMAT_VERSION + 1}"])
    initial_state = snapshot_machine(windows)
    with pytest.raises(SetupRequired, match="upgrade Stockade"):
        action()
    assert snapshot_machine(windows) == initial_state


@pytest.mark.parametrize("next_action", ["setup", "uninstall"])
def test_format_1_installation_is_rejected_until_setup_adds_filters(windows, monkeypatch, next_action):
    initial_state, plan_filters = snapshot_machine(windows), network_filters.plan_filters

    def plan_format_1_filters(*sids):
        return [wfp_filter for wfp_filter in plan_filters(*sids) if wfp_filter.purpose != "block UDP"]

    with monkeypatch.context() as filter_patch:
        filter_patch.setattr(network_filters, "plan_filters", plan_format_1_filters)
        run_install(waivers=["network.dns"])
    record_lines = registry.read_value(setup_record.REGISTRY_KEY, setup_record.REGISTRY_VALUE_NAME)
    write_record_value(["format 1", *record_lines[1:]])
    initial_passwords = get_passwords(windows)
    with pytest.raises(SetupRequired, match=r"(?s)earlier Stockade.*Fix: run `stockade setup`"):
        load_finished_installation()

    if next_action == "setup":
        run_install()
        assert_record_matches_accounts(windows)
        assert_security_invariants(windows)
        assert get_passwords(windows) == initial_passwords
        assert load_finished_installation().waivers == ("network.dns",)
    run_uninstall()
    assert snapshot_machine(windows) == initial_state
