"""A fake `sandbox-exec` that confines nothing, so that the real macOS backend can run on Linux.

The fake stores a hash of each of the two process tags in a resource limit, which child processes inherit.
"""

import os
import resource
import sys
import zlib

from stockade.backends.macos.seatbelt import Seatbelt

_RLIMIT_BY_TAG_OPTION = {"-DSANDBOX": 10, "-DCOMMAND": 15}  # RLIMIT_LOCKS and RLIMIT_RTTIME.
_FAKE_PROGRAM_SCRIPT = f"""#!{sys.executable} -IS
import os, resource, sys, zlib
separator_index = sys.argv.index("--")
for name, _, value in (argument.partition("=") for argument in sys.argv[3:separator_index]):
    if sys.platform == "linux" and name in {_RLIMIT_BY_TAG_OPTION}:
        resource.setrlimit({_RLIMIT_BY_TAG_OPTION}[name], (2**40 + zlib.crc32(value.encode()),) * 2)
os.execv(sys.argv[separator_index + 1], sys.argv[separator_index + 1 :])
"""


class FakeSeatbelt(Seatbelt):
    def __init__(self, directory):
        self._directory = str(directory)
        self.sandbox_exec_path = f"{directory}/sandbox-exec"
        if sys.platform == "darwin":
            super().__init__()

    def install(self, program_text=_FAKE_PROGRAM_SCRIPT):
        os.makedirs(self.get_user_directories()[0], exist_ok=True)
        with open(self.sandbox_exec_path, "w") as file:
            file.write(program_text)
        os.chmod(self.sandbox_exec_path, 0o755)
        return self

    def build_interpreter_argv(self, module_name):
        argv = super().build_interpreter_argv(module_name)
        import_code = (
            f"sys.path.append({os.path.dirname(__file__)!r}); from fake_sandbox_exec import FakeSeatbelt"
        )
        argv[-2] = argv[-2].replace("main()", f"{import_code}; main(FakeSeatbelt({self._directory!r}))")
        return argv

    def get_user_directories(self):
        return [f"{self._directory}/T"]

    if sys.platform == "linux":

        def list_pids(self):
            return [int(name) for name in os.listdir("/proc") if name.isdigit()]

        def can_look_up_service(self, pid, service_name):
            try:
                hard_limits = [resource.prlimit(pid, limit)[1] for limit in _RLIMIT_BY_TAG_OPTION.values()]
                if 2**40 + zlib.crc32(service_name.encode()) not in hard_limits:
                    return hard_limits[0] < 0  # An unconfined process may look up any name.
                with open(f"/proc/{pid}/stat", "rb") as file:
                    return not file.read().rpartition(b") ")[2].startswith(b"Z")
            except OSError:
                return False

        def read_environment(self, pid):
            open(f"/proc/{pid}/environ").close()

        def list_bound_sockets(self):
            with open("/proc/net/unix", errors="surrogateescape") as file:
                return [line[line.index(" /") + 1 : -1] for line in file if " /" in line]
