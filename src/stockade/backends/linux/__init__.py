"""The Linux backend: namespaces, mounts, Landlock and seccomp.

The modules at this level run in the client. `backend.py` selects a builder, sends a `BuildRequest` to a
monitor through `monitor_client.py`, and returns the `LinuxSandboxInstance` of `instance.py`.
`apparmor.py` implements `stockade setup`.

Each subpackage imports only the subpackages that follow it in this list:

- `monitor` is the process outside the sandbox that builds it, repairs it and cleans up.
- `runner` is the process inside the sandbox that starts each command.
- `ipc` defines the messages between the client, the monitor and the runner.
- `plan` computes the mounts and the restrictions, without system calls.
- `bindings` wraps the kernel's interfaces.
"""
