"""The environment of a command: the filtered host variables, the policy's, and those of the sandbox."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from stockade.policy.model import Policy


class EnvironmentBuilder:
    """Builds the environment of each command, and caches the default one until `os.environ` changes."""

    def __init__(
        self, policy: Policy, add_sandbox_variables: Callable[[dict[str, str], bool], dict[str, str]]
    ) -> None:
        self._policy = policy
        self._add_sandbox_variables = add_sandbox_variables
        self._filter_cache: tuple[object, dict[str, str]] = (None, {})
        self._default_cache: tuple[object, str, dict[str, str]] = (None, "", {})

    def get_filtered_environment(self) -> dict[str, str]:
        """Return the host's variables without secrets: the same object, until `os.environ` changes."""
        # Comparing the undecoded mapping takes 1 microsecond; comparing through `os.environ` takes 50.
        if (host_env := getattr(os.environ, "_data", os.environ)) != self._filter_cache[0]:
            from stockade.policy.environment_filter import filter_host_environment

            self._filter_cache = dict(host_env), filter_host_environment(self._policy, os.environ)
        return self._filter_cache[1]

    def build_environment(self, explicit_env: Mapping[str, str] | None, cwd: str) -> dict[str, str]:
        if explicit_env is not None:
            return self._add_sandbox_variables(dict(explicit_env), True)
        filtered_env = self.get_filtered_environment()
        cached_filtered_env, cached_cwd, env = self._default_cache
        if filtered_env is not cached_filtered_env or cwd != cached_cwd:
            from stockade.policy.environment_filter import get_explicit_environment

            env = self._add_sandbox_variables(dict(filtered_env), False)
            if "PWD" in env:
                env["PWD"] = os.path.normpath(cwd)
            env |= get_explicit_environment(self._policy, os.environ)
            self._default_cache = filtered_env, cwd, env
        return env
