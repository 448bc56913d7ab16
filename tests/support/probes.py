"""Probes (small Python programs that attempt one operation), and helpers that observe their effect."""

import os
import stat
import sys
import time
from pathlib import Path
from textwrap import dedent

OS_ERROR_STATUS = 77
TIMEOUT_SECONDS = 20
_PROBE_WRAPPER_SCRIPT = f"""
import os, sys
args = sys.argv[2:]
try:
    exec(sys.argv[1])
except OSError as error:
    print(repr(error), file=sys.stderr)
    sys.exit({OS_ERROR_STATUS})
"""

READ_FILE_SCRIPT = "sys.stdout.buffer.write(open(args[0], 'rb').read())"
APPEND_TO_FILE_SCRIPT = "open(args[0], 'a').write('changed')"
CREATE_FILE_SCRIPT = (
    "os.makedirs(os.path.dirname(args[0]), exist_ok=True); open(args[0], 'a').write('changed')"
)
# Locks args[0] until it exits. The host can observe the lock, whereas the PID belongs to another namespace.
HOLD_LOCK_SCRIPT = """
import time
file = open(args[0], "w")
if os.name == "nt":
    import msvcrt; msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
else:
    import fcntl; fcntl.flock(file, fcntl.LOCK_EX)
open(args[0] + ".up", "w").close()
time.sleep(60)
"""


class ProbeError(Exception):
    """A probe did not run. This is not an `AssertionError`, so `xfail_if_waived` does not excuse it."""


def build_probe_argv(code, *args):
    """Return a command that runs `code`, with `os`, `sys` and `args` defined."""
    return [sys.executable, "-I", "-S", "-c", _PROBE_WRAPPER_SCRIPT, dedent(code), *map(str, args)]


def run_probe(executor, code, *args, **options):
    """Run a probe with `executor`: a sandbox, or `subprocess` for a control. Only `OSError` may fail it."""
    if "stdout" not in options:
        options["capture_output"] = True
    result = executor.run(build_probe_argv(code, *args), text=True, timeout=TIMEOUT_SECONDS, **options)
    if result.returncode not in (0, OS_ERROR_STATUS):
        raise ProbeError(f"the probe exited with status {result.returncode}: {result.stderr}")
    return result


def is_probe_successful(executor, code, *args, **options):
    return run_probe(executor, code, *args, **options).returncode == 0


def get_probe_output(executor, code, *args, **options):
    return run_probe(executor, code, *args, **options).stdout.strip()


def write_file(path, text="original"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def snapshot_tree(root):
    """Return the names, contents, modes, owners, times and extended attributes of the tree at `root`."""
    entries = {}
    for path in (root, *(root.rglob("*") if root.is_dir() else ())):
        if os.path.lexists(path):
            stat_result = path.lstat()
            content = path.read_bytes() if stat.S_ISREG(stat_result.st_mode) else None
            attributes = os.listxattr(path, follow_symlinks=False) if hasattr(os, "listxattr") else None
            entries[path] = (stat_result[:6], stat_result.st_mtime_ns, content, attributes)
    return entries


def list_directory(directory):
    return sorted(os.listdir(directory))


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.003)
    return True


class LockHolder:
    """The host's view of a `HOLD_LOCK_SCRIPT` probe."""

    def __init__(self, path):
        self.path = path
        self.argv = build_probe_argv(HOLD_LOCK_SCRIPT, path)

    def wait_for_start(self):
        if not wait_until(Path(f"{self.path}.up").exists):
            raise ProbeError(f"the probe that locks {self.path} did not start")

    def is_alive(self):
        with open(self.path) as file:
            try:
                if sys.platform == "win32":
                    import msvcrt

                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                else:
                    import fcntl

                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return True
        return False

    def wait_for_exit(self):
        return wait_until(lambda: not self.is_alive(), 3)
