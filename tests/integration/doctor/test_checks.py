"""The checks must detect a missing sandbox, and must not pass when the probe attempts nothing."""

import marshal
import subprocess

from support.marks import requires_posix

from stockade import Policy
from stockade.doctor.checks import CheckFixtures, build_checks, evaluate_checks, list_probe_requests
from stockade.policy.model import GUARANTEES
from stockade.policy.resolver import resolve_policy


def run_checks(environment, run_probe):
    """Return the outcomes for the output lines that `run_probe(fixtures, requests)` returns."""
    with CheckFixtures() as fixtures:
        fixtures.create_resources()
        policy = fixtures.extend_policy(Policy(environment.workspace), should_keep_workspace=False)
        checks = build_checks(fixtures, resolve_policy(policy))
        requests = list_probe_requests(checks)
        probe_output = dict(zip(requests, run_probe(fixtures, requests), strict=True))
        fixtures.record_daemon_state()
        return evaluate_checks(checks, probe_output)


@requires_posix
def test_unconfined_probe_breaches_every_check(environment):
    def run_unconfined_probe(fixtures, requests):
        # The probe's daemon would keep a pipe open, so the output goes to a file.
        with open(output_path := environment.root / "probe-output", "wb") as output_file:
            subprocess.run(
                fixtures.probe_argv,
                cwd=fixtures.control_directory,
                input=marshal.dumps(requests),
                stdout=output_file,
                check=True,
            )
        return output_path.read_text().splitlines()

    environment.monkeypatch.setattr("stockade.doctor.checks._DAEMON_EXIT_TIMEOUT_SECONDS", 0.05)
    outcomes = run_checks(environment, run_unconfined_probe)
    assert outcomes.keys() == set(GUARANTEES)
    for guarantee in GUARANTEES:
        assert outcomes[guarantee] == dict.fromkeys(outcomes[guarantee], "breached")


def test_probe_without_attempts_leaves_guarantees_untried(environment):
    outcomes = run_checks(environment, lambda _, requests: ["None"] * len(requests))
    for guarantee in set(GUARANTEES) - {"network"}:  # The network controls run in the client.
        assert "untried" in outcomes[guarantee].values(), guarantee
