"""A stateful fake of the APIs that Wine lacks: accounts, logon rights, WFP and the firewall.

It replaces DLL exports with C callbacks, so it reads the structures and pointers that Stockade really passes.
It follows Microsoft's documentation, and tracks each buffer and handle that it returns, to detect leaks.
The registry and DPAPI are not faked.
"""

import ctypes
import re
import sys
from ctypes import POINTER, c_void_p, wstring_at
from ctypes.wintypes import DWORD, LONG, SHORT
from types import SimpleNamespace

from stockade.backends.windows.setup import principals
from stockade.backends.windows.win32 import accounts, com, firewall, lsa, registry, wfp
from stockade.backends.windows.win32.api import GUID, Win32Error, format_sddl, format_sid, parse_sid

assert sys.platform == "win32"

USERS_GROUP_NAME = "Benutzer"  # The name of S-1-5-32-545 in a German Windows.
MUTATING_CALL_PATTERN = re.compile(r"Add(?!resses)|Del|Set|Remove|Commit|Logon|write|set_key_dacl|delete")

ERROR_ACCESS_DENIED = 5
ERROR_LOGON_FAILURE = 1326
ERROR_ACCOUNT_DISABLED = 1331
ERROR_NONE_MAPPED = 1332
ERROR_MEMBER_IN_ALIAS = 1378
ERROR_ACCOUNT_LOCKED_OUT = 1909
NERR_GroupNotFound = 2220
NERR_UserNotFound = 2221
NERR_UserExists = 2224
NERR_PasswordTooShort = 2245
HRESULT_FILE_NOT_FOUND = 0x80070002
E_ACCESSDENIED = 0x80070005
FWP_E_FILTER_NOT_FOUND = 0x80320003
FWP_E_SUBLAYER_NOT_FOUND = 0x80320007
FWP_E_IN_USE = 0x8032000A
STATUS_ACCESS_DENIED = 0xC0000022
STATUS_OBJECT_NAME_NOT_FOUND = 0xC0000034
_POINTER_TYPES = (c_void_p, ctypes.c_wchar_p, ctypes._Pointer)


class SimulatedCrash(BaseException):
    """Simulates a power failure immediately after a call."""


class ApiError(Exception):
    """Makes a fake call fail with the error code that is its argument."""


def dereference(c_type, address):
    return c_type.from_address(address)


def write_output(address, value, c_type=c_void_p):
    dereference(c_type, address).value = value


