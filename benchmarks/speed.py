"""Compare each Stockade interface with other sandboxes (the peers), and print Markdown tables.

`benchmarks/run` installs the dependencies and runs this script.
"""

import argparse
import asyncio
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import nono_py
import workloads

from stockade import AsyncSandbox, Policy, Sandbox

STOCKADE_PATH = str(Path(sys.executable).with_name("stockade"))
TRUE_ARGV = ["true"]
# The environment variables that select each Linux configuration.
LINUX_CONFIGURATIONS = {
    "the default": {},
    "Landlock ABI 4 (Linux 6.8), connections brokered": {"STOCKADE_LANDLOCK_ABI": "4"},
    "bubblewrap": {"STOCKADE_LINUX_BUILDER": "bubblewrap"},
    "no user namespaces": {"STOCKADE_LINUX_BUILDER": "no namespaces"},
}
WAIVED_GAPS = ["writes", "protected", "secrets", "processes"]
WORKLOAD_SCRIPTS = {
    "read 100,000 files": "find . -name '*.txt' -print0 | xargs -0 cat",
    "create and delete 10,000 files": "cp -r 0 copy && rm -r copy",
    "start 1,000 processes": "for i in $(seq 1000); do /bin/true; done",
    "pipe 1 GB": "head -c 1G /dev/zero | cat > /dev/null",
}


def measure_medians_ms(actions, round_count, burst_size=1, burst_delay_seconds=0.0, call_delay_seconds=0.0):
    """Return the median time of each of `actions`, by name.

    Each round calls each action `burst_size` times. The order is shuffled, so that drift affects all
    actions equally. An additional first round is a warm-up.
    """
    samples = {name: [] for name in actions}
    names, rng = list(actions), random.Random(0)
    for _ in range(round_count + 1):
        rng.shuffle(names)
        for name in names:
            time.sleep(burst_delay_seconds)  # Excludes the previous action's background cleanup.
            for _ in range(burst_size):
                if call_delay_seconds:
                    time.sleep(call_delay_seconds)
                start_time = time.perf_counter()
                actions[name]()
                samples[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(durations[burst_size:]) * 1000 for name, durations in samples.items()}


def build_process_action(workspace, *argv, extra_env=None):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    return lambda: subprocess.run(
        argv, cwd=workspace, env=os.environ | extra_env if extra_env else None, **options
    )


def build_cold_start_actions(workspace, peers_directory):
    node_modules = peers_directory / "node_modules"
    native_codex_path = next(node_modules.glob("@openai/codex-*/vendor/*/bin/codex"))
    codex_args = ("sandbox", "-P", ":workspace", "--", *TRUE_ARGV)
    srt_args = ("-s", peers_directory / "srt.json", "--", *TRUE_ARGV)
    config_args = ("--config", Path.home() / "stockade.toml")

    def build_action(*argv):
        return build_process_action(workspace, *argv)

    def run_in_new_sandbox():
        with Sandbox(Policy(workspace)) as sandbox:
            sandbox.run(TRUE_ARGV, check=True)

    return {
        "`python -c pass`": build_action(sys.executable, "-c", "pass"),
        "**`stockade run`**": build_action(STOCKADE_PATH, "run", "--", *TRUE_ARGV),
        "**`stockade run`, with a config file**": build_action(
            STOCKADE_PATH, "run", *config_args, "--", *TRUE_ARGV
        ),
        "**cold `Sandbox`: open, run, close**": run_in_new_sandbox,
        "`codex sandbox`, native binary": build_action(native_codex_path, *codex_args),
        "`codex sandbox`, from npm": build_action(node_modules / ".bin/codex", *codex_args),
        "`srt`": build_action(node_modules / ".bin/srt", *srt_args),
        "**`stockade explain`**": build_action(STOCKADE_PATH, "explain", "README.md"),
        "**`stockade doctor`**": build_action(STOCKADE_PATH, "doctor"),
    }


def build_warm_actions(workspace, exit_stack):
    sandbox = exit_stack.enter_context(Sandbox(Policy(workspace)))
    asyncio_runner = exit_stack.enter_context(asyncio.Runner())
    async_sandbox = asyncio_runner.run(AsyncSandbox(Policy(workspace)).__aenter__())
    exit_stack.callback(lambda: asyncio_runner.run(async_sandbox.close()))
    run_until_complete = asyncio_runner.get_loop().run_until_complete
    capabilities = nono_py.CapabilitySet()
    capabilities.allow_path("/usr", nono_py.AccessMode.READ)
    capabilities.allow_path(str(workspace), nono_py.AccessMode.READ_WRITE)
    capabilities.block_network()

    def run_with_nono():
        assert nono_py.sandboxed_exec(capabilities, ["/usr/bin/true"], cwd=str(workspace)).exit_code == 0

    async def run_with_asyncio():
        await (await asyncio.create_subprocess_exec(*TRUE_ARGV)).wait()

    return {
        "`subprocess.run`": lambda: subprocess.run(TRUE_ARGV, check=True),
        "**`Sandbox.run`**": lambda: sandbox.run(TRUE_ARGV, check=True),
        "`subprocess.run`, captured": lambda: subprocess.run(TRUE_ARGV, capture_output=True, check=True),
        "**`Sandbox.run`, captured**": lambda: sandbox.run(TRUE_ARGV, capture_output=True, check=True),
        "nono-py, captured": run_with_nono,
        "**`Sandbox.spawn` and `wait`**": lambda: sandbox.spawn(TRUE_ARGV).wait(),
        "**`Sandbox.run`, with a pty**": lambda: sandbox.run(TRUE_ARGV, pty=True, check=True),
        "`asyncio.create_subprocess_exec`": lambda: run_until_complete(run_with_asyncio()),
        "**`AsyncSandbox.run`**": lambda: run_until_complete(async_sandbox.run(TRUE_ARGV, check=True)),
    }


