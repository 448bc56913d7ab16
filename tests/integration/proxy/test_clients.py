"""Real client programs in a real sandbox, connected to the servers of support/proxy/fake_network.py."""

import json
import subprocess

import pytest
from support.environment import STOCKADE_ARGV
from support.marks import find_tool, requires_linux
from support.proxy.fake_network import start_fake_network
from support.proxy.fake_network_servers import PRIVATE_ADDRESS, REMOTE_ADDRESS

pytestmark = requires_linux

FETCH_SCRIPT = "fetch(process.argv[1]).then(r => r.text()).then(console.log, e => console.log(e.cause))"


class SandboxedShell:
    """Runs shell scripts with `stockade run` on the local machine of `network`."""

    def __init__(self, network, directory):
        self._network = network
        self._home, self._report_path = directory / "home", directory / "report"
        self.workspace = directory / "work"
        self._home.mkdir()
        self.workspace.mkdir()

    def run(self, allow_hosts, script, **extra_env):
        """Return a `CompletedProcess` with two more attributes: `denials` (by target) and `server_log`."""
        self._network.log_path.write_text("")
        flags = ["-C", self.workspace, "--report", self._report_path]
        flags += (f"--allow-host={host}" for host in allow_hosts)
        argv = [*self._network.nsenter_argv, *STOCKADE_ARGV, "run", *flags, "--", "sh", "-c", script]
        env = self._network.environ | {"HOME": str(self._home)} | extra_env
        result = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert result.returncode != 125, result.stderr
        denials = json.loads(self._report_path.read_text())["denials"]
        result.denials = {denial["target"]: denial for denial in denials if denial["source"] == "proxy"}
        result.server_log = self._network.log_path.read_text()
        return result


@pytest.fixture(scope="module")
def fake_network(tmp_path_factory):
    with start_fake_network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture
def shell(fake_network, tmp_path):
    return SandboxedShell(fake_network, tmp_path)


@pytest.mark.parametrize(
    ("preset", "target", "script", "output_path"),
    [
        ("@pypi", "pypi.org:443", "pip install --retries 0 -t . tiny", "tiny.py"),
        ("@pypi", "pypi.org:443", "uv pip install --target . tiny", "tiny.py"),
        ("@npm", "registry.npmjs.org:443", "npm i --prefix . tiny", "node_modules/tiny"),
        ("@github", "github.com:443", "git clone https://github.com/repo.git", "repo/hello"),
        ("@github", "github.com:80", "git clone http://github.com/repo.git", "repo/hello"),
    ],
    ids=["pip", "uv", "npm", "git-https", "git-http"],
)
def test_tool_succeeds_only_with_matching_preset(shell, preset, target, script, output_path):
    find_tool(script.split()[0])
    denied_result = shell.run(["@cargo"], script, UV_HTTP_RETRIES="0")
    assert denied_result.returncode != 0
    assert denied_result.denials[target]["grant"]["flag"] == f"--allow-host {target}"
    assert denied_result.server_log == ""  # The log would also show a DNS query.
    allowed_result = shell.run([preset], script)
    assert allowed_result.returncode == 0, allowed_result.stderr
    assert (shell.workspace / output_path).exists()
    assert not allowed_result.denials


@pytest.mark.parametrize(
    "command_template",
    [
        "curl -sS http://{}/hello",
        "curl -sS https://{}/hello",
        "curl -sS --proxytunnel http://{}/hello",
        "curl -sS -x socks5h://127.0.0.1:${{HTTP_PROXY##*:}} https://{}/hello",
        "curl -sS --request-target https://{0}/hello http://{0}",
        f"node -e '{FETCH_SCRIPT}' http://{{}}/hello",
        f"node -e '{FETCH_SCRIPT}' https://{{}}/hello",
    ],
    ids=["http", "https", "http-tunneled", "socks", "https-url", "fetch-http", "fetch-https"],
)
def test_client_reaches_only_allowed_host(shell, command_template):
    find_tool(command_template.split()[0])
    script = f"{command_template.format('b.site.test')} >&2; {command_template.format('a.site.test')}"
    result = shell.run(["a.site.test"], script)
    assert result.stdout.strip() == "hello", result.stderr
    assert [target.partition(":")[0] for target in result.denials] == ["b.site.test"]
    assert "b.site.test" not in result.server_log


