"""`stockade run`: runs one command in a new sandbox."""

from __future__ import annotations

import errno
import sys
import time

from stockade.backends.interface import BackendOptions, Command
from stockade.cli.argument_parser import Option, Subcommand, UsageError, build_policy
from stockade.cli.output import FAILURE_STATUS, print_error
from stockade.cli.signals import SignalForwarder
from stockade.sandbox.lifecycle import SandboxLifecycle, open_closed_standard_streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stockade.denials.model import Denial
    from stockade.sandbox.lifecycle import RunningCommand

_TIMEOUT_STATUS, _CANNOT_EXECUTE_STATUS, _NOT_FOUND_STATUS = 124, 126, 127

SUBCOMMAND = Subcommand(
    summary="run a command in a sandbox",
    operands="[--] COMMAND [ARG...]",
    options=(
        Option("--timeout", "timeout", "SECONDS", "kill the command and its descendants after SECONDS"),
        Option("--report", "report", "FILE", "write the status, duration, denials and waived gaps as JSON"),
        Option("--trace", "trace", "", "trace system calls to list each denial and its grant (Linux)"),
    ),
    notes="The exit status is the command's (128+N for signal N), or 124 on a timeout, 125 if Stockade "
    "fails or rejects the request, 126 if the command cannot be executed and 127 if it is not found.",
    examples=(
        "stockade run -- pytest -q",
        "stockade run --allow-host @pypi -- pip install -r requirements.txt",
        "stockade run --git commit -- git commit -am 'Fix the parser'",
        "stockade run --mode read-only --hide '**/.env' -- bash",
    ),
)


def main(parsed_options: dict[str, Any], argv: list[str]) -> int:
    if not argv:
        raise UsageError("no command to run; try `stockade run -- pytest`")
    timeout_seconds = _parse_timeout(parsed_options["timeout"]) if "timeout" in parsed_options else None
    is_traced = "trace" in parsed_options
    open_closed_standard_streams()
    policy = build_policy(parsed_options)
    report_writer = None
    if "report" in parsed_options:
        from stockade.cli.report import ReportWriter

        report_writer = ReportWriter(parsed_options["report"], policy)
    lifecycle = SandboxLifecycle(policy, BackendOptions(is_one_shot=True, is_traced=is_traced))
    start_time = time.monotonic()
    signal_forwarder = SignalForwarder()
    status = FAILURE_STATUS
    denials: list[Denial] = []
    try:
        status, denials = _run_command(
            lifecycle,
            Command(argv, timeout=timeout_seconds, terminal_input="keys"),
            signal_forwarder,
            should_scan_output=report_writer is not None and not is_traced,
        )
    finally:
        duration_seconds = time.monotonic() - start_time
        lifecycle.close()
        # With status 0, `stockade run git commit && git push` would continue without the rejected commit.
        if lifecycle.has_rejected_git_changes:
            status = status or FAILURE_STATUS
        if report_writer:  # Also after an exception, or a report that the command forged would remain.
            report_writer.write(status, duration_seconds, denials, lifecycle.waived)
    if denials:
        from stockade.cli.report import print_denials

        print_denials(denials, is_traced=is_traced)
    signal_forwarder.reraise_interrupt(status)
    return status


def _run_command(
    lifecycle: SandboxLifecycle,
    command: Command,
    signal_forwarder: SignalForwarder,
    *,
    should_scan_output: bool,
) -> tuple[int, list[Denial]]:
    """Run `command`, and return the exit status for this process and the command's denials."""
    if should_scan_output:
        from stockade.cli.report import OutputTee

        tee = OutputTee()
        command = command.replace(stdout=tee.stdout, stderr=tee.stderr)
    try:
        running_command = _start_command(lifecycle, command)
    except FileNotFoundError as error:
        return print_error(f"{error.filename}: not found; check the name and PATH", _NOT_FOUND_STATUS), []
    except OSError as error:
        return print_error(
            f"{error.filename or command.args[0]}: {error.strerror}", _CANNOT_EXECUTE_STATUS
        ), []
    child = running_command.child
    try:
        signal_forwarder.attach_child(child)
        running_command.preload_git_import()
        if should_scan_output:
            returncode = child.communicate(b"", *tee.sinks, command.timeout)
        else:
            returncode = child.wait(command.timeout)
        if returncode is None:
            child.kill()
            child.wait(None)
    finally:
        child.release_streams()
    denials = running_command.finish(returncode, tee.get_output_tails() if should_scan_output else ())
    if returncode is None:
        return print_error(f"timed out after {command.timeout:g} seconds", _TIMEOUT_STATUS), denials
    return (128 - returncode if returncode < 0 else returncode), denials


def _start_command(lifecycle: SandboxLifecycle, command: Command) -> RunningCommand:
    try:
        return lifecycle.start_command(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC or sys.platform == "win32":
            raise
    # execve() rejects a script without a #! line. Run it with the shell, as `env` and `timeout` do.
    return _start_command(
        lifecycle, command.replace(args=["/bin/sh", "-c", 'exec "$@"', "sh", *command.args])
    )


def _parse_timeout(text: str) -> float:
    try:
        if 0 < (timeout_seconds := float(text)) < 1e9:
            return timeout_seconds
    except ValueError:
        pass
    raise UsageError(f"--timeout must be a number of seconds greater than 0 and less than 1e9, got {text!r}")