def measure_linux_configurations(workspace, round_count):
    argv = [STOCKADE_PATH, "run", *(arg for gap in WAIVED_GAPS for arg in ("--waive", gap)), *TRUE_ARGV]
    warm_actions, cli_actions = {}, {}
    with ExitStack() as exit_stack:
        for name, env in LINUX_CONFIGURATIONS.items():
            os.environ.update(env)
            sandbox = exit_stack.enter_context(Sandbox(Policy(workspace, waive=WAIVED_GAPS)))
            for variable in env:
                del os.environ[variable]
            warm_actions[name] = lambda sandbox=sandbox: sandbox.run(TRUE_ARGV)
            cli_actions[name] = build_process_action(workspace, *argv, extra_env=env)
        warm_ms = measure_medians_ms(warm_actions, round_count, burst_size=25)
    cli_ms = measure_medians_ms(cli_actions, round_count, burst_delay_seconds=0.05)
    return {"`stockade run`": cli_ms, "`Sandbox.run`": warm_ms}


def measure_workloads(workspace, round_count):
    columns = {"outside": {}, "inside": {}, "inside / outside": {}}
    with Sandbox(Policy(workspace)) as sandbox:
        for name, script in WORKLOAD_SCRIPTS.items():
            run_functions = {"outside": subprocess.run, "inside": sandbox.run}
            actions = {
                location: lambda run=run, script=script: run(script, shell=True, cwd=workspace, check=True)
                for location, run in run_functions.items()
            }
            row = measure_medians_ms(actions, round_count)
            row["inside / outside"] = row["inside"] / row["outside"]
            for column_name, value in row.items():
                columns[column_name][name] = value
    return columns


def measure_idle_sandbox(workspace):
    """Return the monitor's and runner's resident megabytes, and their CPU milliseconds in 5 seconds."""

    def list_child_pids(pid):
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    def sum_proc_field(file_name, field_index):
        return sum(int(Path(f"/proc/{pid}/{file_name}").read_text().split()[field_index]) for pid in pids)

    time.sleep(0.5)
    with Sandbox(Policy(workspace)) as sandbox:
        sandbox.run(TRUE_ARGV)
        pids = [monitor_pid := list_child_pids(os.getpid())[-1], *list_child_pids(monitor_pid)]
        time.sleep(0.5)
        initial_cpu_ns = sum_proc_field("schedstat", 0)
        time.sleep(5)
        resident_bytes = sum_proc_field("statm", 1) * os.sysconf("SC_PAGESIZE")
        return resident_bytes / 1e6, (sum_proc_field("schedstat", 0) - initial_cpu_ns) / 1e6


def print_table(title, columns):
    """Print a Markdown table. `columns` maps each column's name to its values by row name."""
    print(f"| {title} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for row_name in next(iter(columns.values())):
        values = (column[row_name] for column in columns.values())
        print(f"| {row_name} | {' | '.join(f'{value:.{0 if value >= 10 else 2}f}' for value in values)} |")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the cache directory for the peers and the workspaces")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--only", nargs="+", default=list(workloads.WORKSPACE_CREATORS), help="workspace names"
    )
    parser.add_argument("--chart", type=Path, help="the path of the SVG chart to write")
    options = parser.parse_args()
    peers_directory = workloads.ensure_directory(options.directory / "peers", workloads.install_peers)
    workspaces = {
        name: workloads.ensure_directory(
            options.directory / name.replace(" ", "-"), workloads.WORKSPACE_CREATORS[name]
        )
        for name in options.only
    }
    os.environ["HOME"] = str(workloads.ensure_directory(options.directory / "home", workloads.create_home))
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(shutil.which("node")), "/usr/bin", "/bin"])
    os.sync()

    cold_ms, warm_ms, paced_ms = {}, {}, {}
    for name, workspace in workspaces.items():
        actions = build_cold_start_actions(workspace, peers_directory)
        cold_ms[name] = measure_medians_ms(actions, options.rounds, burst_delay_seconds=0.05)
    print_table("Cold start, ms", cold_ms)
    for name, workspace in workspaces.items():
        with ExitStack() as exit_stack:
            actions = build_warm_actions(workspace, exit_stack)
            warm_ms[name] = measure_medians_ms(actions, options.rounds, burst_size=50)
            paced_ms[name] = measure_medians_ms(
                actions, options.rounds * 4, burst_size=5, call_delay_seconds=0.003
            )
    print_table("Warm, back to back, ms", warm_ms)
    print_table("Warm, 3 ms apart, ms", paced_ms)
    first_workspace = next(iter(workspaces.values()))
    print_table("Linux configurations, ms", measure_linux_configurations(first_workspace, options.rounds))
    if large_workspace := workspaces.get("100,000 files"):
        print_table("Workloads, ms", measure_workloads(large_workspace, options.rounds))
    resident_megabytes, cpu_ms = measure_idle_sandbox(first_workspace)
    print(
        f"An idle sandbox uses {resident_megabytes:.0f} MB, and {cpu_ms:.1f} ms of CPU time in five seconds."
    )
    if options.chart:
        import chart  # Imported last: matplotlib enlarges this process, which would slow nono-py's fork().

        chart.draw_chart({"Cold start": cold_ms["repository"], "Warm": warm_ms["repository"]}, options.chart)


if __name__ == "__main__":
    main()
