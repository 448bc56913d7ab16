"""One command on Windows.

- `child_process` waits for, signals and kills the command.
- `command_line` finds the program and quotes its arguments. The runner uses this module too.
- `environment` sets the variables that tools need inside the sandbox.
- `stdio` creates the standard handles, and puts the user's console into raw mode.
- `pipe_threads` copies data to and from pipes.
"""
