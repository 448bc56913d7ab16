"""The environment variables of a command."""

from stockade.backends.windows.command import environment

HOST_ENV = {
    "TEMP": "C:\\Temp",
    "SYSTEMROOT": "C:\\Windows",
    "PATH": "S:\\bin;C:\\Git",
    "PATHEXT": ".EXE;.CMD",
}
SETTINGS = environment.EnvironmentSettings(
    "C:\\private", HOST_ENV, "C:\\shim", uses_sandbox_account=True, uses_advisory_network_block=False
)


def test_default_environment_uses_private_directories_and_keeps_git_settings():
    input_env = HOST_ENV | {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "a.b", "PythonPath": "lib"}
    env = environment.adapt_environment(
        input_env, SETTINGS.replace(substituted_drives={"S:": "C:\\src"}), is_explicit=False
    )
    assert env["TEMP"] == env["TMP"] == "C:\\private\\tmp"
    assert env["PIP_CACHE_DIR"] == "C:\\private\\cache\\pip"
    assert (env["PATH"], env["PYTHONPATH"]) == ("C:\\src\\bin;C:\\Git", "C:\\shim;lib")
    keys = [env[f"GIT_CONFIG_KEY_{index}"] for index in range(int(env["GIT_CONFIG_COUNT"]))]
    assert keys == ["a.b", "http.sslBackend", "safe.directory"]
    assert "PythonPath" not in env and "HTTPS_PROXY" not in env


def test_explicit_environment_keeps_values_that_differ_from_host():
    env = environment.adapt_environment({"Temp": "C:\\work\\t"}, SETTINGS, is_explicit=True)
    assert env == {"Temp": "C:\\work\\t", "TMP": "C:\\private\\tmp", "SYSTEMROOT": "C:\\Windows"}
    assert environment.adapt_environment(HOST_ENV, SETTINGS, is_explicit=True)["TEMP"] == "C:\\private\\tmp"


def test_advisory_network_block_overrides_host_proxy():
    settings = SETTINGS.replace(uses_sandbox_account=False, uses_advisory_network_block=True)
    env = environment.adapt_environment(
        HOST_ENV | {"https_proxy": "http://corp"}, settings, is_explicit=False
    )
    assert (env["HTTPS_PROXY"], env.get("https_proxy")) == ("http://127.0.0.1:9", None)
    assert env["PATH"].startswith("C:\\private\\denybin;") and env["PATHEXT"] == ".CMD;.BAT;.EXE"