def test_direct_connection_without_proxy_reaches_no_server(shell):
    remote_url = f"http://{REMOTE_ADDRESS}/hello"
    direct_command = (
        f"curl -s --noproxy '*' -m 5 {remote_url} http://a.site.test/hello http://localhost/hello"
    )
    result = shell.run(
        [REMOTE_ADDRESS, "a.site.test", "localhost"], f"{direct_command}; curl -s {remote_url}"
    )
    assert result.stdout == "hello"
    assert result.server_log == f"web {REMOTE_ADDRESS} {REMOTE_ADDRESS} /hello\n"


def test_wildcard_reaches_only_public_addresses_and_exact_name_also_private(shell):
    labels = ["a", "private", "local", "secondary", "loopback"]
    script = "curl -s " + " ".join(f"http://{label}.site.test/hello" for label in labels)

    def get_served_labels(allow_hosts):
        result = shell.run(allow_hosts, script)
        served_labels = [label for label in labels if f" {label}.site.test /hello" in result.server_log]
        assert set(result.denials) == {
            f"{label}.site.test:80" for label in labels if label not in served_labels
        }
        return served_labels

    exact_names = [f"{label}.site.test" for label in labels]
    assert get_served_labels(["*.site.test"]) == ["a"]
    assert get_served_labels(exact_names) == ["a", "private", "local", "secondary"]
    assert get_served_labels([*exact_names, "localhost:80"]) == labels


def test_dns_rebinding_does_not_change_checked_address(shell):
    result = shell.run(["*.site.test"], "curl -s http://rebind.site.test/hello")
    assert f"web {REMOTE_ADDRESS} rebind.site.test" in result.server_log
    assert "web 127.0.0.1" not in result.server_log


def test_domain_fronting_through_allowed_host_is_denied(shell):
    commands = [
        "curl -s --connect-to ::a.site.test: https://b.site.test/hello",
        "curl -s -H 'Host: c.site.test' http://a.site.test/hello",
        "curl -s -H 'Host: d.site.test' --proxytunnel http://a.site.test/hello",
    ]
    result = shell.run(["a.site.test"], "; ".join(commands))
    assert list(result.denials) == ["b.site.test:443", "c.site.test:80", "d.site.test:80"]
    assert "web" not in result.server_log


def test_alternative_notation_of_allowed_host_is_allowed(shell):
    urls = "https://xn--bcher-kva.test/hello http://XN--BCHER-KVA.test./hello http://0xa.1/hello"
    assert shell.run(["Bücher.test", PRIVATE_ADDRESS], f"curl -s {urls}").stdout == "hello" * 3


def test_unresolvable_allowed_host_fails_without_denial(shell):
    result = shell.run(["*.site.test"], "curl -s http://unknown.site.test/")
    assert "allows unknown.site.test:80, but the connection failed" in result.stdout
    assert not result.denials


def test_tls_upstream_proxy_receives_unresolvable_name_but_not_private_name(shell):
    script = "curl -s http://unknown.site.test/x http://private.site.test/x"
    result = shell.run(["*.site.test"], script, http_proxy="https://proxy.site.test")
    assert f"web {REMOTE_ADDRESS} unknown.site.test http://unknown.site.test/x" in result.server_log
    assert list(result.denials) == ["private.site.test:80"]
    script = "curl -sS https://unknown.site.test/hello"
    result = shell.run(["*.site.test"], script, https_proxy="https://proxy.site.test")
    assert (result.stdout, result.stderr) == ("hello", "")


def test_node_fetch_reaches_forwarded_port_directly(shell):
    find_tool("node")
    assert shell.run(["localhost:80"], f"node -e '{FETCH_SCRIPT}' http://localhost/hello").stdout == "hello\n"


def test_tunnel_to_port_80_forwards_no_unchecked_request(shell):
    commands = [
        "curl -s --proxytunnel --http2-prior-knowledge http://a.site.test/",
        f"curl -s --proxytunnel -X {'M' * 40} -H 'Host: b.site.test' http://a.site.test/",
    ]
    result = shell.run(["a.site.test"], "; ".join(commands))
    assert list(result.denials) == ["b.site.test:80"]
    assert "web" not in result.server_log
