"""The client's side of the runner.

- `connection` starts the runner, with a logon in elevated mode, and owns its pipes.
- `client` encodes each type of request.
- `self_test` checks what the restricted token enforces before any command runs.
- `job_objects` creates the job objects of the sandbox and of each command.
- `desktop` creates the private desktop.
- `account_lock` reserves a sandbox account for one sandbox.
- `runtime_copy` creates the read-only copy of Python and Stockade that the runner executes.
"""
