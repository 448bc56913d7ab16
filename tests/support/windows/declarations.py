"""Finds every Win32 declaration of the backend, and compares it with Microsoft's win32metadata.

When run as a program, it prints C static assertions for the declarations that the metadata lacks. `.ci/wine`
compiles them against the headers of mingw-w64.
"""

import ctypes
import functools
import importlib
import pkgutil
import re
import sys
import typing
from pathlib import Path

import win32more
from win32more._win32 import FlexibleArray, get_type_hints

from stockade.backends import windows
from stockade.backends.windows.win32.api import GUID, Library
from stockade.backends.windows.win32.com import ComInterface

assert sys.platform == "win32"

COMPOSITE_TYPES = (ctypes.Structure, ctypes.Union)
POINTER_TYPES = (ctypes.c_void_p, ctypes.c_wchar_p, ctypes.c_char_p, ctypes._Pointer, ctypes._CFuncPtr)
SINGLE_WORD_CONSTANTS = ("DELETE", "SYNCHRONIZE")
COLLIDING_NAMES = ("GROUP_NAME",)  # Stockade's own constants that Microsoft defines with another meaning.
HEADER_NAMES = "winsock2 windows winternl aclapi sddl ntsecapi lm userenv wtypes stddef"


class FunctionPrototype(typing.NamedTuple):
    dll: str
    result_type: type | None
    argument_types: tuple


class Declaration(typing.NamedTuple):
    module: str
    name: str
    value: object

    @property
    def is_binding(self):
        """Whether the declaration is in `win32`. In other packages, an uppercase name may be Stockade's."""
        return self.module.startswith("win32.")


@functools.cache
def find_declarations():
    values = {}
    for module_info in pkgutil.walk_packages(windows.__path__, f"{windows.__name__}."):
        module_name = module_info.name.removeprefix(f"{windows.__name__}.")
        if module_name.endswith("__main__"):
            continue
        module = importlib.import_module(module_info.name)
        source = Path(module.__file__).read_text(encoding="utf-8")
        import_lists = re.findall(r"^from \S+ import (\([^)]*\)|.*)", source, re.M)
        imported_names = re.findall(r"\w+", " ".join(import_lists))
        for name, value in vars(module).items():
            # Outside `win32`, a name without an underscore is Stockade's, even if Microsoft defines it too.
            is_win32_name = module_name.startswith("win32.") or "_" in name or name in SINGLE_WORD_CONSTANTS
            if name in imported_names or name in COLLIDING_NAMES or not is_win32_name:
                continue
            if isinstance(value, Library):
                for function_name, (result_type, *argument_types) in value.prototypes.items():
                    values[module_name, function_name] = FunctionPrototype(
                        value.name, result_type, tuple(argument_types)
                    )
            elif not name.startswith("_") and is_declaration(name, value):
                values[module_name, name] = value
    return [Declaration(*key, value) for key, value in values.items()]


def is_declaration(name, value):
    if isinstance(value, type):
        return issubclass(value, COMPOSITE_TYPES)
    return isinstance(value, GUID | ComInterface) or (type(value) in (int, str) and name[0].isupper())


@functools.cache
def find_metadata_modules():
    """Return the metadata module that defines each declared name. Importing every module takes a minute."""
    declared_names = {declaration.name.encode() for declaration in find_declarations()}
    root = Path(next(iter(win32more.__path__)))
    modules_by_name = {}
    for path in (*root.glob("Windows/Win32/**/__init__.py"), *root.glob("Windows/Wdk/**/__init__.py")):
        defined_names = re.findall(rb"\n(?: {0,4}(?:def|class) )?(\w+)[:( ](?!self)", path.read_bytes())
        for name in declared_names.intersection(defined_names):
            modules_by_name.setdefault(name.decode(), ".".join(path.parent.relative_to(root.parent).parts))
    return modules_by_name


def load_reference(name):
    """Return Microsoft's definition of `name`, or None if the metadata has none."""
    if name == "GUID":
        return win32more.Guid
    module_name = find_metadata_modules().get(name)
    return module_name and getattr(importlib.import_module(module_name), name)


def iter_differences(name, actual):
    expected = load_reference(name)
    if isinstance(actual, FunctionPrototype):
        dll = expected._library.lower().removesuffix(".dll")
        if dll != actual.dll and not dll.startswith("api-ms-"):
            yield f"is in {dll}, not {actual.dll}"
        yield from iter_signature_differences(
            [actual.result_type, *actual.argument_types], expected._prototype
        )
    elif isinstance(actual, ComInterface):
        if bytes(actual.iid) != bytes(expected._iid_):
            yield f"has the IID {expected._iid_}"
        for method, (slot, *arguments) in actual.methods.items():
            expected_method = getattr(expected, method)
            if slot != expected_method._vtbl_index:
                yield f"{method} is in slot {expected_method._vtbl_index}, not {slot}"
            yield from iter_signature_differences([ctypes.c_long, *arguments], expected_method._prototype)
    elif isinstance(actual, type):
        yield from iter_type_differences(actual, expected, name)
    elif isinstance(actual, GUID):
        if bytes(actual) != bytes(expected):
            yield f"is {expected}"
    else:
        value = getattr(expected, "value", expected)
        # The metadata and Stockade may differ in whether the same bits are signed or unsigned.
        if actual != value and not (isinstance(actual, int) and abs(actual - value) in (1 << 32, 1 << 64)):
            yield f"is {value!r}, not {actual!r}"


