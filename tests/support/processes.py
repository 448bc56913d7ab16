"""Inspection of the host's process tree. Linux only."""

import os
from pathlib import Path


def list_descendants(ancestor_pid):
    """Return the PIDs of the live descendants of `ancestor_pid`, each before its children."""
    children_by_parent = {}
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc")))):
        try:
            state, parent_pid = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[:2]
        except (OSError, ValueError):
            continue
        if state != b"Z":
            children_by_parent.setdefault(int(parent_pid), []).append(pid)
    pids = [ancestor_pid]
    for pid in pids:
        pids += children_by_parent.get(pid, [])
    return pids[1:]
