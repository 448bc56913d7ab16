"""Access control entries (ACEs) and discretionary access control lists (DACLs) as immutable values.

This module edits them, computes inheritance, and converts them to and from binary security descriptors.
The client and the runner both use it.
"""

from __future__ import annotations

import errno
import struct
from collections import namedtuple
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Sequence

ALLOW, DENY = 0, 1  # ACCESS_ALLOWED_ACE_TYPE and ACCESS_DENIED_ACE_TYPE.

OBJECT_INHERIT_ACE = 0x1
CONTAINER_INHERIT_ACE = 0x2
NO_PROPAGATE_INHERIT_ACE = 0x4
INHERIT_ONLY_ACE = 0x8
INHERITED_ACE = 0x10
# The scope of an ACE: one object, a directory and its subdirectories, or a directory and all its descendants.
NO_INHERITANCE = 0
INHERIT_TO_DIRECTORIES = CONTAINER_INHERIT_ACE
INHERIT_TO_ALL = OBJECT_INHERIT_ACE | CONTAINER_INHERIT_ACE

FILE_READ_DATA = 0x1
FILE_WRITE_DATA = 0x2
DELETE_CHILD = 0x40
DELETE = 0x10000
READ_CONTROL = 0x20000
WRITE_DAC = 0x40000
WRITE_OWNER = 0x80000
GENERIC_ALL = 0x10000000
FULL_MASK = 0x1F01FF
READ_MASK = 0x1200A9
STAT_MASK = 0x1200A0  # Sufficient for `stat`, but not for listing a directory.
# No grant includes DELETE_CHILD, the only write right that Windows does not check against the restricting
# SIDs of a write-restricted token.
MODIFY_MASK = 0x1301BF
MANAGE_MASK = FULL_MASK & ~DELETE_CHILD
# The masks of deny ACEs omit SYNCHRONIZE and READ_CONTROL, because every open requests those rights.
CHANGE_MASK = 0xD0156  # Write, delete, and change the DACL or the owner.
CONTENT_MASK = 0x29  # Read, list and execute.
# The file rights to which GENERIC_READ, GENERIC_WRITE, GENERIC_EXECUTE and GENERIC_ALL map.
_GENERIC_MAPPING = ((1 << 31, 0x120089), (1 << 30, 0x120116), (1 << 29, 0x1200A0), (GENERIC_ALL, FULL_MASK))

EVERYONE = "S-1-1-0"
RESTRICTED = "S-1-5-12"
SYSTEM = "S-1-5-18"
ADMINISTRATORS = "S-1-5-32-544"
OWNER_RIGHTS = "S-1-3-4"
_CREATOR_SIDS = ("S-1-3-0", "S-1-3-1")  # CREATOR OWNER and CREATOR GROUP.
# The SIDs in the token of every local account.
ANY_ACCOUNT_SIDS = (
    EVERYONE,
    "S-1-5-32-545",  # Users
    "S-1-5-11",  # Authenticated Users
    "S-1-5-4",  # INTERACTIVE
    "S-1-2-0",  # LOCAL
    "S-1-2-1",  # CONSOLE LOGON
    "S-1-5-15",  # This Organization
    "S-1-5-113",  # Local account
)
# The restricting SIDs that are well known, so that ACEs which Stockade did not write may grant them access.
SHARED_RESTRICTING_SIDS = (EVERYONE, RESTRICTED)

SE_DACL_PRESENT = 0x4
SE_DACL_AUTO_INHERIT_REQ = 0x100
SE_DACL_AUTO_INHERITED = 0x400
SE_DACL_PROTECTED = 0x1000
SE_SELF_RELATIVE = 0x8000
_DESCRIPTOR_HEADER = struct.Struct("<BxHIIII")
_ACL_HEADER = struct.Struct("<BxHH2x")
_ACE_HEADER = struct.Struct("<BBHI")


class Ace(namedtuple("Ace", "kind flags mask sid")):
    """An access control entry.

    If `kind` is neither ALLOW nor DENY, as in a conditional ACE, `sid` holds the whole body in hexadecimal.
    """

    __slots__ = ()
    kind: int
    flags: int
    mask: int
    sid: str

    @property
    def inheritance_key(self) -> tuple[int, int, str]:
        """The fields that are equal in an ACE and its inherited copies."""
        return self.kind, self.mask, self.sid

    @property
    def rights(self) -> int:
        """`mask`, plus the file rights to which its generic rights map."""
        return self.mask | _map_generic_rights(self.mask) if self.mask >> 28 else self.mask


