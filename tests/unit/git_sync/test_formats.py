"""The packed-refs parser matches a dict model, and ref name validation matches git."""

from support.marks import require_platform

require_platform("linux")

import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.git_sync import packed as packed_module
from stockade.git_sync.packed import PackedRefs
from stockade.git_sync.refs import is_valid_name

deterministic_settings = settings(derandomize=True, deadline=None, max_examples=150, database=None)
ref_names = st.text("ab/-é", min_size=1, max_size=4).map("refs/{}".format)
object_ids = st.sampled_from(["1" * 40, "2" * 40, "3" * 40])


@deterministic_settings
@given(
    st.dictionaries(ref_names, object_ids), st.dictionaries(ref_names, st.none() | object_ids), st.booleans()
)
def test_packed_refs_match_dict_model(refs, changes, is_sorted):
    ordered_names = sorted(refs, key=str.encode) if is_sorted else refs
    lines = [f"{refs[name]} {name}\n" + f"^{'4' * 40}\n" * (len(name) % 2) for name in ordered_names]
    original_refs = PackedRefs(("# pack-refs with: peeled sorted \n" * is_sorted + "".join(lines)).encode())
    edited_refs = original_refs.edited(changes)
    expected_refs = {name: value for name, value in {**refs, **changes}.items() if value}
    assert list(edited_refs.all().items()) == sorted(expected_refs.items(), key=lambda item: item[0].encode())
    assert all(edited_refs.get(name) == expected_refs.get(name) for name in {*refs, *changes})
    assert set(edited_refs.names_of("1" * 40)) == {
        name for name in expected_refs if expected_refs[name] == "1" * 40
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed_module, "_BLOCK", 7)
        assert edited_refs.differences(original_refs) >= {
            name for name in changes if refs.get(name) != expected_refs.get(name)
        }


@deterministic_settings
@given(st.lists(st.sampled_from([b"^", b"\n", b" ", b"refs/a", b"refs/b", b"#", b"1"])).map(b"".join))
def test_malformed_packed_refs_are_parsed_without_error(malformed_data):
    refs = PackedRefs(b"# sorted \n" + malformed_data)
    assert refs.get("refs/c") is None
    assert refs.edited({"refs/a": None, "refs/c": "1"}).differences(refs) >= {"refs/c"}


def test_ref_name_validation_matches_git():
    rng = random.Random(1)
    name_fragments = ["a", "a", "é", "/", ".", ".lock", "@", "{", "-", " ", "*", "\\", "\x01"]
    for name in {"refs/" + "".join(rng.choices(name_fragments, k=rng.randint(1, 4))) for _ in range(120)}:
        is_valid_for_git = subprocess.run(["git", "check-ref-format", name]).returncode == 0
        assert is_valid_name(name) == is_valid_for_git, name
