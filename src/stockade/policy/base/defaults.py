"""The default path lists: protected names, credential stores, and temp and cache directories."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from stockade.policy.base.host_info import HostInfo

PROTECTED_NAMES = (".git", ".codex", ".agents", ".stockade")

# Credential stores by parent directory. Each key has the environment variable that relocates the parent
# directory, if any, and the parent's default path relative to the home directory.
_CREDENTIAL_STORES = {
    ("", ""): """
        .ssh, .gnupg, .aws, .azure, .kube, .docker, .oci, .tsh, .pki, .password-store, .mozilla, .thunderbird,
        .netrc, _netrc, .git-credentials, .npmrc, .yarnrc.yml, .pypirc, .pgpass, .my.cnf, .s3cfg, .boto,
        .vault-token, .terraformrc, .databrickscfg, .claude.json, .terraform.d/credentials.tfrc.json,
        .gem/credentials, .m2/settings.xml, .m2/settings-security.xml, .pulumi/credentials.json,
        .gemini/oauth_creds.json, .composer/auth.json, .huggingface/token, .kaggle/kaggle.json,
        .claude.json.backup, .bash_history, .zsh_history
    """,
    ("CARGO_HOME", ".cargo"): "credentials, credentials.toml",
    ("GRADLE_USER_HOME", ".gradle"): "gradle.properties",
    ("CODEX_HOME", ".codex"): "auth.json, .credentials.json",
    ("CLAUDE_CONFIG_DIR", ".claude"): ".credentials.json",
    ("HF_HOME", ".cache/huggingface"): "token, stored_tokens",
    ("XDG_CACHE_HOME", ".cache"): "huggingface/token, huggingface/stored_tokens",
    ("XDG_CONFIG_HOME", ".config"): """
        gcloud, gh, hub, glab-cli, doctl, op, rclone, sops, github-copilot, git/credentials,
        containers/auth.json, pypoetry/auth.toml, composer/auth.json, helm/registry, cursor/auth.json,
        google-chrome, chromium, microsoft-edge, BraveSoftware, vivaldi, opera, mozilla
    """,
    ("XDG_DATA_HOME", ".local/share"): """
        keyrings, kwalletd, python_keyring, uv/credentials, opencode/auth.json, fish/fish_history
    """,
}
_PLATFORM_CREDENTIAL_STORES = {
    "linux": {
        ("", "snap"): "firefox, chromium",
        ("", ".var/app"): "org.mozilla.firefox, com.google.Chrome, org.chromium.Chromium, com.brave.Browser",
    },
    "darwin": {
        ("", "Library"): "Keychains, Cookies, Safari",
        ("", "Library/Application Support"): """
            Google/Chrome, Chromium, Firefox, BraveSoftware, Microsoft Edge, Arc
        """,
    },
    "win32": {
        ("APPDATA", "AppData/Roaming"): """
            Microsoft/Credentials, Microsoft/Protect, Microsoft/Crypto, Microsoft/Vault, Mozilla, gnupg,
            gcloud, GitHub CLI, NuGet/NuGet.Config, Microsoft/Windows/PowerShell/PSReadLine
        """,
        ("LOCALAPPDATA", "AppData/Local"): """
            Microsoft/Credentials, Microsoft/Vault, Microsoft/TokenBroker, Microsoft/Edge/User Data,
            Google/Chrome/User Data, Chromium/User Data, BraveSoftware
        """,
    },
}
# Environment variables whose value is the path of a credential store.
_CREDENTIAL_PATH_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "DOCKER_CONFIG",
    "GH_CONFIG_DIR",
    "GNUPGHOME",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "HF_TOKEN_PATH",
    "KRB5CCNAME",
    "KUBECONFIG",
    "NETRC",
    "NPM_CONFIG_USERCONFIG",
    "PASSWORD_STORE_DIR",
    "PGPASSFILE",
    "SOPS_AGE_KEY_FILE",
)

# Each tool cache's relocating environment variable, if any, and default path relative to the home directory.
_TOOL_CACHES = (
    ("XDG_CACHE_HOME", ".cache"),
    ("npm_config_cache", ".npm"),
    ("CARGO_HOME", ".cargo"),
    ("GOMODCACHE", "go/pkg/mod"),
    ("GRADLE_USER_HOME", ".gradle"),
    ("NUGET_PACKAGES", ".nuget/packages"),
    ("", ".m2"),
    ("", ".ivy2"),
    ("", ".yarn/berry"),
    ("", ".bun/install/cache"),
    ("", ".local/share/pnpm"),
    ("", ".local/share/virtualenv"),
    ("", "Library/Caches"),
)
_CACHE_VARIABLES = ("TMPDIR", "PIP_CACHE_DIR", "UV_CACHE_DIR", "GOCACHE", "CCACHE_DIR", "YARN_CACHE_FOLDER")


def iter_credential_stores(host: HostInfo) -> Iterator[str]:
    """Yield the path of each known credential store, whether or not the store exists."""
    stores_by_parent = _CREDENTIAL_STORES | _PLATFORM_CREDENTIAL_STORES[host.system]
    for (variable, home_relative_path), store_names in stores_by_parent.items():
        parent_directories = [os.path.join(home, home_relative_path) for home in host.home_directories]
        if variable in host.environ:
            parent_directories.append(host.get_directory(variable, home_relative_path))
        for parent_directory in parent_directories:
            prefix = os.path.join(parent_directory, "")
            yield from (prefix + name.strip() for name in store_names.split(","))
    if host.system == "linux":
        yield f"/run/user/{host.user_id}/containers/auth.json"
        yield host.get_directory("XDG_RUNTIME_DIR", ".config") + "/containers/auth.json"
        yield f"/tmp/krb5cc_{host.user_id}"
    for variable in filter(host.environ.get, _CREDENTIAL_PATH_VARIABLES):
        paths = host.environ[variable].removeprefix("FILE:").split(os.pathsep)
        yield from (path for path in paths if os.path.isabs(path) and not path.startswith("/dev/"))


def iter_cache_directories(host: HostInfo) -> Iterator[tuple[str, str]]:
    """Yield each tool cache's relocating environment variable ("" if there is none) and current path."""
    for variable, home_relative_path in _TOOL_CACHES:
        path = host.get_directory(
            variable if variable in host.environ else variable.upper(), home_relative_path
        )
        if variable == "GOMODCACHE" and variable not in host.environ and "GOPATH" in host.environ:
            path = os.path.join(host.environ["GOPATH"].split(os.pathsep)[0], "pkg", "mod")
        yield variable, path


def select_redirected_caches(
    host: HostInfo, *, is_online: bool, exists: Callable[[str], object]
) -> dict[str, str]:
    """Return the variable and path of each tool cache to redirect if commands cannot write to it.

    An offline sandbox cannot refill an empty package store, so it keeps reading each store that `exists`.
    """
    return {
        variable: path
        for variable, path in iter_cache_directories(host)
        if variable and (is_online or variable in ("XDG_CACHE_HOME", "npm_config_cache") or not exists(path))
    }


def iter_temp_and_cache_directories(host: HostInfo) -> Iterator[str]:
    """Yield the directories in which the writes of commands stay private to the sandbox."""
    if host.system != "win32":
        yield from ("/tmp", "/var/tmp")
    yield from (path for _, path in iter_cache_directories(host))
    yield from filter(os.path.isabs, (host.environ.get(variable, "") for variable in _CACHE_VARIABLES))
