"""Compares every structure, constant, GUID and prototype with Microsoft's metadata."""

import ctypes
import re
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, WORD
from pathlib import Path

import pytest
from support.marks import require_platform

require_platform("win32")

from support.windows.declarations import (
    FunctionPrototype,
    find_declarations,
    iter_differences,
    load_reference,
)

from stockade.backends import windows
from stockade.backends.windows.win32.api import GUID
from stockade.backends.windows.win32.com import ComInterface

COMPARABLE_DECLARATIONS = [
    declaration for declaration in find_declarations() if load_reference(declaration.name) is not None
]


@pytest.mark.parametrize("module", sorted({declaration.module for declaration in COMPARABLE_DECLARATIONS}))
def test_declarations_match_metadata(module):
    differences = [
        f"{declaration.name}: {difference}"
        for declaration in COMPARABLE_DECLARATIONS
        if declaration.module == module
        for difference in iter_differences(declaration.name, declaration.value)
    ]
    assert differences == []


def test_find_declarations_returns_every_kind():
    names = {declaration.name for declaration in COMPARABLE_DECLARATIONS}
    assert names >= {"NetUserAdd", "FWPM_FILTER0", "UF_LOCKOUT", "FWPM_CONDITION_ALE_USER_ID", "INetFwRule3"}


def test_only_api_module_loads_dlls():
    source_paths = Path(windows.__file__).parent.rglob("*.py")
    loader_names = [
        path.name for path in source_paths if re.search(r"WinDLL|windll|CDLL", path.read_text("utf-8"))
    ]
    assert loader_names == ["api.py"]


def create_structure_type(*fields):
    return type("IncorrectStructure", (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize(
    ("name", "incorrect_declaration"),
    [
        ("UF_LOCKOUT", 0x20),
        ("SE_DENY_BATCH_LOGON_NAME", "SeBatchLogonRight"),
        ("FWPM_CONDITION_ALE_USER_ID", GUID.parse("c38d57d1-05a7-4c33-904f-7fbceee60e82")),
        ("CloseHandle", FunctionPrototype("kernel32", BOOL, (DWORD,))),
        ("CloseHandle", FunctionPrototype("kernel32", BOOL, (HANDLE, HANDLE))),
        ("CloseHandle", FunctionPrototype("kernel32", None, (HANDLE,))),
        ("CloseHandle", FunctionPrototype("advapi32", BOOL, (HANDLE,))),
        ("FWP_BYTE_BLOB", create_structure_type(("data", LPVOID), ("size", DWORD))),
        ("FWP_BYTE_BLOB", create_structure_type(("size", WORD), ("data", LPVOID))),
        ("INetFwRules", ComInterface("9c4c6277-5027-441e-afae-ca1f542da009", Add=(9, LPVOID))),
        (
            "INetFwRules",
            ComInterface("9c4c6277-5027-441e-afae-ca1f542da009", get_Count=(7, ctypes.POINTER(WORD))),
        ),
    ],
)
def test_incorrect_declaration_is_detected(name, incorrect_declaration):
    assert list(iter_differences(name, incorrect_declaration))
