"""The messages between the client and the monitor.

The monitor also has a socket to the runner. On that socket the runner reports that it has loaded its
modules, the monitor replies with a `RestrictionSpec`, and `overlay_refresh.py` defines all later messages.
"""

from __future__ import annotations

import sys

assert sys.platform == "linux"

from stockade.backends.linux.plan.kernel_features import LANDLOCK_BUILDER, KernelFeatures
from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from stockade.backends.posix.channel import Channel

# The client first sends a `BuildRequest`. Before a command, it sends one of these bytes if the sandbox may
# be stale. The forced request makes the monitor repair even if inotify has reported no change.
REPAIR_REQUEST, FORCED_REPAIR_REQUEST = b"?", b"!"

# The monitor sends (message type, payload) pairs with these types.
MAP_IDS = "map ids"  # The client writes the UID and GID maps, and replies with an error message or None.
READY = "ready"
UNAVAILABLE = "unavailable"
CONCURRENT_MODIFICATION = "concurrent modification"
FAILED = "failed"  # The build or a later repair failed.
REPAIR_RESULT = "repair result"  # The payload is False if the sandbox must be rebuilt.
CLOSED = "closed"  # All processes have exited, and the placeholders are removed.
STORAGE_REMOVED = "storage removed"  # The private storage is removed too.


class BuilderUnavailableError(Exception):
    """The host does not support this builder. A weaker builder may work."""


class ConcurrentModificationError(Exception):
    """The host changed a protected or hidden path during the build. A retry may succeed."""


class BuildRequest(Record):
    """The sandbox to build.

    The rules and bind mounts stay serialized, so that the monitor can start before it imports their classes.
    """

    builder_name: str
    bubblewrap_path: str  # Empty for the other builders.
    kernel_features: KernelFeatures
    has_network_namespace: bool
    is_traced: bool
    is_one_shot: bool  # Whether the monitor is a fork of the CLI.
    start_time: float  # The value of `time.time()` before the rules were resolved.
    serialized_rules: tuple[Any, ...]
    serialized_bind_mounts: list[dict[str, Any]]

    @property
    def needs_supervisor(self) -> bool:
        """Whether the runner needs a second thread, to trace system calls or to broker connect()."""
        return self.is_traced or (
            self.builder_name != LANDLOCK_BUILDER and not self.kernel_features.can_restrict_unix_sockets
        )

    def serialize(self) -> dict[str, Any]:
        return self.as_dict() | {"kernel_features": self.kernel_features.as_dict()}

    @classmethod
    def deserialize(cls, fields: dict[str, Any]) -> BuildRequest:
        return cls(**fields).replace(kernel_features=KernelFeatures(**fields["kernel_features"]))


class SandboxChannels(Record):
    """One end of each socket that connects the client to the monitor or to the runner."""

    control: Channel  # Connects to the monitor.
    requests: Channel  # Connects to the runner, which starts and signals commands.
    socket_requests: Channel  # Connects to the runner, which creates sockets in its network namespace.

    @property
    def fds(self) -> tuple[int, int, int]:
        return self.control.fd, self.requests.fd, self.socket_requests.fd

    def close(self) -> None:
        for channel in (self.control, self.requests, self.socket_requests):
            channel.close()
