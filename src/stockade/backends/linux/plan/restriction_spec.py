"""The restrictions that the monitor sends to the runner.

The fields are plain data, because the runner may be a new interpreter. The module is separate from
`restrictions.py` so that the runner imports no policy code.
"""

from __future__ import annotations

from stockade.common.record import Record


class RestrictionSpec(Record):
    landlock_handled_rights: int  # Denied, except where `landlock_rules` allows them.
    landlock_scopes: int
    landlock_rules: list[tuple[str, int]]  # A path, and the rights that are allowed in its subtree.
    landlock_file_rights: int  # The only rights that Landlock accepts in a rule for a non-directory.
    seccomp_program: bytes
    capability_mask: int  # The capabilities that commands keep.
    uses_connect_broker: bool  # Whether the runner performs connect() for commands.
    needs_supervisor: bool
    has_network_namespace: bool
    allowed_sockets: tuple[str, ...]
    directories_to_create: list[str]
    traced_rules: tuple[object, ...] | None  # The serialized `PathRules`, if system calls are traced.
    has_overlays: bool = False
    max_open_files: int = 1024  # The client's soft RLIMIT_NOFILE. The monitor has raised its own.
    max_processes: int | None = None  # RLIMIT_NPROC, set only if no cgroup limits the process count.
