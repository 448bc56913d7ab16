"""Commands that keep running after the tool call that started them, and their unread output."""

from __future__ import annotations

import asyncio
import codecs
import itertools
from contextlib import suppress

from mcp.server.mcpserver.exceptions import ToolError

from stockade import PIPE, STDOUT, AsyncProcess, AsyncSandbox, Denial
from stockade.integrations.command_result import DEFAULT_MAX_OUTPUT_BYTES, CommandOutcome

MAX_COMMAND_COUNT = 64
_OUTPUT_IDLE_SECONDS = 0.1  # Output that pauses for this long is considered complete.
_GRACE_PERIOD_SECONDS = 2.0  # How long a command may take to read its input, or to exit after SIGTERM.
_TERMINAL_SIZE = (40, 200)
_CTRL_D = b"\x04"


class BackgroundCommand:
    """One started command. Its output is read continuously, so that it never blocks on a full pipe."""

    def __init__(self, process: AsyncProcess, *, has_terminal: bool) -> None:
        assert process.stdin and process.stdout
        self._process = process
        self._stdin = process.stdin
        self._has_terminal = has_terminal
        self._is_input_closed = False
        self._has_partial_input_line = False
        self._drain_task: asyncio.Task[None] | None = None
        self._unread_output = bytearray()
        self._dropped_byte_count = 0  # Unread output that exceeded the size limit of `_unread_output`.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reported_denial_keys: set[tuple[str, str]] = set()
        self._activity_event = asyncio.Event()  # Set on new output, and when the command exits.
        self._output_task = asyncio.create_task(self._collect_output(process.stdout))
        self._exit_task = asyncio.create_task(self._wait_for_exit())

    @property
    def has_exited(self) -> bool:
        return self._exit_task.done()

    async def read_output(self, timeout_seconds: float) -> CommandOutcome:
        """Return the output and denials since the previous call.

        First wait until output arrives and then pauses, the command exits, or `timeout_seconds` pass.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not self.has_exited:
                    self._activity_event.clear()
                    await asyncio.wait_for(
                        self._activity_event.wait(), _OUTPUT_IDLE_SECONDS if self._unread_output else None
                    )
        returncode = self._exit_task.result() if self.has_exited else None
        data, dropped_byte_count = bytes(self._unread_output), self._dropped_byte_count
        self._unread_output.clear()
        self._dropped_byte_count = 0
        text = self._decoder.decode(data, final=self._output_task.done())
        if dropped_byte_count:
            text = f"[... {dropped_byte_count} bytes omitted ...]\n{text}"
        return CommandOutcome(
            returncode, text, "", self._collect_new_denials(data), is_truncated=bool(dropped_byte_count)
        )

    async def send_input(self, text: str, *, should_close: bool) -> None:
        if self.has_exited or self._is_input_closed:
            raise ToolError("this process has exited, or its stdin is closed; `read` returns its output")
        if self._drain_task and not self._drain_task.done():
            raise ToolError(
                "this process has not yet read the earlier input on its stdin; call `read` or `stop`"
            )
        self._stdin.write(text.encode())
        if text:
            self._has_partial_input_line = not text.endswith(("\r", "\n"))
        if should_close and self._has_terminal:
            # A pty cannot be half-closed, so Ctrl-D signals EOF. After a partial line, the first Ctrl-D only
            # flushes that line.
            self._stdin.write(_CTRL_D * 2 if self._has_partial_input_line else _CTRL_D)
            self._has_partial_input_line = False
        elif should_close:
            self._is_input_closed = True
            self._stdin.close()
        self._drain_task = asyncio.create_task(self._drain_input())
        await asyncio.wait([self._drain_task], timeout=_GRACE_PERIOD_SECONDS)

    async def stop(self) -> None:
        self._process.terminate()
        try:
            await asyncio.wait([self._exit_task], timeout=_GRACE_PERIOD_SECONDS)
        finally:
            self._process.kill()  # Even if the command has exited, its descendants may still be running.
            self._stdin.close()
        await asyncio.wait([self._exit_task])

    def _collect_new_denials(self, output: bytes) -> list[Denial]:
        denials = []
        for denial in (*self._process.denials, *self._process.denials_in(output)):
            if (key := (denial.operation, denial.target)) not in self._reported_denial_keys:
                self._reported_denial_keys.add(key)
                denials.append(denial)
        return denials

    async def _drain_input(self) -> None:
        try:
            await self._stdin.drain()
        except BrokenPipeError:
            self._is_input_closed = True

    async def _collect_output(self, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 20):
            self._unread_output += data
            if (excess_byte_count := len(self._unread_output) - DEFAULT_MAX_OUTPUT_BYTES) > 0:
                del self._unread_output[:excess_byte_count]
                self._dropped_byte_count += excess_byte_count
            self._activity_event.set()

    async def _wait_for_exit(self) -> int:
        try:
            returncode = await self._process.wait()
            # The wait for EOF has a timeout, because a background child may keep the pipe open.
            await asyncio.wait([self._output_task], timeout=_OUTPUT_IDLE_SECONDS)
            return returncode
        finally:
            self._activity_event.set()


class BackgroundCommandTable:
    """The background commands of one server, by the ID that the `start` tool returns."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._commands: dict[int, BackgroundCommand] = {}
        self._command_ids = itertools.count(1)
        self._start_lock = asyncio.Lock()

    def __getitem__(self, command_id: int) -> BackgroundCommand:
        if command_id not in self._commands:
            valid_ids = ", ".join(map(str, self._commands)) or "none"
            raise ToolError(f"there is no process {command_id}; the ids in use are: {valid_ids}")
        return self._commands[command_id]

    async def start_command(self, command_line: str, cwd: str, *, has_terminal: bool) -> int:
        """Start `command_line`, and return its ID. In a full table, it replaces the oldest exited command."""
        async with self._start_lock:
            if len(self._commands) >= MAX_COMMAND_COUNT:
                exited_id = next((key for key, command in self._commands.items() if command.has_exited), None)
                if exited_id is None:
                    raise ToolError(
                        f"the limit of {MAX_COMMAND_COUNT} running processes is reached; `stop` one"
                    )
                del self._commands[exited_id]
            process = await self._sandbox.spawn(
                command_line,
                shell=True,
                cwd=cwd,
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT,
                pty=has_terminal and _TERMINAL_SIZE,
            )
            command_id = next(self._command_ids)
            self._commands[command_id] = BackgroundCommand(process, has_terminal=has_terminal)
        return command_id

    async def stop_command(self, command_id: int) -> CommandOutcome:
        command = self[command_id]
        await command.stop()
        self._commands.pop(command_id, None)
        return await command.read_output(0)
