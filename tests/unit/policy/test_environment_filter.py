"""The removal of secret variables from the environment that commands inherit."""

import subprocess

import pytest
from support.marks import find_tool

from stockade import Policy
from stockade.policy.environment_filter import filter_host_environment, get_explicit_environment

SECRET_NAMES = """
    OPENAI_API_KEY GH_TOKEN AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID PGPASSWORD MYSQL_PWD npm_config__authToken
    SSH_AUTH_SOCK SENTRY_DSN GITHUB_PAT DB_PASS API_KEY2 apikey SLACK_WEBHOOK_URL OP_SESSION_me BW_SESSION
    SSHPASS TS_AUTHKEY ORG_GRADLE_PROJECT_signingKey AZURE_STORAGE_CONNECTION_STRING VALKEY_PASSWORD
"""
NON_SECRET_NAMES = """
    PATH PWD OLDPWD HOME KEYBOARD GIT_AUTHOR_NAME TOKENIZERS_PARALLELISM MONKEYPATCH GIT_CONFIG_KEY_0
    PYTHON_KEYRING_BACKEND XDG_SESSION_TYPE MAX_TOKENS GIT_ASKPASS FZF_HOTKEY
    VALKEY_URL VALKEY_PORT LESSKEY GPGKEY SSH_PUBKEY SPIDERMONKEY_HOME
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_secret_name_is_removed_unless_policy_passes_it(name):
    assert filter_host_environment(Policy(), {name: "x"}) == {}
    assert get_explicit_environment(Policy(env={name: None, "ABSENT": None}), {name: "x"}) == {name: "x"}


def test_non_secret_names_are_inherited():
    environ = dict.fromkeys(NON_SECRET_NAMES.split(), "x")
    assert filter_host_environment(Policy(), environ) == environ


def test_url_with_password_is_removed():
    environ = {"A": "postgres://me:pw@db/x", "B": "ssh://git@host:22/x", "C": "https://host:8/a@b"}
    assert filter_host_environment(Policy(), environ).keys() == {"B", "C"}


def test_proxy_credentials_without_scheme_are_removed():
    environ = {"http_proxy": "me:pw@proxy:3128", "RSYNC_PROXY": "me:pw@proxy:873", "FTP_PROXY": "proxy:3128"}
    assert filter_host_environment(Policy(), environ).keys() == {"FTP_PROXY"}


def test_git_config_value_with_credentials_is_emptied():
    environ = {"GIT_CONFIG_VALUE_0": "AUTHORIZATION: basic eDp5", "GIT_CONFIG_VALUE_1": "true"}
    assert filter_host_environment(Policy(), environ) == {
        "GIT_CONFIG_VALUE_0": "",
        "GIT_CONFIG_VALUE_1": "true",
    }


def test_variable_with_allowed_socket_path_is_inherited():
    environ = {"SSH_AUTH_SOCK": "/run/agent"}
    assert filter_host_environment(Policy(allow_sockets=["/run/agent"]), environ) == environ


def test_env_only_and_env_exclude_never_admit_secrets():
    environ = dict.fromkeys(["AWS_REGION", "AWS_PROFILE", "AWS_TOKEN", "PATH"], "x")
    policy = Policy(env_only=["aws_*"], env_exclude=["*profile"])
    assert filter_host_environment(policy, environ).keys() == {"AWS_REGION"}


@pytest.mark.parametrize(
    "value",
    [
        "https://ghp_token@github.com/a/b",
        "jdbc:postgresql://db/x?user=me&password=pw",
        "-Djavax.net.ssl.trustStorePassword=changeit -Djavax.net.ssl.keyStorePassword=pw",
        "Server=db;User Id=me;Password=pw",
        "'http.extraheader'='Authorization: Bearer x'",
    ],
)
def test_value_with_credentials_is_removed(value):
    assert filter_host_environment(Policy(), {"SETTING": value}) == {}


@pytest.mark.parametrize(
    "value",
    [
        "-Xmx4g -Djavax.net.ssl.trustStore=/etc/ca.jks -Djavax.net.ssl.trustStorePassword=changeit",
        "--registry=https://npm.example --require @babel/register",
    ],
)
def test_tool_options_without_credentials_are_inherited(value):
    assert filter_host_environment(Policy(), {"OPTIONS": value}) == {"OPTIONS": value}


def test_git_config_key_with_credentials_is_replaced_and_git_starts():
    environ = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "url.https://me:hunter2@github.com/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/",
    }
    filtered_environ = filter_host_environment(Policy(), environ)
    assert "hunter2" not in str(filtered_environ)
    subprocess.run(
        [find_tool("git"), "config", "--list"], env=filtered_environ, check=True, capture_output=True
    )
