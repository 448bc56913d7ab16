"""`stockade doctor` on this host, and on simulated hosts with gaps."""

import json
import subprocess

import pytest
from support.environment import STOCKADE_ARGV
from support.marks import IS_WINDOWS, requires_linux
from support.probes import list_directory, snapshot_tree, write_file

from stockade.policy.model import GUARANTEES


def run_doctor(environment, *args):
    return subprocess.run(
        [*STOCKADE_ARGV, "doctor", *args], cwd=environment.home, capture_output=True, text=True
    )


def test_guarantees_without_gaps_hold_and_fixtures_are_removed(environment):
    (temp_directory := environment.root / "temp").mkdir()
    environment.monkeypatch.setenv("TMPDIR", str(temp_directory))
    original_snapshot = snapshot_tree(write_file(environment.home / ".ssh/id").parent)
    result = run_doctor(environment, "--json")
    report = json.loads(result.stdout)
    gaps = {gap["name"] for guarantee in report["guarantees"].values() for gap in guarantee["gaps"]}
    assert (result.returncode, report["ok"], report["error"]) == (int(bool(gaps)), not gaps, None)
    assert IS_WINDOWS or gaps == set(environment.gaps)
    assert tuple(report["guarantees"]) == GUARANTEES
    for guarantee in report["guarantees"].values():
        assert guarantee["gaps"] or set(guarantee["checks"].values()) == {"blocked"}
    assert (
        list_directory(temp_directory) == [] and snapshot_tree(environment.home / ".ssh") == original_snapshot
    )
    assert not [name for name in list_directory(environment.home) if "stockade" in name]


@requires_linux
@pytest.mark.parametrize(("args", "expected_status"), [((), "gap"), (("--waive", "writes"), "waived")])
def test_missing_landlock_reports_gap_and_breach_while_network_holds(environment, args, expected_status):
    environment.require_namespaces("a sandbox without Landlock")
    environment.monkeypatch.setenv("STOCKADE_LANDLOCK_ABI", "0")
    result = run_doctor(environment, *args)
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert result.returncode == 1 and ["writes", expected_status] in rows and ["network", "holds"] in rows
    for expected_text in ("writes.fifo", "not blocked: FIFO", "Fix: use Linux"):
        assert expected_text in result.stdout
    assert "\x1b" not in result.stdout


@requires_linux
def test_missing_namespaces_breach_protected_names(environment):
    environment.monkeypatch.setenv("STOCKADE_LINUX_BUILDER", "no namespaces")
    protected_guarantee = json.loads(run_doctor(environment, "--json").stdout)["guarantees"]["protected"]
    assert protected_guarantee["checks"]["create in .git"] == "breached"
    assert [gap["name"] for gap in protected_guarantee["gaps"]] == ["protected.names"]


@requires_linux
def test_policy_flags_select_checks(environment):
    environment.require_namespaces("read-only mount")
    original_snapshot = snapshot_tree(environment.create_repository() / "tracked.txt")
    args = ("-C", str(environment.workspace), "--mode", "read-only", "--network", "--json")
    guarantees = json.loads(run_doctor(environment, *args).stdout)["guarantees"]
    assert guarantees["writes"]["checks"]["create in a read-only workspace"] == "blocked"
    assert not any("TCP" in name for name in guarantees["network"]["checks"])
    assert snapshot_tree(environment.workspace / "tracked.txt") == original_snapshot


def test_invalid_policy_exits_with_error_and_no_report(environment):
    result = run_doctor(environment, "--write", "missing")
    assert (result.returncode, result.stdout) == (125, "") and "does not exist" in result.stderr
