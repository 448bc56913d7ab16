"""Each script in examples/ runs and prints what it describes."""

import json
import runpy
from pathlib import Path

import pytest
from support.marks import requires_posix
from support.probes import write_file

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
EXPECTED_OUTPUTS = {
    "approve_once": ["asked: write", "approved: 0", "afterwards: 1"],
    "background_server": ["served from inside"],
}


@requires_posix
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_script_prints_expected_output(environment, example, capfd):
    write_file(environment.home / ".config/stockade/config.toml", f"waive = {json.dumps(environment.gaps)}")
    runpy.run_path(str(example), run_name="__main__")  # In this process, which has the frameworks loaded.
    output = capfd.readouterr().out
    for text in EXPECTED_OUTPUTS.get(example.stem, ["hello\n", ".stockade-example was denied"]):
        assert text in output
    assert not (environment.home / ".stockade-example").exists()
