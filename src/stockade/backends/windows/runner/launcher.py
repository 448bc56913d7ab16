"""Creates the restricted token and starts each command under it, in the runner."""

from __future__ import annotations

import os
import sys

assert sys.platform == "win32"

import _winapi

from stockade.backends.windows.command import command_line
from stockade.backends.windows.runner import protocol
from stockade.backends.windows.win32 import console, files, processes, security
from stockade.backends.windows.win32.api import ERROR_FILE_NOT_FOUND, Handle
from stockade.common.lowlevel import allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


class RestrictedProcessLauncher:
    def __init__(
        self,
        restricting_sids: Sequence[str],
        should_disable_logon_sid: bool,
        descriptor: bytes,
        desktop_path: str,
    ) -> None:
        """Create the token. The first three arguments are the encoded fields of a `RestrictedTokenSpec`."""
        with security.open_current_token(security.TOKEN_ALL_ACCESS) as runner_token:
            logon_sids = security.get_logon_sids(runner_token)
            self.restricting_sids = [*restricting_sids, *logon_sids]
            self.deny_only_sids = logon_sids if should_disable_logon_sid else []
            self.token = security.create_restricted_token(
                runner_token, self.restricting_sids, self.deny_only_sids
            )
        # The new token has the runner's DACL and default DACL, which would deny a command access to its own
        # token and to the pipes that it creates.
        security.set_default_dacl(self.token, descriptor)
        security.write_descriptor(self.token, descriptor)
        self.breaks_away_from_job = False
        self.cmd_path = os.path.join(files.get_system_directory(), "cmd.exe")
        self._descriptor, self._desktop_path = descriptor, desktop_path
        self._environment_block, self._search_path, self._extensions = b"", "", ""
        self._last_process = Handle()
        self._pseudoconsoles: dict[int, int] = {}  # The keys are command IDs.
        self._pseudoconsoles_lock = allocate_lock()

    def start_command(
        self,
        command_id: int,
        args: Sequence[str] | str,
        executable: str | None,
        shell: bool,
        cwd: str,
        encoded_env: tuple[bytes, str, str] | None,
        jobs: Sequence[int],
        std_handles: Sequence[int],
        pseudoconsole_spec: tuple[int, int, int] | None,
    ) -> int:
        """Start a command and return its PID. Close `jobs` and `std_handles`, even on failure.

        `encoded_env` is the environment block, PATH and PATHEXT, or None to reuse those of the previous
        command. `pseudoconsole_spec` is the rows, columns and flags of a pseudoconsole to create;
        `std_handles` is then its input and output pipe.
        """
        # The open handle has prevented reuse of the previous PID until the client called `OpenProcess`.
        self._last_process.close()
        pseudoconsole = None
        try:
            if encoded_env:
                self._environment_block, self._search_path, self._extensions = encoded_env
            invocation = self._resolve_invocation(args, executable, shell, cwd)
            if pseudoconsole_spec:
                rows, columns, flags = pseudoconsole_spec
                pseudoconsole = console.create_pseudoconsole(
                    rows, columns, std_handles[0], std_handles[1], flags
                )
            self._last_process, pid = self.create_process(
                *invocation,
                self._environment_block,
                cwd,
                jobs,
                std_handles=() if pseudoconsole_spec else std_handles,
                pseudoconsole=pseudoconsole,
            )
        except BaseException:
            # `ClosePseudoConsole` can block until the client reads, and the client is waiting for the reply.
            if pseudoconsole:
                start_new_thread(console.kernel32.ClosePseudoConsole, (pseudoconsole,))
            raise
        finally:
            processes.close_handles(*{*jobs, *std_handles})
        if pseudoconsole:
            self._pseudoconsoles[command_id] = pseudoconsole
            process = processes.duplicate_handle(self._last_process.value or 0)
            start_new_thread(self._close_pseudoconsole_on_exit, (command_id, process))
        return pid

    def create_process(
        self,
        program_path: str,
        process_command_line: str,
        environment_block: bytes,
        cwd: str,
        jobs: Sequence[int],
        *,
        std_handles: Sequence[int] = (),
        pseudoconsole: int | None = None,
        flags: int = 0,
    ) -> tuple[Handle, int]:
        """Call `processes.create_process` with the restricted token and the private desktop."""
        return processes.create_process(
            program_path,
            process_command_line,
            environment_block,
            cwd,
            token=self.token,
            descriptor=self._descriptor,
            desktop=self._desktop_path,
            std_handles=std_handles,
            pseudoconsole=pseudoconsole,
            jobs=jobs,
            flags=flags | (processes.CREATE_BREAKAWAY_FROM_JOB if self.breaks_away_from_job else 0),
        )

    def resize_pseudoconsole(self, command_id: int, rows: int, columns: int) -> None:
        with self._pseudoconsoles_lock:
            if command_id in self._pseudoconsoles:
                console.resize_pseudoconsole(self._pseudoconsoles[command_id], rows, columns)

    def _resolve_invocation(
        self, args: Sequence[str] | str, executable: str | None, shell: bool, cwd: str
    ) -> tuple[str, str]:
        """Return the executable to start and its command line.

        The lookup uses the restricted token, since accessing a UNC path contacts its server, and that
        connection must come from inside the sandbox.
        """
        program_name = executable or (self.cmd_path if shell else command_line.get_program_name(args))
        with security.Impersonation(self.token):
            if not os.path.isdir(cwd):
                raise OSError(0, "no such directory", cwd, protocol.ERROR_DIRECTORY)
            program_path = command_line.find_program(
                program_name, cwd, self._search_path, self._extensions, os.path.isfile
            )
        if program_path is None:
            raise OSError(0, "no such program", program_name, ERROR_FILE_NOT_FOUND)
        if shell:
            return program_path, command_line.build_shell_command_line(args, program_path)
        return command_line.build_program_invocation(args, program_path, self.cmd_path)

    def _close_pseudoconsole_on_exit(self, command_id: int, process: int) -> None:
        _winapi.WaitForSingleObject(process, _winapi.INFINITE)
        with self._pseudoconsoles_lock:
            pseudoconsole = self._pseudoconsoles.pop(command_id)
        # Only this call makes the pseudoconsole write its final output and close its output pipe.
        console.kernel32.ClosePseudoConsole(pseudoconsole)
        _winapi.CloseHandle(process)