def iter_signature_differences(actual, prototype):
    hints = get_type_hints(prototype)
    expected = {"the result": hints.pop("return"), **hints}
    if len(actual) != len(expected):
        yield f"{prototype.__name__} takes {list(hints)}"
        return
    for actual_type, (label, expected_type) in zip(actual, expected.items(), strict=True):
        yield from iter_type_differences(actual_type, expected_type, f"{label} of {prototype.__name__}")


def iter_type_differences(actual, expected, label):
    if actual is None or expected is None:
        if actual is not expected:
            yield f"{label} is {expected}, not {actual}"
    elif issubclass(expected, FlexibleArray) and issubclass(actual, ctypes.Array):
        yield from iter_type_differences(actual._type_, expected._type_, label)
    elif ctypes.sizeof(actual) != get_c_size(expected) or ctypes.alignment(actual) != ctypes.alignment(
        expected
    ):
        yield f"{label} is a {expected.__name__} of {get_c_size(expected)} bytes, not {ctypes.sizeof(actual)}"
    elif issubclass(actual, COMPOSITE_TYPES) and issubclass(expected, COMPOSITE_TYPES):
        yield from iter_field_differences(actual, expected, label)
    elif issubclass(actual, ctypes._Pointer) and issubclass(expected, ctypes._Pointer):
        if ctypes.sizeof(actual._type_) != ctypes.sizeof(expected._type_):
            yield f"{label} points to a {expected._type_.__name__}, not a {actual._type_.__name__}"
    elif issubclass(actual, ctypes.c_wchar_p) and issubclass(expected, ctypes.c_char_p):
        yield f"{label} is a narrow string"


def get_c_size(ctype):
    """Return the size in C, where a trailing flexible array has one element. In the metadata it has none."""
    last_field_type = ctype._fields_[-1][1] if issubclass(ctype, ctypes.Structure) else ctype
    return ctypes.sizeof(ctype) + (
        ctypes.sizeof(last_field_type._type_) if issubclass(last_field_type, FlexibleArray) else 0
    )


def iter_field_differences(actual, expected, label):
    expected_fields = dict(iter_fields(expected))
    for name, ctype, *_ in actual._fields_:
        if name not in expected_fields:
            yield f"{label} has no field {name}"
        elif getattr(actual, name).offset != getattr(expected, name).offset:
            yield f"{label}.{name} is at {getattr(expected, name).offset}, not {getattr(actual, name).offset}"
        else:
            yield from iter_type_differences(ctype, expected_fields[name], f"{label}.{name}")


def iter_fields(composite_type):
    for name, ctype, *_ in composite_type._fields_:
        yield name, ctype
        if name in getattr(composite_type, "_anonymous_", ()):
            yield from iter_fields(ctype)


def iter_c_assertions(name, actual):
    if isinstance(actual, FunctionPrototype):
        # `sizeof` does not evaluate the call, but the compiler rejects a narrowed or converted argument.
        arguments = ", ".join(
            "(void *)1" if issubclass(ctype, POINTER_TYPES) else f"(__int{8 * ctypes.sizeof(ctype)})1"
            for ctype in actual.argument_types
        )
        result_size = ctypes.sizeof(actual.result_type) if actual.result_type else 1
        yield f"sizeof({name}({arguments})) == {result_size}"
    elif isinstance(actual, type):
        yield f"sizeof({name}) == {ctypes.sizeof(actual)}"
        for field, ctype, *_ in actual._fields_:
            yield f"offsetof({name}, {field}) == {getattr(actual, field).offset}"
            yield f"sizeof((({name} *)0)->{field}) == {ctypes.sizeof(ctype)}"
    else:
        yield f"(unsigned)({name}) == {actual & 0xFFFFFFFF}u"


if __name__ == "__main__":
    print("#define _WIN32_WINNT 0x0A00\n#define NTDDI_VERSION 0x0A000006")
    print(*(f"#include <{header}.h>" for header in HEADER_NAMES.split()), sep="\n")
    for declaration in find_declarations():
        if declaration.is_binding and load_reference(declaration.name) is None:
            for assertion in iter_c_assertions(declaration.name, declaration.value):
                print(f'_Static_assert({assertion}, "{declaration.module}: {declaration.name}");')
