"""The environment of a command, built in the client.

The variables redirect temporary files and caches, and adapt tools to the restricted token. In unelevated
mode they also form the advisory network block, which a command can ignore.
"""

from __future__ import annotations

import ntpath
import os

from stockade.backends.windows.command.command_line import get_variable
from stockade.backends.windows.plan.private_directory import (
    CACHE_DIRECTORY_NAME,
    STUB_DIRECTORY_NAME,
    TEMP_DIRECTORY_NAME,
)
from stockade.common.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from stockade.backends.windows.installation.identity import SandboxIdentity
    from stockade.policy.base.host_info import HostInfo
    from stockade.policy.rules import PathRules

_STUBBED_PROGRAMS = ("ssh", "scp", "sftp")  # These programs ignore the proxy variables.
_STUB_SCRIPT = b"@echo %~n0: the sandbox has no network; use --network to allow it 1>&2\r\n@exit /b 255\r\n"
_UNREACHABLE_PROXY_URL = "http://127.0.0.1:9"
_PROXY_VARIABLES = (
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "FTP_PROXY",
    "GIT_HTTP_PROXY",
    "GIT_HTTPS_PROXY",
)
# Windows has no overlay file system, so each tool's variable redirects its cache to a private directory.
_CACHE_DIRECTORIES_BY_VARIABLE = {
    "XDG_CACHE_HOME": "xdg",
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "POETRY_CACHE_DIR": "poetry",
    "VIRTUALENV_OVERRIDE_APP_DATA": "virtualenv",
    "NPM_CONFIG_CACHE": "npm",
    "NPM_CONFIG_STORE_DIR": "pnpm",
    "YARN_CACHE_FOLDER": "yarn",
    "BUN_INSTALL_CACHE_DIR": "bun",
    "GOCACHE": "go-build",
    "GOMODCACHE": "go-mod",
    "CCACHE_DIR": "ccache",
    "DOTNET_CLI_HOME": "dotnet",
    "NUGET_PACKAGES": "nuget",
    "NUGET_HTTP_CACHE_PATH": "nuget-http",
    "PSMODULEANALYSISCACHEPATH": "powershell",
}


class EnvironmentSettings(Record):
    """The properties of one sandbox that `adapt_environment` needs."""

    private_directory: str
    host_environment: Mapping[str, str]
    shim_directory: str  # Contains Stockade's `sitecustomize.py`.
    uses_sandbox_account: bool
    uses_advisory_network_block: bool
    loopback_ports: range | None = None  # If set, commands can connect to no other port.
    # The host's package caches, or None where they do not exist.
    host_nuget_cache: str | None = None
    host_go_module_cache: str | None = None
    # The target of each `subst` drive. These drives do not exist in another account's logon session.
    substituted_drives: Mapping[str, str] = {}


def prepare_environment_settings(
    rules: PathRules, identity: SandboxIdentity, private_directory: str
) -> EnvironmentSettings:
    """Inspect the host, and write the stub scripts if the sandbox uses the advisory network block."""
    host, is_offline, uses_sandbox_account = rules.host, not rules.policy.network, bool(identity.account)
    if uses_advisory_network_block := is_offline and not uses_sandbox_account:
        _write_stub_scripts(os.path.join(private_directory, STUB_DIRECTORY_NAME))
    has_only_proxy_ports = is_offline and uses_sandbox_account and not identity.allows_loopback
    nuget_cache = host.get_directory("NUGET_PACKAGES", ".nuget/packages")
    go_module_cache = os.path.join(host.get_directory("GOMODCACHE", "go/pkg/mod"), "cache", "download")
    return EnvironmentSettings(
        private_directory,
        host.environ,
        shim_directory=os.path.join(identity.import_directory, "stockade", "backends", "windows", "shim"),
        uses_sandbox_account=uses_sandbox_account,
        uses_advisory_network_block=uses_advisory_network_block,
        loopback_ports=identity.proxy_ports if has_only_proxy_ports else None,
        host_nuget_cache=nuget_cache if os.path.isdir(nuget_cache) else None,
        host_go_module_cache=go_module_cache if os.path.isdir(go_module_cache) else None,
        substituted_drives=_find_substituted_drives(host) if uses_sandbox_account else {},
    )


def _write_stub_scripts(directory: str) -> None:
    os.mkdir(directory)
    for program_name in _STUBBED_PROGRAMS:
        with open(os.path.join(directory, f"{program_name}.cmd"), "wb") as file:
            file.write(_STUB_SCRIPT)


def _find_substituted_drives(host: HostInfo) -> dict[str, str]:
    """Return the target of each drive on PATH that is an alias for another path."""
    drives = {entry[:2].upper() for entry in host.environ.get("PATH", "").split(";") if entry[1:2] == ":"}
    targets = {drive: os.path.realpath(drive + "\\").rstrip("\\") for drive in drives}
    return {drive: target for drive, target in targets.items() if target != drive}


