"""The steps of one `run` call, including an approved rerun. `Sandbox` and `AsyncSandbox` share them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from subprocess import PIPE, CalledProcessError, TimeoutExpired
from typing import Unpack

from stockade.denials.model import Grant
from stockade.policy.model import Policy
from stockade.sandbox.process import Process
from stockade.sandbox.result import Result
from stockade.sandbox.spawn_options import Arguments, SpawnOptions, SpawnRequest

ApprovalResponse = bool | Sequence[Grant] | None


class RunOptions(SpawnOptions, total=False):
    """The keywords of `Sandbox.run`."""

    input: str | bytes | None
    capture_output: bool
    timeout: float | None
    check: bool


class RunCall:
    """The validated arguments of one `run` call. The caller starts `request`, once or twice."""

    def __init__(
        self,
        args: Arguments,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        timeout: float | None = None,
        check: bool = False,
        **options: Unpack[SpawnOptions],
    ) -> None:
        if input is not None:
            if options.get("stdin") is not None:
                raise ValueError("stdin and input arguments may not both be used.")
            options["stdin"] = PIPE
        if capture_output:
            if options.get("stdout") is not None or options.get("stderr") is not None:
                raise ValueError("stdout and stderr arguments may not be used with capture_output.")
            options["stdout"] = options["stderr"] = PIPE
        self.request = SpawnRequest(args, timeout, "lines", **options)
        self._input = input
        self._timeout_seconds = timeout
        self._should_check_status = check
        self._stdin_offset: int | None = None

    def save_stdin_offset(self) -> None:
        """Record the offset of a regular file on stdin, so that a rerun can read the same input."""
        if (stdin_fd := self.request.command.stdin) >= 0 and os.path.isfile(stdin_fd):
            self._stdin_offset = os.lseek(stdin_fd, 0, os.SEEK_CUR)

    def restore_stdin_offset(self) -> None:
        if self._stdin_offset is not None:
            os.lseek(self.request.command.stdin, self._stdin_offset, os.SEEK_SET)

    def collect_result(self, process: Process) -> Result:
        """Send the input to `process` and wait for its exit. Kill it on any exception, such as a timeout."""
        try:
            stdout, stderr = process.communicate(self._input, self._timeout_seconds)
        except BaseException as error:
            process.kill()
            if isinstance(error, TimeoutExpired):
                process.wait()
                error.denials = process.denials  # type: ignore[attr-defined]
            raise
        finally:
            process._release_streams()
        assert process.returncode is not None
        return Result(
            process.args,
            process.returncode,
            stdout,
            stderr,
            process.denials,
            process.truncated,
            process.duration,
        )

    def check_result(self, result: Result) -> Result:
        """Return `result`, or raise `CalledProcessError` if `check` is true and the command failed."""
        if self._should_check_status and result.returncode:
            error = CalledProcessError(result.returncode, result.args, result.stdout, result.stderr)
            error.denials = result.denials  # type: ignore[attr-defined]
            for denial in result.denials:
                error.add_note(f"stockade: {denial}")
            raise error
        return result


def needs_approval(result: Result) -> bool:
    """Return whether the command failed with at least one denial that a grant would prevent."""
    return bool(result.returncode) and any(denial.grant for denial in result.denials)


def get_approved_grants(response: object, result: Result) -> list[Grant]:
    """Return the grants of `result` that an approver's `response` accepts.

    Only `True` or a collection of those grants approves anything. An invalid response raises `TypeError`.
    """
    offered_grants = list(dict.fromkeys(denial.grant for denial in result.denials if denial.grant))
    if response is True:
        return offered_grants
    if response is None or response is False:
        return []
    if isinstance(response, list | tuple | set) and all(grant in offered_grants for grant in response):
        return list(response)
    raise TypeError(f"an approver returns True, False or a subset of the denials' grants, got {response!r}")


def apply_grants(policy: Policy, grants: Sequence[Grant]) -> Policy:
    """Return the policy of a second sandbox: `policy` with `grants` added."""
    for grant in grants:
        policy = policy.extend(**{grant.field: grant.value if grant.field == "git" else [grant.value]})
    return policy.replace(publish=())  # The first sandbox still listens on the published ports.
