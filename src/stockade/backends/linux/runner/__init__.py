"""The runner: the sandbox's first process. It restricts itself once, and every command inherits the result.

`main.py` is the entry point, and `restrict_self.py` applies the monitor's `RestrictionSpec`.
`seccomp_supervisor.py` handles the seccomp filter's notifications, through `connect_broker.py` for connect()
and `syscall_tracer.py` for `--trace`. `seccomp_target.py` reads the arguments of the blocked thread.
"""
