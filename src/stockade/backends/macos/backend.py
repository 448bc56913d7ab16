"""The entry point of the macOS backend, in the client. It rejects options that Seatbelt cannot enforce."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from stockade.backends.interface import Backend, BackendOptions, SandboxInstance
from stockade.backends.macos.instance import MacSandboxInstance
from stockade.backends.macos.profile_services import TRUST_GAP, is_trust_service_waived
from stockade.backends.macos.seatbelt import Seatbelt
from stockade.common.errors import CannotEnforce, raise_for_unsupported_options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from stockade.policy.model import Policy
    from stockade.policy.rules import PathRules


class MacBackend(Backend):
    name = "macOS"

    def __init__(self, seatbelt: Seatbelt | None = None) -> None:
        try:
            self._seatbelt = seatbelt or Seatbelt()
        except (OSError, AttributeError, ValueError) as error:
            raise CannotEnforce(
                f"this system lacks a Seatbelt symbol that Stockade requires: {error}"
            ) from None

    def open(self, rules: PathRules, options: BackendOptions) -> SandboxInstance:
        _reject_unsupported_options(rules.policy, options)
        if not os.access(self._seatbelt.sandbox_exec_path, os.X_OK):
            raise CannotEnforce(
                f"{self._seatbelt.sandbox_exec_path} is missing, and no other program can confine a command"
            )
        instance = MacSandboxInstance(self._seatbelt, rules, is_one_shot=options.is_one_shot)
        if is_trust_service_waived(rules.policy):
            instance.gaps = [*instance.gaps, TRUST_GAP]
        return instance

    def setup(self, report_progress: Callable[[str], None], *, dry_run: bool, waive: Sequence[str]) -> None:
        report_progress("macOS needs no setup")

    def uninstall(self, report_progress: Callable[[str], None], *, dry_run: bool) -> None:
        report_progress("nothing to remove: on macOS, setup changes nothing")

    def get_host_details(self) -> dict[str, str]:
        uname = os.uname()
        return {"kernel": f"{uname.sysname} {uname.release} on {uname.machine}", "built with": "Seatbelt"}


def _reject_unsupported_options(policy: Policy, options: BackendOptions) -> None:
    unsupported_options = (
        (
            options.bind_mounts or policy.git == "commit",
            "--git commit",
            "Seatbelt has no bind mounts",
            "commit outside the sandbox, or use --write .git, which also makes hooks and config writable",
        ),
        (
            options.is_traced,
            "--trace",
            "tracing system calls requires disabling System Integrity Protection",
            """watch denials with: log stream --predicate 'sender == "Sandbox"'""",
        ),
        (policy.max_memory, "max_memory", "no memory limit applies to a process tree", "remove max_memory"),
        (
            policy.max_processes,
            "max_processes",
            "the only process limit, RLIMIT_NPROC, counts all processes of the user",
            "remove max_processes",
        ),
    )
    raise_for_unsupported_options("macOS", unsupported_options)
