"""Persistent filters of the Windows Filtering Platform (WFP).

The filters have no provider, because at start-up the filtering engine may disable the filters of a provider
that has no associated service.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from typing import TYPE_CHECKING, Any

assert sys.platform == "win32"

from stockade.backends.windows.win32.api import (
    GUID,
    Library,
    check_status,
    format_sddl,
    parse_sddl,
)

if TYPE_CHECKING:
    from stockade.backends.windows.plan.network_filters import WfpFilter

RPC_C_AUTHN_WINNT = 10
FWP_UINT8 = 1
FWP_UINT16 = 2
FWP_UINT32 = 3
FWP_BYTE_ARRAY16_TYPE = 11
FWP_SECURITY_DESCRIPTOR_TYPE = 14
FWP_RANGE_TYPE = 0x102
FWP_MATCH_EQUAL = 0
FWP_MATCH_RANGE = 5
FWP_ACTION_BLOCK = 0x1001
FWP_ACTION_PERMIT = 0x1002
FWPM_SUBLAYER_FLAG_PERSISTENT = 0x1
FWPM_FILTER_FLAG_PERSISTENT = 0x1
FWPM_FILTER_FLAG_DISABLED = 0x20
FWP_E_FILTER_NOT_FOUND = 0x80320003
FWP_E_SUBLAYER_NOT_FOUND = 0x80320007

FWPM_LAYER_ALE_AUTH_CONNECT_V4 = GUID.parse("c38d57d1-05a7-4c33-904f-7fbceee60e82")
FWPM_LAYER_ALE_AUTH_CONNECT_V6 = GUID.parse("4a72393b-319f-44bc-84c3-ba54dcb3b6b4")
FWPM_LAYER_ALE_AUTH_RECV_ACCEPT_V4 = GUID.parse("e1cd9fe7-f4b5-4273-96c0-592e487b8650")
FWPM_LAYER_ALE_AUTH_RECV_ACCEPT_V6 = GUID.parse("a3b42c97-9f04-4672-b87e-cee9c483257f")
FWPM_LAYER_ALE_RESOURCE_ASSIGNMENT_V4 = GUID.parse("1247d66d-0b60-4a15-8d44-7155d0f53a0c")
FWPM_LAYER_ALE_RESOURCE_ASSIGNMENT_V6 = GUID.parse("55a650e1-5f0a-4eca-a653-88f53b26aa8c")
FWPM_CONDITION_ALE_USER_ID = GUID.parse("af043a0a-b34d-4f86-979c-c90371af6e66")
FWPM_CONDITION_IP_PROTOCOL = GUID.parse("3971ef2b-623e-4f9a-8cb1-6e79b806b9a7")
FWPM_CONDITION_IP_REMOTE_ADDRESS = GUID.parse("b235ae9a-1d64-49b8-a44c-5ff3d9095045")
FWPM_CONDITION_IP_LOCAL_PORT = GUID.parse("0c1ba1af-5765-453f-af22-a8f791ac775b")
FWPM_CONDITION_IP_REMOTE_PORT = GUID.parse("c35a604d-d22b-4e1a-91b4-68f674ee674b")

_LAYERS = {
    ("connect", 4): FWPM_LAYER_ALE_AUTH_CONNECT_V4,
    ("connect", 6): FWPM_LAYER_ALE_AUTH_CONNECT_V6,
    ("accept", 4): FWPM_LAYER_ALE_AUTH_RECV_ACCEPT_V4,
    ("accept", 6): FWPM_LAYER_ALE_AUTH_RECV_ACCEPT_V6,
    ("bind", 4): FWPM_LAYER_ALE_RESOURCE_ASSIGNMENT_V4,
    ("bind", 6): FWPM_LAYER_ALE_RESOURCE_ASSIGNMENT_V6,
}


class FWP_BYTE_BLOB(ctypes.Structure):
    _fields_ = (("size", c_uint32), ("data", LPVOID))


class _ValueUnion(ctypes.Union):
    _fields_ = (
        ("uint8", c_uint8),
        ("uint16", c_uint16),
        ("uint32", c_uint32),
        ("byteArray16", LPVOID),
        ("sd", POINTER(FWP_BYTE_BLOB)),
    )


class FWP_VALUE0(ctypes.Structure):
    _anonymous_ = ("Anonymous",)
    _fields_ = (("type", ctypes.c_int), ("Anonymous", _ValueUnion))


class FWP_RANGE0(ctypes.Structure):
    _fields_ = (("valueLow", FWP_VALUE0), ("valueHigh", FWP_VALUE0))


class _ConditionValue(ctypes.Union):
    _fields_ = (*_ValueUnion._fields_, ("rangeValue", POINTER(FWP_RANGE0)))


class FWP_CONDITION_VALUE0(ctypes.Structure):
    _anonymous_ = ("Anonymous",)
    _fields_ = (("type", ctypes.c_int), ("Anonymous", _ConditionValue))


class FWPM_FILTER_CONDITION0(ctypes.Structure):
    _fields_ = (("fieldKey", GUID), ("matchType", ctypes.c_int), ("conditionValue", FWP_CONDITION_VALUE0))


class FWPM_DISPLAY_DATA0(ctypes.Structure):
    _fields_ = (("name", LPWSTR), ("description", LPWSTR))


class _ActionKey(ctypes.Union):
    _fields_ = (("filterType", GUID),)


class FWPM_ACTION0(ctypes.Structure):
    _fields_ = (("type", c_uint32), ("Anonymous", _ActionKey))


class _ContextUnion(ctypes.Union):
    _fields_ = (("rawContext", c_uint64), ("providerContextKey", GUID))


class FWPM_FILTER0(ctypes.Structure):
    _fields_ = (
        ("filterKey", GUID),
        ("displayData", FWPM_DISPLAY_DATA0),
        ("flags", c_uint32),
        ("providerKey", LPVOID),
        ("providerData", FWP_BYTE_BLOB),
        ("layerKey", GUID),
        ("subLayerKey", GUID),
        ("weight", FWP_VALUE0),
        ("numFilterConditions", c_uint32),
        ("filterCondition", POINTER(FWPM_FILTER_CONDITION0)),
        ("action", FWPM_ACTION0),
        ("Anonymous", _ContextUnion),
        ("reserved", LPVOID),
        ("filterId", c_uint64),
        ("effectiveWeight", FWP_VALUE0),
    )


class FWPM_SUBLAYER0(ctypes.Structure):
    _fields_ = (
        ("subLayerKey", GUID),
        ("displayData", FWPM_DISPLAY_DATA0),
        ("flags", c_uint32),
        ("providerKey", LPVOID),
        ("providerData", FWP_BYTE_BLOB),
        ("weight", c_uint16),
    )


fwpuclnt = Library(
    "fwpuclnt",
    FwpmEngineOpen0=(DWORD, LPCWSTR, c_uint32, LPVOID, LPVOID, LPVOID),
    FwpmEngineClose0=(DWORD, HANDLE),
    FwpmFreeMemory0=(None, LPVOID),
    FwpmTransactionBegin0=(DWORD, HANDLE, c_uint32),
    FwpmTransactionCommit0=(DWORD, HANDLE),
    FwpmSubLayerAdd0=(DWORD, HANDLE, POINTER(FWPM_SUBLAYER0), LPVOID),
    FwpmSubLayerGetByKey0=(DWORD, HANDLE, POINTER(GUID), LPVOID),
    FwpmSubLayerDeleteByKey0=(DWORD, HANDLE, POINTER(GUID)),
    FwpmFilterAdd0=(DWORD, HANDLE, POINTER(FWPM_FILTER0), LPVOID, LPVOID),
    FwpmFilterGetByKey0=(DWORD, HANDLE, POINTER(GUID), LPVOID),
    FwpmFilterDeleteByKey0=(DWORD, HANDLE, POINTER(GUID)),
)

_ENGINE_FIX = "check that the Base Filtering Engine service (BFE) is running, and run the command again"


@contextmanager
def _open_engine() -> Iterator[HANDLE]:
    """Yield an engine handle. Closing the handle aborts any transaction that was not committed."""
    engine = HANDLE()
    status = fwpuclnt.FwpmEngineOpen0(None, RPC_C_AUTHN_WINNT, None, None, byref(engine))
    check_status(status, "open", "the Windows Filtering Platform", fix=_ENGINE_FIX)
    try:
        yield engine
    finally:
        fwpuclnt.FwpmEngineClose0(engine)


def has_sublayer(key: str) -> bool:
    sublayer = LPVOID()
    with _open_engine() as engine:
        status = fwpuclnt.FwpmSubLayerGetByKey0(engine, GUID.parse(key), byref(sublayer))
    if status == FWP_E_SUBLAYER_NOT_FOUND:
        return False
    check_status(status, "read the filter sublayer", key, fix=_ENGINE_FIX)
    fwpuclnt.FwpmFreeMemory0(byref(sublayer))
    return True


def has_matching_filter(sublayer_key: str, expected_filter: WfpFilter) -> bool:
    stored_filter = POINTER(FWPM_FILTER0)()
    with _open_engine() as engine:
        status = fwpuclnt.FwpmFilterGetByKey0(engine, GUID.parse(expected_filter.key), byref(stored_filter))
    if status == FWP_E_FILTER_NOT_FOUND:
        return False
    check_status(status, "read the filter", expected_filter.name, fix=_ENGINE_FIX)
    try:
        return _decode_filter(stored_filter[0]) == _decode_filter(
            _encode_filter(sublayer_key, expected_filter)
        )
    finally:
        fwpuclnt.FwpmFreeMemory0(byref(stored_filter))


def replace_filters(
    sublayer_key: str, sublayer_name: str, old_filters: Iterable[WfpFilter], new_filters: list[WfpFilter]
) -> None:
    """Replace the sublayer and its filters in one transaction, so that a partial set never takes effect."""
    sublayer_guid = GUID.parse(sublayer_key)
    with _open_engine() as engine:
        status = fwpuclnt.FwpmTransactionBegin0(engine, 0)
        check_status(status, "begin a transaction on", "the filters", fix=_ENGINE_FIX)
        for old_filter in old_filters:
            status = fwpuclnt.FwpmFilterDeleteByKey0(engine, GUID.parse(old_filter.key))
            if status != FWP_E_FILTER_NOT_FOUND:
                check_status(status, "delete the filter", old_filter.name, fix=_ENGINE_FIX)
        status = fwpuclnt.FwpmSubLayerDeleteByKey0(engine, sublayer_guid)
        if status != FWP_E_SUBLAYER_NOT_FOUND:
            check_status(status, "delete the filter sublayer", sublayer_name, fix=_ENGINE_FIX)
        if new_filters:
            # The weight is the maximum, because a permit in a sublayer of higher weight can override a block.
            sublayer = FWPM_SUBLAYER0(
                sublayer_guid, (sublayer_name, None), FWPM_SUBLAYER_FLAG_PERSISTENT, weight=0xFFFF
            )
            status = fwpuclnt.FwpmSubLayerAdd0(engine, sublayer, None)
            check_status(status, "add the filter sublayer", sublayer_name, fix=_ENGINE_FIX)
        for new_filter in new_filters:
            status = fwpuclnt.FwpmFilterAdd0(engine, _encode_filter(sublayer_key, new_filter), None, None)
            check_status(status, "add the filter", new_filter.name, fix=_ENGINE_FIX)
        status = fwpuclnt.FwpmTransactionCommit0(engine)
        check_status(status, "commit the transaction on", "the filters", fix=_ENGINE_FIX)


def _encode_filter(sublayer_key: str, planned_filter: WfpFilter) -> FWPM_FILTER0:
    conditions = list(_iter_conditions(planned_filter))
    return FWPM_FILTER0(
        filterKey=GUID.parse(planned_filter.key),
        displayData=(planned_filter.name, None),
        flags=FWPM_FILTER_FLAG_PERSISTENT,
        layerKey=_LAYERS[planned_filter.layer, planned_filter.ip_version],
        subLayerKey=GUID.parse(sublayer_key),
        weight=FWP_VALUE0(FWP_UINT8, uint8=planned_filter.weight),
        numFilterConditions=len(conditions),
        filterCondition=(FWPM_FILTER_CONDITION0 * len(conditions))(*conditions),
        action=FWPM_ACTION0(FWP_ACTION_PERMIT if planned_filter.is_permit else FWP_ACTION_BLOCK),
    )


def _iter_conditions(planned_filter: WfpFilter) -> Iterator[FWPM_FILTER_CONDITION0]:
    descriptor = parse_sddl(planned_filter.user_sddl)
    blob = ctypes.pointer(FWP_BYTE_BLOB(len(descriptor), ctypes.cast(descriptor, LPVOID)))
    yield _create_equal_condition(FWPM_CONDITION_ALE_USER_ID, FWP_SECURITY_DESCRIPTOR_TYPE, sd=blob)
    if planned_filter.protocol:
        yield _create_equal_condition(FWPM_CONDITION_IP_PROTOCOL, FWP_UINT8, uint8=planned_filter.protocol)
    if planned_filter.remote_network and planned_filter.ip_version == 4:
        # WFP takes an IPv4 address in host byte order, but an IPv6 address in network byte order.
        low, high = int(planned_filter.remote_network[0]), int(planned_filter.remote_network[-1])
        yield _create_range_condition(FWPM_CONDITION_IP_REMOTE_ADDRESS, FWP_UINT32, "uint32", low, high)
    elif planned_filter.remote_network:
        (address,) = planned_filter.remote_network
        address_pointer = ctypes.cast(ctypes.create_string_buffer(address.packed, 16), LPVOID)
        yield _create_equal_condition(
            FWPM_CONDITION_IP_REMOTE_ADDRESS, FWP_BYTE_ARRAY16_TYPE, byteArray16=address_pointer
        )
    if planned_filter.server_ports:
        field_key = (
            FWPM_CONDITION_IP_REMOTE_PORT
            if planned_filter.layer == "connect"
            else FWPM_CONDITION_IP_LOCAL_PORT
        )
        yield _create_range_condition(
            field_key, FWP_UINT16, "uint16", planned_filter.server_ports[0], planned_filter.server_ports[-1]
        )


def _create_equal_condition(field_key: GUID, data_type: int, **value: Any) -> FWPM_FILTER_CONDITION0:
    return FWPM_FILTER_CONDITION0(field_key, FWP_MATCH_EQUAL, FWP_CONDITION_VALUE0(data_type, **value))


def _create_range_condition(
    field_key: GUID, data_type: int, union_member: str, low: int, high: int
) -> FWPM_FILTER_CONDITION0:
    if low == high:
        return _create_equal_condition(field_key, data_type, **{union_member: low})
    range_pointer = ctypes.pointer(
        FWP_RANGE0(*(FWP_VALUE0(data_type, **{union_member: bound}) for bound in (low, high)))
    )
    return FWPM_FILTER_CONDITION0(
        field_key, FWP_MATCH_RANGE, FWP_CONDITION_VALUE0(FWP_RANGE_TYPE, rangeValue=range_pointer)
    )


def _decode_filter(wfp_filter: FWPM_FILTER0) -> object:
    """Return the fields that affect filtering, in comparable form, without those that the engine assigns."""
    conditions = wfp_filter.filterCondition[: wfp_filter.numFilterConditions]
    return (
        wfp_filter.flags & (FWPM_FILTER_FLAG_PERSISTENT | FWPM_FILTER_FLAG_DISABLED),
        str(wfp_filter.layerKey),
        str(wfp_filter.subLayerKey),
        _decode_value(wfp_filter.weight),
        wfp_filter.action.type,
        {
            (str(condition.fieldKey), condition.matchType, _decode_value(condition.conditionValue))
            for condition in conditions
        },
    )


def _decode_value(value: Any) -> object:
    if value.type == FWP_RANGE_TYPE:
        return _decode_value(value.rangeValue[0].valueLow), _decode_value(value.rangeValue[0].valueHigh)
    if value.type == FWP_SECURITY_DESCRIPTOR_TYPE:
        return format_sddl(value.sd[0].data)
    if value.type == FWP_BYTE_ARRAY16_TYPE:
        return ctypes.string_at(value.byteArray16, 16)
    return {FWP_UINT8: value.uint8, FWP_UINT16: value.uint16, FWP_UINT32: value.uint32}.get(value.type)