class FakeWindows:
    def __init__(self, monkeypatch):
        self.users = {}
        self.groups = {
            USERS_GROUP_NAME: self._create_group("S-1-5-32-545"),
            "Administratoren": self._create_group("S-1-5-32-544"),
        }
        self.rights = {}
        self.filters, self.sublayers = {}, {}
        self.firewall_rules = []
        self.processes = []
        self.is_elevated = True
        self.firewall_error = self.logon_error = self.modify_state = 0
        self.no_op_calls = set()  # The functions that succeed without any effect, as Wine's stubs do.
        self.calls = []
        # The index of a call, and either "error" (the call fails) or "crash" (SimulatedCrash follows it).
        self.fault = None
        self.allocations = {}  # Address -> (object, its payload), for each object that was not yet freed.
        self.callback_exceptions = []
        self._last_rid = 1000
        self._transaction = None
        self._retained_objects = []  # C code has pointers to these, so they must not be garbage collected.
        self._vtables = {}
        for library in (accounts.netapi32, accounts.advapi32, accounts.userenv, accounts.wtsapi32):
            self._replace_exports(monkeypatch, library, library.prototypes, ERROR_ACCESS_DENIED)
        self._replace_exports(monkeypatch, lsa.advapi32, lsa.advapi32.prototypes, STATUS_ACCESS_DENIED)
        self._replace_exports(monkeypatch, wfp.fwpuclnt, wfp.fwpuclnt.prototypes, ERROR_ACCESS_DENIED)
        self._replace_exports(monkeypatch, com.ole32, ["CoCreateInstance"], E_ACCESSDENIED)
        self._write_registry_value = registry.write_value
        self._delete_registry_key = registry.delete_key
        for name in ("write_value", "set_key_dacl", "delete_value", "delete_key"):
            monkeypatch.setattr(registry, name, self._wrap_registry_function(name, getattr(registry, name)))
        monkeypatch.setattr(
            com.ComObject, "check_hresult", self._add_crash_injection(com.ComObject.check_hresult)
        )

    # Call interception and fault injection.

    def _record_call(self, function_name):
        """Record a call, except one that frees a resource or converts a status. Return whether it fails."""
        if re.search("Free|Close|Release|NtStatus", function_name):
            return False
        self.calls.append(function_name)
        return self.fault == (len(self.calls) - 1, "error")

    def _add_crash_injection(self, function):
        def call_then_crash(*arguments):
            result = function(*arguments)
            if self.fault == (len(self.calls) - 1, "crash"):
                self.fault = None
                raise SimulatedCrash
            return result

        return call_then_crash

    def _wrap_registry_function(self, function_name, function):
        def call_or_fail(key_path, *arguments):
            if self._record_call(function_name):
                raise Win32Error(function_name, key_path, ERROR_ACCESS_DENIED)
            return function(key_path, *arguments)

        return self._add_crash_injection(call_or_fail)

    def _create_callback(self, function_name, method, result_type, argument_types, access_denied_code):
        returns_bool = result_type is ctypes.wintypes.BOOL and access_denied_code == ERROR_ACCESS_DENIED

        def call_method(*arguments):
            try:
                if self._record_call(function_name):
                    raise ApiError(access_denied_code)
                result = None if function_name in self.no_op_calls else method(*arguments)
            except ApiError as error:
                self._last_error = error.args[0]
                return 0 if returns_bool else error.args[0]
            except BaseException as exception:  # ctypes only prints an exception that leaves a callback.
                self.callback_exceptions.append(exception)
                return 0
            return result or int(returns_bool) if result_type else None

        raw_types = (c_void_p if issubclass(c_type, _POINTER_TYPES) else c_type for c_type in argument_types)
        self._retained_objects.append(ctypes.WINFUNCTYPE(result_type, *raw_types)(call_method))
        return self._retained_objects[-1]

    def _replace_exports(self, monkeypatch, library, function_names, access_denied_code):
        for name in function_names:
            result_type, *argument_types = library.prototypes[name]
            callback = self._create_callback(
                name, getattr(self, name), result_type, argument_types, access_denied_code
            )
            export = ctypes.cast(callback, ctypes.WINFUNCTYPE(result_type, *argument_types))

            def call_export(*arguments, export=export):
                self._last_error = 0
                result = export(*arguments)
                ctypes.set_last_error(self._last_error & 0xFFFF)
                return result

            monkeypatch.setitem(
                vars(library),
                name,
                call_export if name == "CoCreateInstance" else self._add_crash_injection(call_export),
            )

    def _return_allocation(self, output_pointer, c_object, payload=None):
        """Write the address of `c_object` to `output_pointer`. Keep it and `payload` until it is freed."""
        self.allocations[ctypes.addressof(c_object)] = c_object, payload
        write_output(output_pointer, ctypes.addressof(c_object))

    def _free_allocation(self, address):
        del self.allocations[address]

    NetApiBufferFree = LsaFreeMemory = LsaClose = WTSFreeMemory = Release = _free_allocation

    def _require_elevation(self, access_denied_code=ERROR_ACCESS_DENIED):
        if not self.is_elevated:
            raise ApiError(access_denied_code)

    @property
    def mutating_calls(self):
        return [name for name in self.calls if MUTATING_CALL_PATTERN.search(name) and name != "LogonUserW"]

    # Accounts.

    def _allocate_sid(self):
        self._last_rid += 1
        return f"S-1-5-21-11-22-33-{self._last_rid}"

    def _create_group(self, sid, comment=""):
        return SimpleNamespace(sid=sid, comment=comment, members=set())

    def add_user(self, name, password="", comment="", flags=accounts.UF_NORMAL_ACCOUNT):
        self.users[name] = SimpleNamespace(
            sid=self._allocate_sid(), password=password, comment=comment, flags=flags
        )

    def add_profile(self, sid):
        self._write_registry_value(rf"{principals.WINDOWS_NT_KEY}\ProfileList\{sid}", "State", 0)

    def _get_user(self, name_pointer):
        if wstring_at(name_pointer) not in self.users:
            raise ApiError(NERR_UserNotFound)
        return self.users[wstring_at(name_pointer)]

    def _get_group(self, name_pointer):
        if wstring_at(name_pointer) not in self.groups:
            raise ApiError(NERR_GroupNotFound)
        return self.groups[wstring_at(name_pointer)]

    def _validate_password(self, password):
        if not all(re.search(pattern, password) for pattern in ("[a-z]", "[A-Z]", r"\d", r"\W", ".{14}")):
            raise ApiError(NERR_PasswordTooShort)
        return password

    def NetUserAdd(self, server, level, buffer, error_index):
        user_info = dereference(accounts.USER_INFO_1, buffer)
        assert (server, level, user_info.usri1_priv, user_info.usri1_flags & 1) == (None, 1, 1, 1)
        assert len(user_info.usri1_name) <= 20
        if user_info.usri1_name in self.users | self.groups:
            raise ApiError(NERR_UserExists)
        password = self._validate_password(user_info.usri1_password)
        self.add_user(user_info.usri1_name, password, user_info.usri1_comment, user_info.usri1_flags)

    def NetUserGetInfo(self, server, name, level, output_pointer):
        assert level == 1
        user = self._get_user(name)
        self._return_allocation(
            output_pointer, accounts.USER_INFO_1(usri1_comment=user.comment, usri1_flags=user.flags)
        )

    def NetUserSetInfo(self, server, name, level, buffer, error_index):
        if level == 1003:
            self._get_user(name).password = self._validate_password(
                dereference(ctypes.c_wchar_p, buffer).value
            )
        else:
            assert level == 1008 and dereference(DWORD, buffer).value & accounts.UF_SCRIPT
            self._get_user(name).flags = dereference(DWORD, buffer).value

    def NetUserDel(self, server, name):
        for group in self.groups.values():
            group.members.discard(self._get_user(name).sid)
        del self.users[wstring_at(name)]

    def NetUserGetLocalGroups(
        self, server, name, level, flags, output_pointer, max_bytes, read_count, total_count
    ):
        sid = self._get_user(name).sid
        rows = [(group_name,) for group_name, group in self.groups.items() if sid in group.members]
        if rows:
            self._return_allocation(output_pointer, (accounts.LOCALGROUP_USERS_INFO_0 * len(rows))(*rows))
        write_output(read_count, len(rows), DWORD)
        write_output(total_count, len(rows), DWORD)

    def NetLocalGroupAdd(self, server, level, buffer, error_index):
        group_info = dereference(accounts.LOCALGROUP_INFO_1, buffer)
        assert level == 1 and group_info.lgrpi1_name not in self.users | self.groups
        self.groups[group_info.lgrpi1_name] = self._create_group(
            self._allocate_sid(), group_info.lgrpi1_comment
        )

    def NetLocalGroupGetInfo(self, server, name, level, output_pointer):
        self._return_allocation(
            output_pointer, accounts.LOCALGROUP_INFO_1(wstring_at(name), self._get_group(name).comment)
        )

    def NetLocalGroupDel(self, server, name):
        del self.groups[wstring_at(name)]

    def NetLocalGroupAddMembers(self, server, name, level, buffer, member_count):
        sid = format_sid(dereference(c_void_p, buffer).value)
        if sid in self._get_group(name).members:
            raise ApiError(ERROR_MEMBER_IN_ALIAS)
        self._get_group(name).members.add(sid)

    def NetLocalGroupDelMembers(self, server, name, level, buffer, member_count):
        self._get_group(name).members.remove(format_sid(dereference(c_void_p, buffer).value))

    def LookupAccountNameW(self, server, name, sid, sid_size, domain, domain_size, sid_type):
        principal = (self.users | self.groups).get(wstring_at(name).rpartition("\\")[2])
        if not principal:
            raise ApiError(ERROR_NONE_MAPPED)
        binary_sid = parse_sid(principal.sid)
        assert dereference(DWORD, sid_size).value >= len(binary_sid)
        ctypes.memmove(sid, binary_sid, len(binary_sid))

    def LookupAccountSidW(self, server, sid, name_pointer, name_size, domain, domain_size, sid_type):
        names_by_sid = {principal.sid: name for name, principal in (self.users | self.groups).items()}
        if format_sid(sid) not in names_by_sid:
            raise ApiError(ERROR_NONE_MAPPED)
        name_buffer = ctypes.create_unicode_buffer(names_by_sid[format_sid(sid)])
        ctypes.memmove(name_pointer, name_buffer, ctypes.sizeof(name_buffer))

    def LogonUserW(self, name, domain, password, logon_type, provider, token):
        user = self._get_user(name)
        assert (wstring_at(domain), logon_type) == (".", 2)
        if user.flags & accounts.UF_LOCKOUT:
            raise ApiError(ERROR_ACCOUNT_LOCKED_OUT)
        if user.password != wstring_at(password):
            user.flags |= accounts.UF_LOCKOUT  # The lockout threshold is one attempt, the strictest policy.
            raise ApiError(ERROR_LOGON_FAILURE)
        if user.flags & accounts.UF_ACCOUNTDISABLE:
            raise ApiError(ERROR_ACCOUNT_DISABLED)
        if self.logon_error:
            raise ApiError(self.logon_error)

    def DeleteProfileW(self, sid, profile_path, computer_name):
        self._delete_registry_key(rf"{principals.WINDOWS_NT_KEY}\ProfileList\{wstring_at(sid)}")

    def WTSEnumerateProcessesW(self, server, reserved, version, output_pointer, process_count):
        assert (reserved, version) == (0, 1)
        rows = [(0, 0, "", None)]
        rows += [(1, 40, name, ctypes.cast(parse_sid(sid), c_void_p)) for name, sid in self.processes]
        self._return_allocation(output_pointer, (accounts.WTS_PROCESS_INFOW * len(rows))(*rows), rows)
        write_output(process_count, len(rows), DWORD)

    # Logon rights.

    def LsaNtStatusToWinError(self, status):
        return {0: 0, STATUS_ACCESS_DENIED: 5, STATUS_OBJECT_NAME_NOT_FOUND: 2}[status & 0xFFFFFFFF]

    def LsaOpenPolicy(self, system_name, attributes, access_mask, output_pointer):
        assert attributes
        self._return_allocation(output_pointer, DWORD(access_mask))

    def LsaEnumerateAccountRights(self, policy, sid, output_pointer, right_count):
        self._require_elevation(STATUS_ACCESS_DENIED)
        right_names = self.rights.get(format_sid(sid))
        if not right_names:
            raise ApiError(STATUS_OBJECT_NAME_NOT_FOUND)
        buffers = [ctypes.create_unicode_buffer(f"{name} is not terminated") for name in right_names]
        rows = [
            (2 * len(name), 2 * len(name), ctypes.addressof(buffer))
            for name, buffer in zip(right_names, buffers, strict=True)
        ]
        self._return_allocation(output_pointer, (lsa.LSA_UNICODE_STRING * len(rows))(*rows), buffers)
        write_output(right_count, len(rows), DWORD)

    def LsaAddAccountRights(self, policy, sid, rights, right_count):
        assert dereference(DWORD, policy).value == lsa.POLICY_LOOKUP_NAMES | lsa.POLICY_CREATE_ACCOUNT
        right_names = {
            wstring_at(right.Buffer, right.Length // 2)
            for right in dereference(lsa.LSA_UNICODE_STRING * right_count, rights)
        }
        self.rights.setdefault(format_sid(sid), set()).update(right_names)

    def LsaRemoveAccountRights(self, policy, sid, removes_all_rights, rights, right_count):
        assert removes_all_rights
        del self.rights[format_sid(sid)]

    # WFP.

    def FwpmEngineOpen0(self, server, authentication_service, identity, session, output_pointer):
        # `session` must be null, because WFP deletes the filters of a dynamic session when it closes.
        assert (server, authentication_service, session) == (None, 10, None)
        self._return_allocation(output_pointer, DWORD())

    def FwpmEngineClose0(self, engine):
        self._transaction = None
        self._free_allocation(engine)

    def FwpmFreeMemory0(self, pointer):
        self._free_allocation(dereference(c_void_p, pointer).value)

    def FwpmTransactionBegin0(self, engine, flags):
        self._transaction = SimpleNamespace(filters=dict(self.filters), sublayers=dict(self.sublayers))

    def FwpmTransactionCommit0(self, engine):
        self.filters, self.sublayers = self._transaction.filters, self._transaction.sublayers

    def FwpmSubLayerAdd0(self, engine, sublayer_pointer, descriptor):
        sublayer = dereference(wfp.FWPM_SUBLAYER0, sublayer_pointer)
        assert sublayer.displayData.name and str(sublayer.subLayerKey) not in self._transaction.sublayers
        self._transaction.sublayers[str(sublayer.subLayerKey)] = sublayer.flags

    def FwpmSubLayerGetByKey0(self, engine, key, output_pointer):
        self._require_elevation()
        if str(dereference(GUID, key)) not in self.sublayers:
            raise ApiError(FWP_E_SUBLAYER_NOT_FOUND)
        self._return_allocation(output_pointer, wfp.FWPM_SUBLAYER0())

    def FwpmSubLayerDeleteByKey0(self, engine, key):
        if any(
            bytes(wfp_filter.subLayerKey) == bytes(dereference(GUID, key))
            for wfp_filter in self._transaction.filters.values()
        ):
            raise ApiError(FWP_E_IN_USE)
        if self._transaction.sublayers.pop(str(dereference(GUID, key)), None) is None:
            raise ApiError(FWP_E_SUBLAYER_NOT_FOUND)

    def FwpmFilterAdd0(self, engine, filter_pointer, descriptor, filter_id):
        new_filter = dereference(wfp.FWPM_FILTER0, filter_pointer)
        assert new_filter.displayData.name and str(new_filter.filterKey) not in self._transaction.filters
        # A filter and its sublayer must have the same lifetime. Flag 1 makes both persistent.
        assert self._transaction.sublayers[str(new_filter.subLayerKey)] == new_filter.flags == 1
        assert new_filter.weight.type == wfp.FWP_UINT8 and new_filter.weight.uint8 < 16
        stored_filter = self._copy_c_object(new_filter)
        stored_filter.displayData.name = new_filter.displayData.name
        # The real engine may set FWPM_FILTER_FLAG_INDEXED and reorder the conditions.
        stored_filter.flags |= 0x40
        conditions = [
            self._copy_c_object(condition)
            for condition in reversed(new_filter.filterCondition[: new_filter.numFilterConditions])
        ]
        for value in (condition.conditionValue for condition in conditions):
            if value.type == wfp.FWP_RANGE_TYPE:
                value.rangeValue = ctypes.pointer(self._copy_c_object(value.rangeValue[0]))
            elif value.type == wfp.FWP_BYTE_ARRAY16_TYPE:
                value.byteArray16 = self._copy_memory(value.byteArray16, 16)
            elif value.type == wfp.FWP_SECURITY_DESCRIPTOR_TYPE:
                blob = self._copy_c_object(value.sd[0])
                blob.data = self._copy_memory(blob.data, blob.size)
                value.sd = ctypes.pointer(blob)
        stored_filter.filterCondition = (wfp.FWPM_FILTER_CONDITION0 * len(conditions))(*conditions)
        self._transaction.filters[str(new_filter.filterKey)] = stored_filter

    def _copy_c_object(self, c_object):
        self._retained_objects.append(type(c_object).from_buffer_copy(c_object))
        return self._retained_objects[-1]

    def _copy_memory(self, address, byte_count):
        return ctypes.addressof(self._copy_c_object(dereference(ctypes.c_char * byte_count, address)))

    def FwpmFilterGetByKey0(self, engine, key, output_pointer):
        self._require_elevation()
        if (filter_key := str(dereference(GUID, key))) not in self.filters:
            raise ApiError(FWP_E_FILTER_NOT_FOUND)
        self._return_allocation(output_pointer, wfp.FWPM_FILTER0.from_buffer_copy(self.filters[filter_key]))

    def FwpmFilterDeleteByKey0(self, engine, key):
        if self._transaction.filters.pop(str(dereference(GUID, key)), None) is None:
            raise ApiError(FWP_E_FILTER_NOT_FOUND)

    def count_block_filters(self, sid):
        return sum(
            wfp_filter.action.type == wfp.FWP_ACTION_BLOCK
            and f";{sid})" in format_sddl(condition.conditionValue.sd[0].data)
            for wfp_filter in self.filters.values()
            for condition in wfp_filter.filterCondition[: wfp_filter.numFilterConditions]
            if condition.conditionValue.type == wfp.FWP_SECURITY_DESCRIPTOR_TYPE
        )

    # The firewall's COM objects. A rule is stored as a dict of its properties.

    def _return_com_object(self, output_pointer, interface, properties=None):
        if interface not in self._vtables:
            self._vtables[interface] = vtable = (c_void_p * 64)()
            for name, (vtable_index, *argument_types) in (com.IUnknown.methods | interface.methods).items():
                method = getattr(self, name, None) or self._create_property_accessor(name, *argument_types)
                callback = self._create_callback(
                    name, method, LONG, (c_void_p, *argument_types), E_ACCESSDENIED
                )
                vtable[vtable_index] = ctypes.cast(callback, c_void_p)
        self._return_allocation(
            output_pointer, c_void_p(ctypes.addressof(self._vtables[interface])), properties
        )

    def _get_properties(self, this):
        return self.allocations[this][1]

    def _read_bstr(self, address):
        return wstring_at(address, dereference(DWORD, address - 4).value // 2)

    def _create_property_accessor(self, method_name, c_type):
        operation, property_name = method_name.split("_")

        def put_property(this, value):
            self._get_properties(this)[property_name] = (
                self._read_bstr(value) if c_type is c_void_p else value
            )

        def get_property(this, output_pointer):
            value = self._get_properties(this).get(property_name)
            if property_name == "RemoteAddresses":  # The firewall may return a range in subnet notation.
                value = value.replace("128.0.0.0-255.255.255.255", "128.0.0.0/128.0.0.0")
            if c_type is c_void_p:
                write_output(output_pointer, value and com.oleaut32.SysAllocString(value))
            else:
                write_output(output_pointer, value, SHORT if c_type is POINTER(SHORT) else LONG)

        return put_property if operation == "put" else get_property

    def CoCreateInstance(self, class_id, outer_object, context, iid, output_pointer):
        interface = {
            str(firewall.NetFwPolicy2): firewall.INetFwPolicy2,
            str(firewall.NetFwRule): firewall.INetFwRule3,
        }[str(dereference(GUID, class_id))]
        assert bytes(dereference(GUID, iid)) == bytes(interface.iid)
        self._return_com_object(output_pointer, interface, {})

    def QueryInterface(self, this, iid, output_pointer):
        assert bytes(dereference(GUID, iid)) == bytes(firewall.INetFwRule3.iid)
        self._return_com_object(output_pointer, firewall.INetFwRule3, self._get_properties(this))

    def get_LocalPolicyModifyState(self, this, output_pointer):
        write_output(output_pointer, self.modify_state, LONG)
        return self.firewall_error

    def get_Rules(self, this, output_pointer):
        return self.firewall_error or self._return_com_object(output_pointer, firewall.INetFwRules)

    def _find_rule(self, name):
        return next((rule for rule in self.firewall_rules if rule["Name"] == self._read_bstr(name)), None)

    def Item(self, this, name, output_pointer):
        rule = self._find_rule(name)
        return self._return_com_object(output_pointer, com.IUnknown, rule) if rule else HRESULT_FILE_NOT_FOUND

    def Add(self, this, rule):
        self.firewall_rules.append(dict(self._get_properties(rule)))

    def Remove(self, this, name):
        self.firewall_rules.remove(self._find_rule(name))
