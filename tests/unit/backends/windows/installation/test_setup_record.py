"""The serialization of the installation record."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.backends.windows.installation.setup_record import ACCOUNT_NAMES, Account, Installation
from stockade.backends.windows.plan.account_kinds import PROXY_PORTS
from stockade.common.errors import SetupRequired

ACCOUNTS = tuple(Account(name, f"S-1-5-21-1-2-3-{len(name)}", b"\0encrypted") for name in ACCOUNT_NAMES)
INSTALLATION = Installation("S-1-5-21-1-2-3-9", ACCOUNTS, PROXY_PORTS, ("S-1-5-21-1-2-3-500",), (), True)


def test_record_serialization_round_trips():
    assert Installation.from_lines(INSTALLATION.to_lines()) == INSTALLATION


def test_record_lines_match_format_2():
    lines = INSTALLATION.replace(waivers=("network.dns",)).to_lines()
    assert lines[:4] + lines[-5:] == [
        "format 2",
        "group S-1-5-21-1-2-3-9",
        "StockadeOffline S-1-5-21-1-2-3-15 00656e63727970746564",
        "StockadeOffline2 S-1-5-21-1-2-3-16 00656e63727970746564",
        "StockadeOnline4 S-1-5-21-1-2-3-15 00656e63727970746564",
        "ports 46400 46464",
        "owners S-1-5-21-1-2-3-500",
        "waivers network.dns",
        "finished 1",
    ]


def test_account_names_are_unique_and_within_windows_length_limit():
    assert len(set(ACCOUNT_NAMES)) == 16 and max(map(len, ACCOUNT_NAMES)) <= 20


@pytest.mark.parametrize(
    "registry_value", [None, 0, b"\0\0", "format 1", [], [""], ["format"], INSTALLATION.to_lines()[:-1]]
)
def test_corrupt_record_is_rejected_with_fix(registry_value):
    with pytest.raises(SetupRequired, match=r"(?s)HKLM\\SOFTWARE\\Stockade is corrupt.*stockade setup"):
        Installation.from_lines(registry_value)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(range(len(INSTALLATION.to_lines()))), st.text())
def test_record_with_arbitrary_field_value_is_parsed_or_rejected(line_index, field_value):
    lines = INSTALLATION.to_lines()
    lines[line_index] = f"{lines[line_index].split()[0]} {field_value}"
    try:
        assert len(Installation.from_lines(lines).accounts) == len(ACCOUNT_NAMES)
    except SetupRequired as error:
        assert "Fix: " in str(error)
