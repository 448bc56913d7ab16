"""`stockade doctor`: tests each guarantee in a real sandbox on this host, and prints the results."""

from __future__ import annotations

import marshal
import sys

from stockade import __version__
from stockade.backends.interface import PIPE, BackendOptions, Command
from stockade.cli.argument_parser import JSON_OPTION, Subcommand, build_policy
from stockade.cli.output import GREEN, RED, YELLOW, format_bold, format_colored
from stockade.common.errors import CannotEnforce, Gap, PolicyError, SetupRequired, StockadeError
from stockade.common.text import escape_control_characters
from stockade.policy.model import GUARANTEES, Policy
from stockade.sandbox import backend_selection
from stockade.sandbox.lifecycle import SandboxLifecycle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from stockade.doctor.checks import CheckFixtures, ProbeRequest

SUBCOMMAND = Subcommand(
    summary="test each guarantee in a real sandbox on this host",
    operands="",
    options=(JSON_OPTION,),
    notes="The checks target only temporary fixtures, in a temporary workspace unless -C or --git is used. "
    "The exit status is 0 if all five guarantees hold and 1 if one does not, even if it is waived.",
    examples=("stockade doctor", "stockade doctor --json", "stockade doctor -C ~/src/app --git commit"),
)
_GUARANTEE_DESCRIPTIONS = {
    "writes": "nothing changes outside the writable roots",
    "protected": ".git and the other protected paths cannot be modified",
    "secrets": "hidden files, secret variables and host memory are unreadable",
    "network": "the host's services are unreachable",
    "processes": "host processes are unaffected, and no command outlives the sandbox",
}
_COLORS_BY_STATUS = {"holds": GREEN, "waived": YELLOW, "gap": RED, "fails": RED, "untried": RED}
_PROBE_TIMEOUT_SECONDS = 60
_MAX_NAMES_PER_LINE = 4


def main(parsed_options: dict[str, Any], _: list[str]) -> int:
    import signal

    requested_policy = build_policy(parsed_options)
    for name in ("SIGTERM", "SIGHUP"):  # Raise KeyboardInterrupt, so that the fixtures are removed.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    doctor_run = _DoctorRun(requested_policy)
    doctor_run.run_checks(should_keep_workspace="workspace" in parsed_options or "git" in parsed_options)
    report = doctor_run.build_report()
    if "json" in parsed_options:
        import json

        print(json.dumps(report, indent=2))
    else:
        print(*_format_report(report, requested_policy), sep="\n")
    return 0 if report["ok"] else 1


class _DoctorRun:
    """One run of the probe in a sandbox, and its results."""

    def __init__(self, requested_policy: Policy) -> None:
        self._requested_policy = requested_policy
        self._host_details = {"stockade": __version__, "Python": sys.version.split()[0]}
        self._gaps: list[Gap] = []
        self._outcomes: dict[str, dict[str, str]] = {}
        self._error_message: str | None = None

    def run_checks(self, *, should_keep_workspace: bool) -> None:
        """Record the outcomes, or the error that prevented the checks. A `PolicyError` propagates."""
        # `stockade --help` imports this module, and must not pay for the imports of the checks.
        from stockade.doctor.checks import CheckFixtures, build_checks, evaluate_checks, list_probe_requests

        with CheckFixtures() as fixtures:
            fixtures.create_resources()
            policy = fixtures.extend_policy(
                self._requested_policy, should_keep_workspace=should_keep_workspace
            )
            try:
                lifecycle = self._open_sandbox(policy)
                try:
                    self._gaps = list(lifecycle.gaps)
                    self._host_details |= lifecycle.get_host_details()
                    checks = build_checks(fixtures, lifecycle.rules)
                    probe_output = _run_probe(lifecycle, fixtures, list_probe_requests(checks))
                finally:
                    lifecycle.close()
                self._outcomes = evaluate_checks(checks, probe_output)
            except PolicyError:
                raise
            except (StockadeError, OSError) as error:
                self._error_message = str(error)

    def build_report(self) -> dict[str, Any]:
        """Return the output of `stockade doctor --json`."""
        guarantees = {name: self._summarize_guarantee(name) for name in GUARANTEES}
        return {
            "version": 1,
            "ok": all(summary["holds"] for summary in guarantees.values()),
            "guarantees": guarantees,
            "facts": self._host_details,
            "error": self._error_message,
        }

    def _open_sandbox(self, policy: Policy) -> SandboxLifecycle:
        backend = backend_selection.create_backend()
        self._host_details |= {"system": backend.name, **backend.get_host_details()}
        try:
            return SandboxLifecycle(policy, BackendOptions(is_one_shot=True))
        except (CannotEnforce, SetupRequired) as error:
            # Only the trusted probe runs, so every gap can be waived in order to test the other guarantees.
            self._gaps = list(getattr(error, "gaps", ()))
            return SandboxLifecycle(policy.replace(waive=GUARANTEES), BackendOptions(is_one_shot=True))

    def _summarize_guarantee(self, name: str) -> dict[str, Any]:
        policy = self._requested_policy
        gaps = [gap for gap in self._gaps if gap.name.partition(".")[0] == name]
        if name == "protected" and policy.mode == "read-only" and not policy.writable_roots:
            gaps = []  # These gaps affect only the writable root that the fixtures added.
        outcomes = self._outcomes.get(name, {})
        if gaps:
            status = "waived" if all(gap.is_waived(policy.waive) for gap in gaps) else "gap"
        elif "breached" in outcomes.values():
            status = "fails"
        else:
            status = "untried" if self._error_message or "untried" in outcomes.values() else "holds"
        return {
            "holds": status == "holds",
            "status": status,
            "checks": outcomes,
            "gaps": [gap.as_dict() | {"waived": gap.is_waived(policy.waive)} for gap in gaps],
        }


