"""The properties of the machine and the user that path rules depend on. The client detects them."""

from __future__ import annotations

import os
import sys

from stockade.common.record import Record
from stockade.policy.base.paths import PATH_STYLES, PathStyle

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
WSL_SOCKET_DIRECTORY = "/run/WSL"  # Linux programs start Windows programs through these sockets.


def get_library_path_variables() -> dict[str, str]:
    """Return the dynamic loader's search path variables, which this Python may need in order to start."""
    variables = {}
    for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):
        # The loader resolves an empty or relative entry against the current directory, in which a command
        # could create a library.
        if directories := list(filter(os.path.isabs, os.environ.get(name, "").replace(";", ":").split(":"))):
            variables[name] = ":".join(directories)
    return variables


class HostInfo(Record):
    system: str  # "linux", "darwin" or "win32".
    # $HOME first, then the account's home directory and, under sudo, that of the invoking user.
    home_directories: tuple[str, ...]
    environ: dict[str, str]
    stockade_code_paths: tuple[str, ...]  # The code that runs unconfined the next time Stockade starts.
    windows_drives: tuple[str, ...] = ()  # The mount points of Windows drives under WSL.
    user_id: int = 0

    @classmethod
    def detect(cls) -> HostInfo:
        home_directories = [os.path.expanduser("~")]
        user_id = 0
        if sys.platform != "win32":
            import pwd

            user_id = os.geteuid()
            sudo_uid = "" if user_id else os.environ.get("SUDO_UID", "")
            for account_id in (user_id, int(sudo_uid)) if sudo_uid.isdecimal() else (user_id,):
                try:
                    home_directories.append(pwd.getpwuid(account_id).pw_dir)
                except KeyError:
                    pass  # Containers often run under a user ID that has no passwd entry.
        # The package's parent directory counts as code: Python would import a `sitecustomize.py` from it.
        code_paths = (
            PACKAGE_DIRECTORY,
            os.path.dirname(PACKAGE_DIRECTORY),
            sys.prefix,
            sys.base_prefix,
            sys.executable,
        )
        return cls(
            sys.platform,
            tuple(dict.fromkeys(filter(os.path.isabs, home_directories))) or (os.sep,),
            dict(os.environ),
            tuple(dict.fromkeys(filter(None, code_paths))),
            _find_windows_drives(),
            user_id,
        )

    @property
    def path_style(self) -> PathStyle:
        return PATH_STYLES[self.system]

    @property
    def config_directory(self) -> str:
        if self.system == "win32":
            return os.path.join(self.get_directory("APPDATA", "AppData/Roaming"), "stockade")
        return os.path.join(self.get_directory("XDG_CONFIG_HOME", ".config"), "stockade")

    @property
    def config_file(self) -> str:
        return os.path.join(self.config_directory, "config.toml")

    @property
    def state_directory(self) -> str:
        """The directory of Stockade's own files, which commands can neither read nor modify."""
        if self.system == "win32":
            return os.path.join(self.get_directory("LOCALAPPDATA", "AppData/Local"), "stockade")
        return os.path.join(self.get_directory("XDG_STATE_HOME", ".local/state"), "stockade")

    def get_directory(self, variable: str, home_relative_path: str) -> str:
        """Return the value of `variable` if it is an absolute path, or else `~/home_relative_path`."""
        path = self.environ.get(variable, "")
        if os.path.isabs(path):
            return path
        return os.path.join(self.home_directories[0], *home_relative_path.split("/"))


def _find_windows_drives() -> tuple[str, ...]:
    if sys.platform != "linux" or not (
        os.access(WSL_SOCKET_DIRECTORY, os.F_OK) or "microsoft" in os.uname().release
    ):
        return ()
    from stockade.policy.base.mountinfo import MountTable

    return tuple(MountTable.read().list_windows_drives())
