"""The private temp and cache directories of a sandbox, which the runner creates and removes.

Seatbelt cannot redirect a path, so environment variables direct commands to these directories.
"""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from stockade.backends.macos.process_tags import ProcessTags
from stockade.backends.macos.seatbelt import Seatbelt
from stockade.backends.posix.directory_locks import (
    ExclusiveDirectoryLock,
    PrivateStorage,
    SharedDirectoryLock,
    remove_abandoned_directories,
)
from stockade.policy.base.defaults import select_redirected_caches
from stockade.policy.resolver import resolve_path
from stockade.policy.rules import PathRules

_USER_SUBDIRECTORY_PREFIX = "stockade-1-"  # The number is the layout version.
# An entry with this prefix records the tag token, so that a later sandbox can kill a dead runner's commands.
_TAG_TOKEN_PREFIX = "mark-"
# These tools cache in ~/Library/Caches, which no single variable redirects.
_LIBRARY_CACHE_VARIABLES = (
    "CCACHE_DIR",
    "CLANG_MODULE_CACHE_PATH",
    "GOCACHE",
    "PIP_CACHE_DIR",
    "POETRY_CACHE_DIR",
    "UV_CACHE_DIR",
    "YARN_CACHE_FOLDER",
)


class TempDirectories:
    """Private storage in `state_directory`, and a subdirectory of each per-user directory in /var/folders."""

    def __init__(self, seatbelt: Seatbelt, state_directory: str, tag_token: str) -> None:
        user_directories = seatbelt.get_user_directories()
        self._seatbelt = seatbelt
        self._private_storage = PrivateStorage(os.path.realpath(state_directory))
        # Each element is the descriptor of a per-user directory, and the lock on the subdirectory in it.
        self._user_subdirectory_locks: list[tuple[int, SharedDirectoryLock]] = []
        self.path = self._private_storage.path
        self._user_subdirectory_name = _USER_SUBDIRECTORY_PREFIX + os.path.basename(self.path)
        self.temp_directory, self.cache_directory = f"{self.path}/tmp", f"{self.path}/cache"
        self.directories = (
            self.temp_directory,
            self.cache_directory,
            *(f"{directory}/{self._user_subdirectory_name}" for directory in user_directories),
        )
        try:
            os.mkdir(f"{self.path}/{_TAG_TOKEN_PREFIX}{tag_token}")
            os.mkdir(self.temp_directory, 0o700)
            os.mkdir(self.cache_directory, 0o700)
            for directory in user_directories:
                parent_fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                self._user_subdirectory_locks.append(
                    (parent_fd, SharedDirectoryLock(parent_fd, self._user_subdirectory_name, 0o700))
                )
        except OSError:
            self.remove()
            raise

    def get_temp_variables(self) -> dict[str, str]:
        return {
            "TMPDIR": self.temp_directory,
            "TMPPREFIX": f"{self.temp_directory}/zsh",  # zsh stores here-documents under this prefix.
            # confstr() appends this name to the per-user directories.
            "DIRHELPER_USER_DIR_SUFFIX": self._user_subdirectory_name,
        }

    def get_cache_variables(self, rules: PathRules) -> dict[str, str]:
        """Return a variable that redirects each cache that commands cannot write to.

        An offline sandbox keeps the host's existing package stores, which it could not download again.
        """
        policy, environ = rules.policy, rules.host.environ
        is_online = bool(policy.network or policy.allow_hosts)
        host_caches = select_redirected_caches(rules.host, is_online=is_online, exists=os.path.isdir)
        library_caches_directory = rules.host.get_directory("", "Library/Caches")
        host_caches |= {
            name: environ.get(name) or library_caches_directory for name in _LIBRARY_CACHE_VARIABLES
        }
        return {
            name: f"{self.cache_directory}/{name.lower()}"
            for name, directory in host_caches.items()
            if not rules.match_rule(resolve_path(directory, policy.workspace)).is_writable
        }

    def remove(self) -> None:
        """Remove the directories. Also kill the processes and remove the directories of dead runners."""
        for tag_token in _list_abandoned_tag_tokens(os.path.dirname(self.path)):
            ProcessTags(self._seatbelt, tag_token).kill_sandbox_processes()
        for parent_fd, lock in self._user_subdirectory_locks:
            try:
                os.fchmod(lock.fd, 0o700)  # A command may have changed the mode.
                lock.release_tree()
                remove_abandoned_directories(parent_fd, _USER_SUBDIRECTORY_PREFIX)
            except OSError:
                pass  # The next sandbox retries the removal.
            os.close(parent_fd)
        self._private_storage.remove()


def _list_abandoned_tag_tokens(storage_parent: str) -> list[str]:
    """Return the tag token of each directory in `storage_parent` that no runner has locked."""
    names = []
    try:
        for lock in ExclusiveDirectoryLock.iter_abandoned(storage_parent):
            names += os.listdir(lock.fd)
    except OSError:
        pass  # The host has removed the state directory.
    return [name.removeprefix(_TAG_TOKEN_PREFIX) for name in names if name.startswith(_TAG_TOKEN_PREFIX)]
