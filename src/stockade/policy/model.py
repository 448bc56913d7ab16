"""`Policy`: the user's request, validated for syntax. `resolver` checks it against the file system."""

from __future__ import annotations

import os

from stockade.common.record import Record
from stockade.policy.base.host_info import HostInfo
from stockade.policy.base.validators import GUARANTEES, validate_fields, validate_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any, Literal

    StrPath = str | os.PathLike[str]

__all__ = ["GUARANTEES", "Policy"]


class Policy(Record):
    """What the commands in a sandbox may do. A policy is immutable: `extend` and `replace` return copies.

    Each argument becomes an attribute of the same name, with a list stored as a tuple without duplicates.
    In every path, `~` is the home directory. A relative path in a list is resolved against the workspace.

    Args:
        workspace: The directory in which commands start and, by default, may write. A relative path is
            resolved against the current directory. A sandbox rejects the home directory, its ancestors and a
            drive root.
        mode: "workspace-write", or "read-only", in which only `writable_roots` and the private temp
            directories are writable.
        writable_roots: Additional writable paths. An entry that is exactly a protected path, such as ".git",
            makes that path writable.
        protected: Paths that stay read-only inside a writable root, in addition to the default ones such as
            `.git`. They need not exist.
        git: "read" keeps the repository read-only. "commit" lets commands commit to it, while its config and
            hooks stay protected.
        hidden: Paths or glob patterns that commands can neither read nor write, in addition to the default
            credential stores. Patterns are expanded when the sandbox opens.
        unhidden: Hidden paths that get the access that they would have if they were not hidden.
        env: Environment variables to set. The value None passes the host's value, even that of a secret.
        env_exclude: Case-insensitive `fnmatch` patterns for the names of variables that are not inherited.
        env_only: Such patterns for the only variables that are inherited, or None for no such restriction.
            Variables that look like secrets are removed in either case.
        network: Whether all IP traffic is allowed. The host's Unix sockets stay blocked.
        allow_hosts: The hosts that commands may reach through the proxy: "HOST[:PORT]", a wildcard such as
            "*.example.com", or a preset such as "@pypi".
        publish: The ports of servers inside the sandbox that the host can connect to on loopback.
        allow_sockets: The paths of the host's Unix sockets that commands may connect to.
        allow_devices: The character devices that commands may open, or directories of them such as /dev/dri.
        max_memory: The memory limit of the whole sandbox, in bytes or as a string such as "4G". The minimum
            is 16 MiB, and None is no limit. The attribute is in bytes.
        max_processes: The limit on the processes and threads of the whole sandbox, or None for no limit.
        waive: The gaps to accept. The name of a guarantee, such as "network", accepts all of its gaps.
        config_file: The file that the policy was read from, which the sandbox protects. `load` sets it; the
            constructor does not read the file.

    Raises:
        PolicyError: An argument has an invalid type or value. Paths are checked against the file system
            only when a sandbox opens.
    """

    workspace: str
    mode: Literal["read-only", "workspace-write"]
    writable_roots: tuple[str, ...]
    protected: tuple[str, ...]
    git: Literal["read", "commit"]
    hidden: tuple[str, ...]
    unhidden: tuple[str, ...]
    env: Mapping[str, str | None]
    env_exclude: tuple[str, ...]
    env_only: tuple[str, ...] | None
    network: bool
    allow_hosts: tuple[str, ...]
    publish: tuple[int, ...]
    allow_sockets: tuple[str, ...]
    allow_devices: tuple[str, ...]
    max_memory: int | None
    max_processes: int | None
    waive: tuple[str, ...]
    config_file: str | None

    def __init__(
        self,
        workspace: StrPath = ".",
        *,
        mode: Literal["read-only", "workspace-write"] = "workspace-write",
        writable_roots: Iterable[StrPath] = (),
        protected: Iterable[StrPath] = (),
        git: Literal["read", "commit"] = "read",
        hidden: Iterable[StrPath] = (),
        unhidden: Iterable[StrPath] = (),
        env: Mapping[str, str | None] | None = None,
        env_exclude: Iterable[str] = (),
        env_only: Iterable[str] | None = None,
        network: bool = False,
        allow_hosts: Iterable[str] = (),
        publish: Iterable[int] = (),
        allow_sockets: Iterable[StrPath] = (),
        allow_devices: Iterable[StrPath] = (),
        max_memory: int | str | None = None,
        max_processes: int | None = None,
        waive: Iterable[str] = (),
        config_file: StrPath | None = None,
    ) -> None:
        validated_fields = validate_fields(
            workspace=workspace,
            mode=mode,
            writable_roots=writable_roots,
            protected=protected,
            git=git,
            hidden=hidden,
            unhidden=unhidden,
            env={} if env is None else env,
            env_exclude=env_exclude,
            env_only=env_only,
            network=network,
            allow_hosts=allow_hosts,
            publish=publish,
            allow_sockets=allow_sockets,
            allow_devices=allow_devices,
            max_memory=max_memory,
            max_processes=max_processes,
            waive=waive,
            config_file=config_file,
        )
        super().__init__(**validated_fields)

    def __hash__(self) -> int:
        # `Record` would hash every field, and `env` is an unhashable dict.
        return hash((self.workspace, self.mode, self.writable_roots))

    @classmethod
    def load(cls, path: StrPath | None = None, *, workspace: StrPath = ".") -> Policy:
        """Read a policy from a Stockade or Codex config file.

        Args:
            path: The config file. The default is the user's `stockade/config.toml`, which need not exist.
            workspace: The policy's workspace, which a config file cannot set.

        Returns:
            The default policy for `workspace`, with the file's settings applied.

        Raises:
            PolicyError: The file is unreadable or is not valid TOML, or one of its settings is unknown,
                invalid or unsupported.
        """
        policy, host = cls(workspace), HostInfo.detect()
        if path is None and not os.path.lexists(host.config_file):
            return policy
        from stockade.policy.config.loader import load_user_config

        config_path = host.config_file if path is None else validate_path("the config file", path)
        return policy.replace(
            **load_user_config(config_path, policy.workspace, host), config_file=config_path
        )

    def extend(self, **additions: Any) -> Policy:
        """Add settings to a copy of this policy, as command-line flags add to a config file.

        Args:
            **additions: Arguments of `Policy`. A list is appended to the current list, `env` is merged with
                the current variables, and any other value replaces the current value.

        Returns:
            The new policy.

        Raises:
            PolicyError: A value is invalid.
            TypeError: A keyword is not a field of `Policy`.
        """
        validated_policy = self.replace(**additions)
        for name in additions:
            current_value, added_value = getattr(self, name), getattr(validated_policy, name)
            if isinstance(current_value, tuple) and added_value is not None:
                additions[name] = current_value + added_value
            elif isinstance(current_value, dict):
                additions[name] = current_value | added_value
            else:
                additions[name] = added_value
        return self.replace(**additions)
