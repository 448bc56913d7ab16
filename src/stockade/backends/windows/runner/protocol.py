"""The Windows additions to `runner_protocol`, for the client and the runner.

The client creates every pipe and job object, duplicates the handles into the runner, and waits for each
process itself. Each request therefore has exactly one reply, except RESIZE, which has none.
"""

from stockade.backends import runner_protocol

# The first request, sent once. It carries the arguments of `RestrictedProcessLauncher`, the arguments of
# `main._release_resources`, and the handle of the debug log's pipe or None.
CONFINE = 16
PROBE = 17  # Carries the name of a function in `probes.py`, and its arguments.
RESULT = runner_protocol.EXITED  # The reply to CONFINE and PROBE. Its value is 0 or a Windows error.

ERROR_ACCESS_DENIED = 5
ERROR_INVALID_DATA = 13
ERROR_BAD_ARGUMENTS = 160  # The runner's reply for arguments that cannot be quoted safely for cmd.exe.
ERROR_DIRECTORY = 267
WSAEACCES = 10013
