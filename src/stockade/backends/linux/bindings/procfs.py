"""Readers of /proc/PID for the monitor and the runner. Any process can exit between two reads."""

import os

# Indexes into the result of `read_stat_fields`.
_STATE_INDEX, _THREAD_COUNT_INDEX = 0, 17


def list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read_stat_fields(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state onward, or no fields if `pid` does not exist."""
    return read_process_file(pid, "stat").rpartition(b") ")[2].split()


def read_process_file(pid: int, name: str) -> bytes:
    """Return the first 4096 bytes of /proc/`pid`/`name`, or no bytes if the file cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def is_process_alive(pid: int) -> bool:
    fields = read_stat_fields(pid)
    # A process whose main thread has exited is in the zombie state while its other threads still run.
    return bool(fields) and (fields[_STATE_INDEX] not in b"ZX" or fields[_THREAD_COUNT_INDEX] != b"1")