class Dacl(namedtuple("Dacl", "aces is_protected")):
    __slots__ = ()
    aces: tuple[Ace, ...]
    is_protected: bool  # SE_DACL_PROTECTED: the object inherits no ACE from its parent.

    @property
    def explicit_dacl(self) -> Dacl:
        """This DACL without its inherited ACEs."""
        return Dacl(tuple(ace for ace in self.aces if not ace.flags & INHERITED_ACE), self.is_protected)

    def get_granted_rights(self, sids: Collection[str]) -> int:
        """Return the rights that one pass of the access check grants to a token with `sids`."""
        allowed_rights = denied_rights = 0
        for ace in self.aces:
            if ace.sid in sids and not ace.flags & INHERIT_ONLY_ACE:
                if ace.kind == ALLOW:
                    allowed_rights |= ace.rights & ~denied_rights
                else:
                    denied_rights |= ace.rights
        return allowed_rights

    def get_allow_ace_rights(self, sids: Collection[str]) -> int:
        """Return the rights in all allow ACEs for `sids`, inherit-only ACEs included. Ignore deny ACEs."""
        rights = 0
        for ace in self.aces:
            if ace.kind == ALLOW and ace.sid in sids:
                rights |= ace.rights
        return rights

    def edit_aces(self, add: Iterable[Ace] = (), remove: Collection[Ace] = ()) -> Dacl:
        """Return a copy without the ACEs in `remove`, and with the explicit ACEs in `add` in canonical order.

        The other ACEs keep their order.
        """
        aces = [ace for ace in self.aces if ace not in remove]
        for ace in add:
            if ace not in aces:
                aces.insert(0 if ace.kind == DENY else _find_first_inherited_index(aces), ace)
        return Dacl(tuple(aces), self.is_protected)


# The equivalent of a null DACL.
ALLOW_ALL_DACL = Dacl((Ace(ALLOW, INHERIT_TO_ALL, FULL_MASK, EVERYONE),), False)


def create_object_dacl(*sids: str) -> Dacl:
    """Return a DACL that grants a process, thread, token or job only to SYSTEM and `sids`.

    The owner is the account under which commands run, so the OWNER RIGHTS ACE removes its implicit WRITE_DAC.
    """
    aces = [Ace(ALLOW, NO_INHERITANCE, GENERIC_ALL, sid) for sid in dict.fromkeys((SYSTEM, *sids))]
    return Dacl((*aces, Ace(ALLOW, NO_INHERITANCE, READ_CONTROL, OWNER_RIGHTS)), True)


def _map_generic_rights(mask: int) -> int:
    rights = 0
    for generic_right, file_rights in _GENERIC_MAPPING:
        rights |= file_rights if mask & generic_right else 0
    return rights


def _find_first_inherited_index(aces: Sequence[Ace]) -> int:
    """Return the index of the first inherited ACE, or the length of `aces` if there is none."""
    return next((index for index, ace in enumerate(aces) if ace.flags & INHERITED_ACE), len(aces))


def get_inherited_aces(parent_dacl: Dacl, is_directory: bool) -> list[Ace]:
    """Return the ACEs that a new file or directory inherits from `parent_dacl`.

    The result omits the effective ACEs that Windows generates from CREATOR OWNER and CREATOR GROUP.
    """
    aces = []
    for ace in parent_dacl.aces:
        is_effective = ace.flags & (CONTAINER_INHERIT_ACE if is_directory else OBJECT_INHERIT_ACE)
        inherit_flags = (
            ace.flags & INHERIT_TO_ALL if is_directory and not ace.flags & NO_PROPAGATE_INHERIT_ACE else 0
        )
        if is_effective and ace.sid not in _CREATOR_SIDS:
            aces.append(ace._replace(flags=inherit_flags | INHERITED_ACE))
        elif inherit_flags:
            aces.append(ace._replace(flags=inherit_flags | INHERIT_ONLY_ACE | INHERITED_ACE))
    return aces


