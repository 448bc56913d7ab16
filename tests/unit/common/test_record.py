import pytest

from stockade.common.record import Record


class Mount(Record):
    source: str
    target: str
    is_writable: bool = False


def test_record_positional_and_keyword_fields_are_equal():
    assert Mount("a", "b") == Mount(target="b", source="a", is_writable=False)
    assert hash(Mount("a", "b")) == hash(Mount(target="b", source="a"))
    assert Mount("a", "b") != Mount("a", "b", True)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        pytest.param(("a",), {}, id="missing"),
        pytest.param(("a", "b", True, "extra"), {}, id="too many"),
        pytest.param(("a", "b"), {"writeable": True}, id="unknown"),
        pytest.param(("a",), {"tagret": "b"}, id="unknown instead of required"),
        pytest.param(("a", "b"), {"source": "c"}, id="by position and keyword"),
    ],
)
def test_record_invalid_fields_raise_type_error(args, kwargs):
    with pytest.raises(TypeError, match=r"Mount takes the fields \['source', 'target', 'is_writable'\]"):
        Mount(*args, **kwargs)


def test_record_assignment_raises_attribute_error():
    with pytest.raises(AttributeError, match=r"use replace\(source=\.\.\.\)"):
        Mount("a", "b").source = "c"


def test_replace_known_field_returns_changed_copy():
    original = Mount("a", "b")
    assert original.replace(target="c").as_dict() == {"source": "a", "target": "c", "is_writable": False}
    assert repr(original) == "Mount(source='a', target='b', is_writable=False)"


def test_replace_unknown_field_raises_type_error():
    with pytest.raises(TypeError, match="writeable"):
        Mount("a", "b").replace(writeable=True)
