"""Compare a warm command on Windows with an unsandboxed process, and measure a sandbox's start-up time.

Run it with a Windows Python, under Wine or on Windows: python benchmarks/wine.py [--rounds N]
Every guarantee is waived, so under Wine the figures cover only process creation and communication.
"""

import argparse
import statistics
import subprocess
import tempfile
import time

from stockade import Policy, Sandbox
from stockade.policy.model import GUARANTEES

EXIT_ARGV = ["cmd", "/d", "/c", "exit"]


def measure_medians_ms(actions, round_count):
    """Return each action's median time. The actions alternate, so that system load affects all equally."""
    samples_ms = {name: [] for name in actions}
    for _ in range(round_count):
        for name, action in actions.items():
            start_time = time.perf_counter()
            action()
            samples_ms[name].append((time.perf_counter() - start_time) * 1000)
    return {name: statistics.median(durations_ms) for name, durations_ms in samples_ms.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    round_count = parser.parse_args().rounds
    run_options = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    with tempfile.TemporaryDirectory() as workspace:
        policy = Policy(workspace, waive=GUARANTEES)
        with Sandbox(policy) as sandbox:
            actions = {
                "unsandboxed": lambda: subprocess.run(EXIT_ARGV, **run_options),
                "unsandboxed, new console": lambda: subprocess.run(
                    EXIT_ARGV, creationflags=subprocess.CREATE_NO_WINDOW, **run_options
                ),
                "warm command": lambda: sandbox.run(EXIT_ARGV, **run_options),
            }
            medians_ms = measure_medians_ms(actions, round_count)
        medians_ms |= measure_medians_ms({"open and close a sandbox": lambda: Sandbox(policy).close()}, 5)
    for name, median_ms in medians_ms.items():
        print(f"{name:26}{median_ms:8.1f} ms")
    print(f"warm command / unsandboxed: {medians_ms['warm command'] / medians_ms['unsandboxed']:.2f}")


if __name__ == "__main__":
    main()
