"""The client's environment filter, which selects the host's variables that a command inherits."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from stockade.policy.model import Policy

# These two lists match a whole word of a name, or a word's suffix. A substring match would also remove
# KEYBOARD, GIT_AUTHOR_NAME and TOKENIZERS_PARALLELISM.
_SECRET_WORDS = frozenset(
    ("KEYS", "PASS", "SSHPASS", "PW", "PWD", "PAT", "AUTH", "CREDS", "COOKIE", "JWT", "DSN", "BEARER")
)
_SECRET_SUFFIXES = ("KEY", "TOKEN", "WEBHOOK", "AUTHORIZATION")
_NON_SECRET_SUFFIXES = ("HOTKEY", "LESSKEY", "MONKEY", "VALKEY", "GPGKEY", "PUBKEY", "PUBLICKEY")
_SECRET_SUBSTRINGS = ("SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CONNECTION_STRING")
_PASSWORD_MANAGER_PREFIXES = ("BW_SESSION", "OP_SESSION")
_WORD_SEPARATOR_TABLE = str.maketrans("-./:0123456789", "_" * 14)
# Git fails to start if a GIT_CONFIG_KEY_<n> or GIT_CONFIG_VALUE_<n> is missing, so a secret one is replaced.
_GIT_CONFIG_REPLACEMENTS = {"GIT_CONFIG_KEY": "stockade.removed", "GIT_CONFIG_VALUE": ""}


def filter_host_environment(policy: Policy, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` that `policy` does not exclude and that do not look like secrets."""
    inherited_variables = {}
    for name, value in environ.items():
        if policy.env_exclude and _matches_any_pattern(name, policy.env_exclude):
            continue
        if policy.env_only is not None and not _matches_any_pattern(name, policy.env_only):
            continue
        if name.upper().endswith("_PROXY") and _contains_credentials(f"http://{value}"):
            continue  # HTTP clients also accept a proxy URL without a scheme.
        if (replacement := _GIT_CONFIG_REPLACEMENTS.get(name.rpartition("_")[0])) is not None:
            inherited_variables[name] = replacement if _contains_credentials(value) else value
        elif not (_is_secret_name(name) or _contains_credentials(value)) or value in policy.allow_sockets:
            inherited_variables[name] = value
    return inherited_variables


def get_explicit_environment(policy: Policy, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that `policy.env` sets, or passes from `environ` by name."""
    variables = {name: environ.get(name) if value is None else value for name, value in policy.env.items()}
    return {name: value for name, value in variables.items() if value is not None}


def _is_secret_name(name: str) -> bool:
    name = name.upper()
    if name == "PWD":
        return False
    for word in name.translate(_WORD_SEPARATOR_TABLE).split("_"):
        if word in _SECRET_WORDS or (
            word.endswith(_SECRET_SUFFIXES) and not word.endswith(_NON_SECRET_SUFFIXES)
        ):
            return True
    return name.startswith(_PASSWORD_MANAGER_PREFIXES) or any(text in name for text in _SECRET_SUBSTRINGS)


def _contains_credentials(value: str) -> bool:
    """Return whether `value` has credentials in a URL, a connection string or an HTTP header."""
    # "changeit" is the well-known password of Java's public certificate store. It is no secret, and builds
    # need the other JVM options in the same variable.
    value = value.lower().replace("truststorepassword=changeit", "")
    preceding_text, *url_remainders = value.split("://")
    for url_remainder in url_remainders:
        userinfo = url_remainder.partition("/")[0].rpartition("@")[0]
        # An HTTP URL often has a token as its user name, with no password.
        if ":" in userinfo or (
            userinfo and " " not in userinfo and preceding_text.endswith(("http", "https"))
        ):
            return True
        preceding_text = url_remainder
    return "password=" in value or "authorization:" in value


def _matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    from fnmatch import fnmatchcase

    return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in patterns)
