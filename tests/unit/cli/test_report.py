import tomllib

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.cli.report import format_config_lines
from stockade.denials.model import Grant


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text(min_size=1), st.text(min_size=1))
def test_config_lines_for_any_name_are_printable_toml(name, warning):
    grants = [Grant("writable_roots", name), Grant("unhidden", name, warning), Grant("unhidden", "\udcff")]
    lines = list(format_config_lines([*grants, Grant("git", "commit")]))
    assert tomllib.loads("\n".join(lines)) == {"writable_roots": [name], "unhidden": [], "git": "commit"}
    assert all(map(str.isprintable, lines))
