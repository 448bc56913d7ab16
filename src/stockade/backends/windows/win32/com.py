"""The minimum of COM that is needed to call an in-process object through its vtable."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.wintypes import DWORD, LONG, LPCWSTR, LPVOID, ULONG
from typing import Any, Self

assert sys.platform == "win32"

from stockade.backends.windows.win32.api import GUID, Library, Win32Error

COINIT_APARTMENTTHREADED = 0x2
COINIT_DISABLE_OLE1DDE = 0x4
CLSCTX_INPROC_SERVER = 0x1

ole32 = Library(
    "ole32",
    CoInitializeEx=(LONG, LPVOID, DWORD),
    CoUninitialize=(None,),
    CoCreateInstance=(LONG, LPVOID, LPVOID, DWORD, LPVOID, LPVOID),
)
oleaut32 = Library("oleaut32", SysAllocString=(LPVOID, LPCWSTR), SysFreeString=(None, LPVOID))


class ComInterface:
    """An IID, and methods that return an HRESULT. Each is its vtable slot followed by its argument types."""

    def __init__(self, iid: str, /, **methods: tuple[Any, ...]) -> None:
        self.iid = GUID.parse(iid)
        self.methods = methods


IUnknown = ComInterface(
    "00000000-0000-0000-c000-000000000046", QueryInterface=(0, LPVOID, LPVOID), Release=(2,)
)


class ComObject:
    """One owned interface pointer. `action` and `subject` form the `Win32Error` of any call that fails."""

    def __init__(self, interface: ComInterface, action: str, subject: str) -> None:
        self.pointer = LPVOID()
        self._methods = IUnknown.methods | interface.methods
        self._error_context = action, subject

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.pointer:
            self._bind_method("Release", ULONG)(self.pointer)

    def _bind_method(self, name: str, result_type: Any) -> Any:
        slot, *argument_types = self._methods[name]
        return ctypes.WINFUNCTYPE(result_type, *argument_types)(slot, name)

    def check_hresult(self, hresult: int) -> None:
        if hresult < 0:
            raise Win32Error(*self._error_context, hresult)

    def call_method(self, name: str, *arguments: Any) -> None:
        """Call the method `name`. Each `str` becomes a BSTR, since the callee may read its length prefix."""
        bstrs = {value: oleaut32.SysAllocString(value) for value in arguments if isinstance(value, str)}
        try:
            com_arguments = (bstrs[value] if isinstance(value, str) else value for value in arguments)
            self.check_hresult(self._bind_method(name, LONG)(self.pointer, *com_arguments))
        finally:
            for bstr in bstrs.values():
                oleaut32.SysFreeString(bstr)

    def get_integer(self, getter_name: str) -> int:
        integer = self._methods[getter_name][1]._type_()
        self.call_method(getter_name, ctypes.byref(integer))
        return int(integer.value)

    def get_string(self, getter_name: str) -> str:
        bstr = LPVOID()
        self.call_method(getter_name, ctypes.byref(bstr))
        try:
            return ctypes.wstring_at(bstr) if bstr else ""
        finally:
            oleaut32.SysFreeString(bstr)

    def get_object(self, interface: ComInterface, method_name: str, *arguments: Any) -> ComObject:
        """Call a method whose last argument receives a pointer to `interface`, and return that object."""
        com_object = ComObject(interface, *self._error_context)
        self.call_method(method_name, *arguments, ctypes.byref(com_object.pointer))
        return com_object


def create_instance(class_id: GUID, interface: ComInterface, action: str, subject: str) -> ComObject:
    com_object = ComObject(interface, action, subject)
    hresult = ole32.CoCreateInstance(
        ctypes.byref(class_id),
        None,
        CLSCTX_INPROC_SERVER,
        ctypes.byref(interface.iid),
        ctypes.byref(com_object.pointer),
    )
    com_object.check_hresult(hresult)
    return com_object


@contextmanager
def enter_apartment() -> Iterator[None]:
    # `CoInitializeEx` fails if the thread is already in a multithreaded apartment, which is usable too.
    is_initialized = ole32.CoInitializeEx(None, COINIT_APARTMENTTHREADED | COINIT_DISABLE_OLE1DDE) >= 0
    try:
        yield
    finally:
        if is_initialized:
            ole32.CoUninitialize()
