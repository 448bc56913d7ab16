"""Measure the time that `--git commit` adds to a commit, in an open sandbox and through the CLI.

python benchmarks/git_commit.py [--rounds N] [--only TEXT]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stockade import Policy, Sandbox

# The counts of files, additional commits (five objects each), packed refs and loose refs.
REPOSITORY_SIZES = {
    "small": (100, 10, 0, 0),
    "100,000 objects": (2_000, 20_000, 0, 0),
    "100,000 objects, 50,000 packed and 2,000 loose refs": (2_000, 20_000, 50_000, 2_000),
    "100,000 objects, all files in the index": (100_000, 10, 0, 0),
}
COMMIT_ARGV = ["sh", "-ec", "echo x >> changing; git add changing; git commit -qm change"]


def run_git(directory, *args, stdin_text=None):
    result = subprocess.run(
        ["git", *args], cwd=directory, input=stdin_text, text=True, check=True, capture_output=True
    )
    return result.stdout.strip()


def create_repository(directory, file_count, commit_count, packed_ref_count, loose_ref_count):
    def format_file_change(index, content):
        path = f"package{index // 1000}/module{index // 50}/source_file_{index}.py"
        return f"M 100644 inline {path}\ndata <<END\n{index} {content}\nEND\n"

    header = "commit refs/heads/main\ncommitter B <b@example.com> 1700000000 +0000\ndata 0\n"
    import_commands = [header, *(format_file_change(index, "first") for index in range(file_count))]
    import_commands += (
        header + format_file_change(index % file_count, index) for index in range(commit_count)
    )
    run_git(directory, "init", "-q", "-b", "main")
    for key, value in (("user.name", "B"), ("user.email", "b@example.com"), ("maintenance.auto", "false")):
        run_git(directory, "config", key, value)
    run_git(directory, "fast-import", "--quiet", stdin_text="".join(import_commands))
    run_git(directory, "reset", "-q", "--hard")
    commit_ids = run_git(directory, "rev-list", "HEAD").split()
    tag_lines = (
        f"{commit_ids[index % len(commit_ids)]} refs/tags/v{index:06}\n" for index in range(packed_ref_count)
    )
    Path(directory, ".git/packed-refs").write_text(
        f"# pack-refs with: peeled fully-peeled sorted \n{''.join(tag_lines)}"
    )
    for index in range(loose_ref_count):
        Path(directory, f".git/refs/heads/topic-{index}").write_text(f"{commit_ids[index]}\n")
    time.sleep(1)  # Git reads a file again if its mtime is not older than the index ("racy git").
    run_git(directory, "status", "--short")
    os.sync()


def measure_medians_ms(round_count, *actions):
    """Return each action's median time. The order is shuffled, so that system load affects all equally."""
    samples_ms = {action: [] for action in actions}
    rng = random.Random(0)
    for _ in range(round_count):
        for action in rng.sample(actions, len(actions)):
            action()  # Not timed: the first call must also copy the other action's commit into the sandbox.
            start_time = time.perf_counter()
            action()
            samples_ms[action].append((time.perf_counter() - start_time) * 1000)
    return [statistics.median(durations_ms) for durations_ms in samples_ms.values()]


def measure_repository(directory, round_count):
    """Return the cells of one table row, after the repository's name."""

    def build_cli_action(git_mode, *argv):
        stockade_argv = [Path(sys.executable).with_name("stockade"), "run", "--git", git_mode, "--"]
        return lambda: subprocess.run([*stockade_argv, *argv], cwd=directory, env=env, check=True)

    def commit_on_host():
        subprocess.run(COMMIT_ARGV, cwd=directory, check=True)

    # Cache the bytecode, as an installed Stockade does.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{directory}/.git/bytecode"}
    initial_commit_count = int(run_git(directory, "rev-list", "--count", "HEAD"))
    with (
        Sandbox(Policy(workspace=directory, git="commit")) as commit_sandbox,
        Sandbox(Policy(workspace=directory)) as default_sandbox,
    ):
        host_ms, sandbox_ms = measure_medians_ms(
            round_count, commit_on_host, lambda: commit_sandbox.run(COMMIT_ARGV, check=True)
        )
        true_with_flag_ms, true_without_flag_ms = measure_medians_ms(
            10 * round_count, lambda: commit_sandbox.run(["true"]), lambda: default_sandbox.run(["true"])
        )
    cli_baseline_ms, cli_ms, startup_ms = measure_medians_ms(
        round_count,
        commit_on_host,
        build_cli_action("commit", *COMMIT_ARGV),
        build_cli_action("read", "true"),
    )
    commit_count = int(run_git(directory, "rev-list", "--count", "HEAD")) - initial_commit_count
    if commit_count != 8 * round_count:
        sys.exit(f"the repository received {commit_count} commits; expected {8 * round_count}")
    return (
        f"{host_ms:.1f} | {sandbox_ms:.1f} | {sandbox_ms - host_ms:.1f} | "
        f"{true_with_flag_ms - true_without_flag_ms:.2f} | {cli_ms - cli_baseline_ms:.1f} | {startup_ms:.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", default="", help="only repositories whose description contains this text")
    options = parser.parse_args()
    print(f"Median milliseconds for `git add` and `git commit`, with {run_git('.', '--version')}.\n")
    print(
        "| Repository | Outside | In an open sandbox | Added | Added to `true` by the flag "
        "| Added by one `stockade run` | Of which start-up without the flag |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, counts in REPOSITORY_SIZES.items():
        if options.only in name:
            with tempfile.TemporaryDirectory() as directory:
                create_repository(directory, *counts)
                print(f"| {name} | {measure_repository(directory, options.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
