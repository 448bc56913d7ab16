"""Assigns the proxy's denials to commands, in the client process."""

from __future__ import annotations

from stockade.common.lowlevel import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.denials.model import Denial

MAX_DENIALS_PER_COMMAND = 256  # Denials with the same target and rule count once.
MAX_REGISTERED_COMMANDS = 1024


class CommandId(int):
    """A command ID that also stores the command's denials, so they are freed with its last reference."""

    denials: dict[tuple[str, str], Denial]


class DenialLog:
    def __init__(self) -> None:
        self._lock = allocate_lock()
        self._last_command_id = 0
        self._commands: dict[int | None, CommandId] = {}

    def register_command(self) -> CommandId:
        """Return a new ID. Above `MAX_REGISTERED_COMMANDS`, also unregister the oldest command."""
        with self._lock:
            self._last_command_id += 1
            command_id = CommandId(self._last_command_id)
            command_id.denials = {}
            self._commands[command_id] = command_id
            if len(self._commands) > MAX_REGISTERED_COMMANDS:
                del self._commands[next(iter(self._commands))]
            return command_id

    def add_denial(self, command_id: int | None, denial: Denial) -> None:
        """Add `denial` to the command `command_id`, or to every command if that ID is not registered.

        A request without a registered ID may come from a daemon, which can act for any running command.
        """
        with self._lock:
            commands = self._commands
            for command in [commands[command_id]] if command_id in commands else commands.values():
                if len(command.denials) < MAX_DENIALS_PER_COMMAND:
                    command.denials.setdefault((denial.target, denial.rule), denial)

    def get_denials(self, command_id: int) -> list[Denial]:
        assert isinstance(command_id, CommandId)
        with self._lock:
            return list(command_id.denials.values())

    def unregister_command(self, command_id: int) -> None:
        with self._lock:
            self._commands.pop(command_id, None)
