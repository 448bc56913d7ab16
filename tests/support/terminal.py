"""A real pseudo-terminal that runs a program, as a terminal emulator does. POSIX only."""

import os
import re
import select
import time

from support.probes import TIMEOUT_SECONDS

if os.name == "posix":
    import termios


class Terminal:
    def __init__(self, environment, rows=24, columns=80):
        self._environment = environment
        self.master, self.slave = os.openpty()
        environment.exit_stack.callback(os.close, self.slave)
        environment.exit_stack.callback(self.hang_up)
        self.resize(rows, columns)
        self.unread_output = ""

    def start(self, argv, **options):
        env = os.environ | {"TERM": "xterm", "PS1": "ready> ", "HISTFILE": ""}
        self.process = self._environment.start_host_process(
            argv, env=env, preexec_fn=lambda: os.login_tty(self.slave), **options
        )
        return self

    def type_text(self, text):
        os.write(self.master, text.encode())

    def wait_for_output(self, pattern):
        """Wait for `pattern`, and return the output up to the end of the match."""
        deadline = time.monotonic() + TIMEOUT_SECONDS / 2
        while not (match := re.search(pattern, self.unread_output)):
            assert time.monotonic() < deadline, f"expected {pattern!r}, got {self.unread_output!r}"
            self._read_output(0.1)
        output, self.unread_output = self.unread_output[: match.end()], self.unread_output[match.end() :]
        return output

    def wait(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS / 2
        while self._read_output(0.005) or self.process.poll() is None:
            assert time.monotonic() < deadline, f"still running, with the output {self.unread_output!r}"
        return self.process.returncode

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def get_modes(self):
        return termios.tcgetattr(self.master)

    def read_pending_input(self):
        """Return the input that the next program on this terminal would read."""
        modes = termios.tcgetattr(self.slave)
        modes[3] &= ~termios.ICANON
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        return os.read(self.slave, 4096) if select.select([self.slave], [], [], 0)[0] else b""

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            self.master = None

    def _read_output(self, timeout):
        data = os.read(self.master, 65536) if select.select([self.master], [], [], timeout)[0] else b""
        self.unread_output += data.decode(errors="replace")
        return data
