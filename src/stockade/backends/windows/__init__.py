"""The Windows backend: restricted tokens, dedicated accounts, ACLs and packet filters.

`backend` is the entry point, and `instance` builds one sandbox. Each subpackage imports only those below it:

- `setup` prepares the computer once.
- `runner_client` starts the runner process, sends it requests, and tests what its token enforces.
- `runner` is the process that starts each command under the restricted token.
- `command` handles one command: its command line, environment, standard streams and process.
- `filesystem` writes ACEs to files, and keeps the journal from which they can be removed.
- `installation` reads the record that setup stores, and selects the account that commands run as.
- `win32` contains the ctypes bindings.
- `plan` computes the ACEs, the token and the network filters. It makes no system call.

Stockade never imports `shim`. That directory is on the PYTHONPATH of each command.
"""
