"""Measure the time that tracing adds to a build, and the time to search a command's output for denials.

python benchmarks/trace.py [--rounds N]
"""

import argparse
import shutil
import statistics
import sys
import sysconfig
import tempfile
import timeit
from functools import partial
from pathlib import Path

from stockade import Policy, Sandbox
from stockade.denials.error_parser import parse_failures

C_HEADERS = "stdio stdlib string unistd fcntl errno signal pthread math time sys/stat sys/socket netinet/in"
C_FILE_COUNT = 30
PYTHON_PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "xml")
CARGO_MANIFEST = '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n'
RUST_SOURCE = 'fn main() { let mut v: Vec<_> = std::env::args().collect(); v.sort(); println!("{v:?}"); }\n'
QUOTED_PYTHON = f"'{sys.executable}'"
# A description, the required tool, the shell command, and a glob of the outputs to delete before each round.
BUILDS = (
    (f"make: {C_FILE_COUNT} small C files, mostly system headers", "gcc", "make -s -j2", "*.o"),
    ("cargo build: one small crate", "cargo", "cargo build -q --offline", "target"),
    ("python -m venv, which installs pip", sys.executable, f"{QUOTED_PYTHON} -m venv env", "env"),
    (
        "compileall: part of the standard library",
        sys.executable,
        f"{QUOTED_PYTHON} -m compileall -qf lib",
        "",
    ),
)


def create_source_files(directory):
    includes = "".join(f"#include <{name}.h>\n" for name in C_HEADERS.split())
    for index in range(C_FILE_COUNT):
        function = f'int unit{index}(char *s) {{ return printf("%zu", strlen(s) + {index}); }}\n'
        (directory / f"unit{index}.c").write_text(includes + function)
    (directory / "Makefile").write_text("CFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    (directory / "src").mkdir()
    (directory / "src/main.rs").write_text(RUST_SOURCE)
    (directory / "Cargo.toml").write_text(CARGO_MANIFEST)
    for package in PYTHON_PACKAGES:
        shutil.copytree(Path(sysconfig.get_path("stdlib"), package), directory / "lib" / package)


def measure_build_seconds(sandboxes, command, output_glob, round_count):
    """Return the median time in each sandbox. The sandboxes alternate, so that system load affects both."""
    samples = {sandbox: [] for sandbox in sandboxes}
    for _ in range(round_count):
        for sandbox in sandboxes:
            sandbox.run(f"rm -rf {output_glob}", shell=True, check=True)
            samples[sandbox].append(
                sandbox.run(command, shell=True, check=True, capture_output=True).duration
            )
    return [statistics.median(durations) for durations in samples.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    round_count = parser.parse_args().rounds
    print("| Build | Sandboxed | Traced | Added |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        create_source_files(Path(directory))
        with (
            Sandbox(Policy(directory)) as untraced_sandbox,
            Sandbox(Policy(directory), trace=True) as traced_sandbox,
        ):
            for name, tool, command, output_glob in BUILDS:
                if not shutil.which(tool):
                    print(f"| {name} | | | not run: {tool} is not installed |")
                    continue
                untraced_seconds, traced_seconds = measure_build_seconds(
                    (untraced_sandbox, traced_sandbox), command, output_glob, round_count
                )
                overhead = traced_seconds / untraced_seconds - 1
                print(
                    f"| {name} | {untraced_seconds:.2f} s | {traced_seconds:.2f} s | {overhead:+.0%} |",
                    flush=True,
                )
    print("\n| Output with no denial | Search time |\n|---|--:|")
    line = b"tests/test_parser.py::test_reads_a_file PASSED\n"
    for name, byte_count in (("one line", len(line)), ("10 KB", 10**4), ("1 GB", 10**9)):
        search_output = partial(parse_failures, [line * (byte_count // len(line))])
        print(f"| {name} | {min(timeit.repeat(search_output, number=10)) * 1e5:,.0f} \u00b5s |")


if __name__ == "__main__":
    main()
