"""The binary encoding of DACLs."""

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.backends.windows.plan import acl
from stockade.backends.windows.plan.acl import Ace, Dacl

uint32_values = st.integers(0, 2**32 - 1)
ace_flags = st.integers(0, 31)
sids = st.lists(uint32_values, max_size=6).map(
    lambda subauthorities: "-".join(map(str, ("S-1-5", *subauthorities)))
)
basic_aces = st.builds(Ace, st.sampled_from([acl.ALLOW, acl.DENY]), ace_flags, uint32_values, sids)
conditional_aces = st.builds(
    Ace, st.just(9), ace_flags, uint32_values, st.binary(min_size=8, max_size=8).map(bytes.hex)
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(basic_aces | conditional_aces, max_size=5), st.booleans())
def test_descriptor_encoding_round_trips(aces, is_protected):
    descriptor = acl.encode_descriptor(Dacl(tuple(aces), is_protected))
    assert acl.decode_descriptor(descriptor) == (tuple(aces), is_protected)


def test_null_dacl_with_added_ace_still_allows_everyone():
    null_dacl_descriptor = bytes([1, 0, 0x04, 0x80]) + bytes(16)
    dacl = acl.decode_descriptor(null_dacl_descriptor).edit_aces(add=[Ace(acl.DENY, 0, 2, "S-1-5-21-1")])
    assert dacl.get_granted_rights([acl.EVERYONE]) == acl.FULL_MASK
