"""The package's public names and its start-up imports. import-linter checks the direction of imports."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
from support.marks import requires_linux

import stockade

SOURCE_DIRECTORY = Path(stockade.__file__).parent
SLOW_MODULES = {
    "typing",
    "re",
    "enum",
    "dataclasses",
    "json",
    "pathlib",
    "subprocess",
    "collections",
    "logging",
}


def list_imported_modules(path):
    module_names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            module_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module_names.add(node.module)
    return module_names


def list_loaded_modules(*python_args):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *python_args], capture_output=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}


def test_public_names_match_documented_set():
    assert set(dir(stockade)) == {
        *("Sandbox", "AsyncSandbox", "Policy", "Process", "AsyncProcess", "Result", "Denial", "Grant"),
        *("StockadeError", "PolicyError", "CannotEnforce", "SetupRequired", "PIPE", "STDOUT", "DEVNULL"),
    }
    assert all(getattr(stockade, name) for name in stockade.__all__)


def test_import_graph_has_no_cycle():
    """import-linter compares sibling modules, so it misses a cycle through a package's __init__.py."""
    graph = grimp.build_graph("stockade", cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(dependencies).static_order())) == len(graph.modules) > 100


def test_private_c_modules_are_imported_only_by_lowlevel():
    importers = {
        path.relative_to(SOURCE_DIRECTORY).as_posix()
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if list_imported_modules(path) & {"_socket", "_signal", "_thread", "_ctypes"}
    }
    # The last two run in a command's own Python process, which cannot import Stockade.
    assert "common/lowlevel.py" in importers
    assert importers <= {
        "common/lowlevel.py",
        "doctor/probe_program.py",
        "backends/windows/shim/sitecustomize.py",
    }


@requires_linux
def test_one_shot_command_loads_no_slow_module(tmp_path):
    source = "from stockade.cli.main import main; main()"
    loaded_modules = list_loaded_modules("-c", source, "run", "-C", tmp_path, "--env", "A=1", "true")
    loaded_modules -= list_loaded_modules("-c", "pass")
    assert "stockade.backends.linux.monitor" in loaded_modules
    assert not loaded_modules & SLOW_MODULES