class _EnvironmentEditor:
    """Edits a copy of `env`, whose names are case-insensitive. Each `name` argument must be uppercase."""

    def __init__(self, env: Mapping[str, str], host_env: Mapping[str, str], is_explicit: bool) -> None:
        self.variables, self._host_env, self._is_explicit = dict(env), host_env, is_explicit

    def get(self, name: str, default: str = "") -> str:
        return get_variable(self.variables, name, default)

    def set(self, name: str, value: str) -> None:
        for existing_name in [key for key in self.variables if key.upper() == name]:
            del self.variables[existing_name]
        self.variables[name] = value

    def set_unless_overridden(self, name: str, value: str) -> None:
        """Set `name`, unless an explicit environment has a value for it that differs from the host's."""
        if not self._is_explicit or self.get(name) in ("", get_variable(self._host_env, name)):
            self.set(name, value)

    def prepend(self, name: str, value: str) -> None:
        self.set(name, ";".join(filter(None, (value, self.get(name)))))


def adapt_environment(
    env: Mapping[str, str], settings: EnvironmentSettings, *, is_explicit: bool
) -> dict[str, str]:
    """Return a copy of `env` with the sandbox's variables.

    If the caller passed `env` (`is_explicit`), a temp or cache variable is set only where it is missing or
    has the host's value.
    """
    editor = _EnvironmentEditor(env, settings.host_environment, is_explicit)
    # Winsock fails to initialize without SYSTEMROOT.
    editor.set_unless_overridden("SYSTEMROOT", get_variable(settings.host_environment, "SYSTEMROOT"))
    for name in ("TEMP", "TMP", "TMPDIR") if editor.get("TMPDIR") else ("TEMP", "TMP"):
        editor.set_unless_overridden(name, ntpath.join(settings.private_directory, TEMP_DIRECTORY_NAME))
    if (drives := settings.substituted_drives) and editor.get("PATH"):
        entries = editor.get("PATH").split(";")
        editor.set("PATH", ";".join(drives.get(path[:2].upper(), path[:2]) + path[2:] for path in entries))
    if is_explicit and not editor.get("PATH"):
        return editor.variables  # `env` is not a copy of the host's, so it receives no settings for tools.

    _redirect_caches(editor, settings)
    _configure_git(editor, settings)
    editor.prepend("PYTHONPATH", settings.shim_directory)
    if ports := settings.loopback_ports:
        editor.set("STOCKADE_LOOPBACK_PORTS", f"{ports.start} {ports.stop}")
    # An MSBuild worker process that remains from another sandbox could not write to this workspace.
    editor.set("MSBUILDDISABLENODEREUSE", "1")
    if settings.uses_advisory_network_block:
        _add_advisory_network_block(editor, settings)
    return editor.variables


def _redirect_caches(editor: _EnvironmentEditor, settings: EnvironmentSettings) -> None:
    for name, directory_name in _CACHE_DIRECTORIES_BY_VARIABLE.items():
        editor.set_unless_overridden(
            name, ntpath.join(settings.private_directory, CACHE_DIRECTORY_NAME, directory_name)
        )
    if settings.host_nuget_cache:
        editor.prepend("NUGET_FALLBACK_PACKAGES", settings.host_nuget_cache)
    if settings.host_go_module_cache:
        from urllib.parse import quote

        url_path = quote(settings.host_go_module_cache.replace("\\", "/"), safe="/:")
        editor.set(
            "GOPROXY", f"file:///{url_path},{editor.get('GOPROXY') or 'https://proxy.golang.org,direct'}"
        )


def _configure_git(editor: _EnvironmentEditor, settings: EnvironmentSettings) -> None:
    """Append git settings to those that the GIT_CONFIG_* variables already contain."""
    git_config = [("http.sslBackend", "openssl")]  # Schannel finds no credentials under a restricted token.
    if settings.uses_sandbox_account:
        git_config.append(("safe.directory", "*"))  # Git rejects repositories that another account owns.
    existing_count = int(text) if (text := editor.get("GIT_CONFIG_COUNT")).isdecimal() else 0
    for index, (key, value) in enumerate(git_config, existing_count):
        editor.set(f"GIT_CONFIG_KEY_{index}", key)
        editor.set(f"GIT_CONFIG_VALUE_{index}", value)
    editor.set("GIT_CONFIG_COUNT", str(existing_count + len(git_config)))


def _add_advisory_network_block(editor: _EnvironmentEditor, settings: EnvironmentSettings) -> None:
    for name in _PROXY_VARIABLES:
        editor.set(name, _UNREACHABLE_PROXY_URL)
    editor.set("NO_PROXY", "localhost,127.0.0.1,::1")
    editor.set("GIT_SSH_COMMAND", "exit 255 #")
    editor.prepend("PATH", ntpath.join(settings.private_directory, STUB_DIRECTORY_NAME))
    # The batch extensions come first, so that a stub script is found before the program that it replaces.
    batch_suffixes = (".CMD", ".BAT")
    other_suffixes = [
        suffix
        for suffix in editor.get("PATHEXT", ".COM;.EXE").split(";")
        if suffix.upper() not in batch_suffixes
    ]
    editor.set("PATHEXT", ";".join((*batch_suffixes, *other_suffixes)))