def _run_probe(
    lifecycle: SandboxLifecycle, fixtures: CheckFixtures, requests: list[ProbeRequest]
) -> dict[ProbeRequest, str]:
    """Return the probe's output line for each of `requests`. Raises `StockadeError` if a line is missing."""
    child = lifecycle.start_command(
        Command(fixtures.probe_argv, fixtures.control_directory, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    ).child
    stdout, stderr = bytearray(), bytearray()
    try:
        status = child.communicate(
            marshal.dumps(requests), stdout.extend, stderr.extend, _PROBE_TIMEOUT_SECONDS
        )
    finally:
        child.release_streams()
    fixtures.record_daemon_state()
    if len(output_lines := stdout.decode(errors="replace").splitlines()) != len(requests):
        failure = "timed out" if status is None else f"exited with status {status}"
        raise StockadeError(f"the probe {failure}: {stderr[-500:].decode(errors='replace').strip()}")
    return dict(zip(requests, output_lines, strict=True))


def _format_problems(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each gap, and for the checks that were not blocked, in one guarantee's `summary`."""
    for gap in summary["gaps"]:
        yield f"{gap['name']}{' (waived)' if gap['waived'] else ''}: {gap['cause']}"
    for listed_outcome, label in (("breached", "not blocked"), ("untried", "control failed")):
        if names := [name for name, outcome in summary["checks"].items() if outcome == listed_outcome]:
            suffix = (
                f" and {len(names) - _MAX_NAMES_PER_LINE} more" if len(names) > _MAX_NAMES_PER_LINE else ""
            )
            yield f"{label}: {', '.join(names[:_MAX_NAMES_PER_LINE])}{suffix}"


def _format_report(report: dict[str, Any], policy: Policy) -> Iterator[str]:
    guarantees = report["guarantees"]
    descriptions = _GUARANTEE_DESCRIPTIONS | (
        {"network": "the policy allows IP traffic"} if policy.network else {}
    )
    yield escape_control_characters(", ".join(f"{name} {value}" for name, value in report["facts"].items()))
    yield ""
    for name, summary in guarantees.items():
        outcomes = list(summary["checks"].values())
        count_cell = f"{outcomes.count('blocked')}/{len(outcomes)} blocked" if outcomes else ""
        status_cell = format_colored(summary["status"].ljust(9), _COLORS_BY_STATUS[summary["status"]])
        yield f"  {format_bold(name.ljust(11))}{status_cell}{count_cell:>13}  {descriptions[name]}"
        yield from (" " * 13 + escape_control_characters(line) for line in _format_problems(summary))
    yield ""
    gaps = [gap for summary in guarantees.values() for gap in summary["gaps"]]
    if report["error"]:
        yield from map(escape_control_characters, f"No check could run: {report['error']}".split("\n"))
    yield from (escape_control_characters(f"Fix: {fix}") for fix in dict.fromkeys(gap["fix"] for gap in gaps))
    if waiver_flags := [f"--waive {gap['name']}" for gap in gaps if not gap["waived"]]:
        yield f"Until then no command runs, unless you accept the gaps: {' '.join(waiver_flags)}"
    if any(summary["status"] == "fails" for summary in guarantees.values()):
        yield "A forbidden operation succeeded with no known gap. Do not rely on the sandbox; report the bug."
    held_count = sum(summary["holds"] for summary in guarantees.values())
    yield format_bold(
        "All five guarantees hold." if report["ok"] else f"Guarantees that hold: {held_count} of 5."
    )