@lru_cache(maxsize=256)  # A directory tree has few distinct DACLs.
def update_inherited_aces(
    child_dacl: Dacl, parent_dacl: Dacl, changed_keys: frozenset[tuple[int, int, str]], is_directory: bool
) -> Dacl:
    """Return `child_dacl` with some of its inherited ACEs recomputed from `parent_dacl`.

    Only the ACEs whose `inheritance_key` is in `changed_keys` are added or removed.
    """
    if child_dacl.is_protected:
        return child_dacl
    aces = [
        ace
        for ace in child_dacl.aces
        if not (ace.flags & INHERITED_ACE and ace.inheritance_key in changed_keys)
    ]
    index = _find_first_inherited_index(aces)
    # The parent's order is preserved, because it gives the ACE of a nearer ancestor precedence.
    for ace in get_inherited_aces(parent_dacl, is_directory):
        if ace.inheritance_key in changed_keys:
            aces.insert(index, ace)
            index += 1
        elif ace.inheritance_key in (later_keys := [later_ace.inheritance_key for later_ace in aces[index:]]):
            index += later_keys.index(ace.inheritance_key) + 1
    return Dacl(tuple(aces), False)


@lru_cache(maxsize=256)
def decode_descriptor(descriptor: bytes) -> Dacl:
    """Return the DACL of the self-relative security `descriptor`. A null DACL becomes `ALLOW_ALL_DACL`."""
    _, control_flags, _, _, _, offset = _DESCRIPTOR_HEADER.unpack_from(descriptor)
    is_protected = bool(control_flags & SE_DACL_PROTECTED)
    if not (control_flags & SE_DACL_PRESENT and offset):
        return ALLOW_ALL_DACL._replace(is_protected=is_protected)
    ace_count = _ACL_HEADER.unpack_from(descriptor, offset)[2]
    offset += _ACL_HEADER.size
    aces = []
    for _ in range(ace_count):
        kind, flags, ace_size, mask = _ACE_HEADER.unpack_from(descriptor, offset)
        body = descriptor[offset + _ACE_HEADER.size : offset + ace_size]
        aces.append(Ace(kind, flags, mask, _decode_sid(body) if kind in (ALLOW, DENY) else body.hex()))
        offset += ace_size
    return Dacl(tuple(aces), is_protected)


@lru_cache(maxsize=256)
def encode_descriptor(dacl: Dacl) -> bytes:
    """Return a self-relative security descriptor that contains only `dacl`."""
    encoded_aces = b""
    for ace in dacl.aces:
        body = _encode_sid(ace.sid) if ace.kind in (ALLOW, DENY) else bytes.fromhex(ace.sid)
        encoded_aces += _ACE_HEADER.pack(ace.kind, ace.flags, _ACE_HEADER.size + len(body), ace.mask) + body
    if (acl_size := _ACL_HEADER.size + len(encoded_aces)) > 0xFFFF:
        raise OSError(errno.ENOSPC, f"the ACL would be {acl_size} bytes; the limit is 65535 bytes")
    # Object ACEs, of types 5 to 8, require ACL_REVISION_DS.
    revision = 4 if any(5 <= ace.kind <= 8 for ace in dacl.aces) else 2
    # SE_DACL_AUTO_INHERITED makes new children set INHERITED_ACE on the ACEs that they inherit. The kernel
    # stores that flag only if SE_DACL_AUTO_INHERIT_REQ is also set.
    control_flags = SE_SELF_RELATIVE | SE_DACL_PRESENT | SE_DACL_AUTO_INHERITED | SE_DACL_AUTO_INHERIT_REQ
    header = _DESCRIPTOR_HEADER.pack(
        1, control_flags | SE_DACL_PROTECTED * dacl.is_protected, 0, 0, 0, _DESCRIPTOR_HEADER.size
    )
    return header + _ACL_HEADER.pack(revision, acl_size, len(dacl.aces)) + encoded_aces


def _decode_sid(binary_sid: bytes) -> str:
    subauthorities = struct.unpack_from(f"<{binary_sid[1]}I", binary_sid, 8)
    return "S-" + "-".join(map(str, (binary_sid[0], int.from_bytes(binary_sid[2:8], "big"), *subauthorities)))


def _encode_sid(sid: str) -> bytes:
    revision, authority, *subauthorities = map(int, sid.split("-")[1:])
    return (
        bytes((revision, len(subauthorities)))
        + authority.to_bytes(6, "big")
        + struct.pack(f"<{len(subauthorities)}I", *subauthorities)
    )
