"""Running the host's git on hostile objects, in a git folder of ours with no hooks, remotes or refs."""

from __future__ import annotations

import os
import resource
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings.syscalls import create_memfd
from stockade.git_sync.trouble import Refused, speaks_of_host_trouble

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import BinaryIO

MAX_BYTES = 4 << 30
_QUERY_MEMORY = 1 << 30
_MAX_OUTPUT = 1 << 28


def revisions(wanted: Iterable[str], known: Iterable[str]) -> list[str]:
    """How git is told of the history that `wanted` have and `known` lack."""
    return [*wanted, *(f"^{name}" for name in known)]


class _Allowance:
    """What a kind of call may use. Seconds are shared by all calls about one command, so they add up."""

    def __init__(self, seconds: float, memory: int, output: int) -> None:
        self.seconds = seconds
        self.memory = memory
        self.output = output

    def impose(self, pid: int) -> None:
        for kind, limit in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, int(self.seconds / 2) + 1),  # Half, so that one bad call leaves time over.
            (resource.RLIMIT_DATA, self.memory),
            (resource.RLIMIT_FSIZE, self.output),
        ):
            inherited = resource.getrlimit(kind)[0]
            if inherited == resource.RLIM_INFINITY or inherited > limit:
                resource.prlimit(pid, kind, (limit, limit))


class HostGit:
    """Streams are files and not pipes, so git can only be held up by work, which is limited."""

    def __init__(self, program: str, git_folder: str) -> None:
        self._program = program
        self._folder = git_folder
        # No config of the system, the user or the repository is read, so nothing names a program to run.
        self._env = {
            "GIT_DIR": git_folder,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_FLUSH": "0",
            "GIT_LITERAL_PATHSPECS": "1",
            "HOME": git_folder,
            "LC_ALL": "C",
            "PATH": os.devnull,
        }
        self.renew_allowance()

    def renew_allowance(self) -> None:
        self._for_queries = _Allowance(60, _QUERY_MEMORY, _MAX_OUTPUT)
        self._for_copies = _Allowance(600, MAX_BYTES, MAX_BYTES)

    def ask(self, *args: str, lines: Iterable[str] = ()) -> bytes:
        """Run a query. Its limits stop a small tree that unfolds into billions of paths."""
        with _file_of(lines) as given, _file_of(()) as output:
            self._run(args, given.fileno(), output.fileno(), self._for_queries, {})
            output.seek(0)
            return output.read()

    def write_pack(self, lines: Iterable[str], pack: int) -> None:
        """Pack what these `revisions` need of our own folder's objects."""
        options = "--revs", "--local", "--stdout", "--quiet", "--window=0", "--no-use-bitmap-index"
        with _file_of(lines) as given:
            args = "pack-objects", "--delta-base-offset", *options
            self._run(args, given.fileno(), pack, self._for_copies, {})

    def read_pack(self, args: Sequence[str], pack: int, **env: str) -> None:
        self._run(args, pack, None, self._for_copies, env)

    def _run(
        self, args: Sequence[str], given: int, output: int | None, allowance: _Allowance, env: dict[str, str]
    ) -> None:
        if allowance.seconds <= 0:
            raise Refused("checking the command's changes took too much time")
        with _file_of(()) as log:
            streams = given, log.fileno() if output is None else output, log.fileno()
            pid = os.posix_spawn(
                self._program,
                ["git", "-C", self._folder, *args],
                self._env | env,
                file_actions=[(os.POSIX_SPAWN_DUP2, source, n) for n, source in enumerate(streams)],
                setpgroup=0,  # A Ctrl-C meant for the command must not lose its commit.
            )
            try:
                allowance.impose(pid)
            except ProcessLookupError:
                pass
            finally:
                _, status, usage = os.wait4(pid, 0)
            allowance.seconds -= usage.ru_utime + usage.ru_stime
            if status:
                said = os.pread(log.fileno(), 500, 0).decode(errors="replace").strip().replace("\n", "; ")
                if speaks_of_host_trouble(said):
                    raise OSError(said)
                raise Refused(f"git {args[0]} rejected it ({said or 'it took too much time or space'})")


def _file_of(lines: Iterable[str]) -> BinaryIO:
    """A file in memory."""
    file = open(create_memfd("git"), "w+b")  # noqa: SIM115
    file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
    file.seek(0)
    return file
