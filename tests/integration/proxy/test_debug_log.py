"""The proxy's lines in the debug log. A process starts its log only once, so each test uses a subprocess."""

import base64
import os
import re
import subprocess
import sys

import pytest
from support.marks import requires_linux

TESTS_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
CLIENT_PROCESS_SCRIPT = """
from support.proxy.proxy_fixture import HttpHandler, LoopbackServer, ProxyFixture, read_head
from stockade.common.debug_log import flush_debug_log, start_client_log

def reject_request(sock, *_):
    read_head(sock)
    sock.sendall(b"HTTP/1.1 407 Proxy Authentication Required\\r\\nContent-Length: 0\\r\\n\\r\\n")

start_client_log()
with LoopbackServer(HttpHandler) as server, LoopbackServer(reject_request) as upstream:
    environ = {"ALL_PROXY": f"http://SECRET-user:SECRET-password@{upstream.authority}"}
    with ProxyFixture([server.authority, "192.0.2.1"], environ) as proxy:
        def assert_status(expected_status, *args, **options):
            assert proxy.send_request(*args, **options).startswith(b"HTTP/1.1 %d " % expected_status)

        assert_status(200, server.url + "/SECRET-path?SECRET-query", "X: SECRET-header")
        assert_status(403, "http://denied.invalid/SECRET-path?SECRET-query", "X: SECRET-header")
        assert_status(403, server.url, host="other.invalid")
        assert_status(400, server.url, "Invalid Name: SECRET-header")
        assert_status(400, "http://SECRET-user@denied.invalid/", host="denied.invalid")
        assert_status(407, server.url, auth_header="Proxy-Authorization: Basic SECRET")
        assert_status(502, "192.0.2.1:443", method="CONNECT")
        process = proxy.controller._supervisor._process
        process.kill()
        process.wait()
        assert_status(403, "restarted.invalid:443", method="CONNECT")
flush_debug_log()
print(server.port, process.pid, proxy.token, proxy.auth_header.split()[-1])
"""


class LoggedRun:
    """The debug log of `CLIENT_PROCESS_SCRIPT`, and the values that the code prints."""

    def __init__(self, log_path):
        code = f"import sys; sys.path.insert(0, {TESTS_DIRECTORY!r})\n{CLIENT_PROCESS_SCRIPT}"
        env = os.environ | {"STOCKADE_DEBUG": str(log_path)}
        output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        self.server_port, self.killed_pid, self.token, self.encoded_credentials = output.split()
        self.log = log_path.read_text()


@pytest.fixture(scope="module")
def logged_run(tmp_path_factory):
    return LoggedRun(tmp_path_factory.mktemp("log") / "debug.log")


def test_log_reports_start_and_restart(logged_run):
    started_pids = re.findall(r" proxy main: started with PID (\d+)", logged_run.log)
    assert len(started_pids) == 2
    assert started_pids[0] == logged_run.killed_pid
    assert re.findall(r"restarting the proxy: PID (\d+) exited", logged_run.log) == [logged_run.killed_pid]


def test_log_reports_each_decision_with_target_and_reason(logged_run):
    port = logged_run.server_port
    decisions = re.findall(r" proxy \w+: ((?:allowed|denied) .*)", logged_run.log)
    expected_prefixes = [
        f"allowed 127.0.0.1:{port}: the host matches",
        "denied denied.invalid:80: no allow_hosts entry matches",
        f"allowed 127.0.0.1:{port}: the host matches",
        f"denied other.invalid:{port}: the Host header differs",
        "allowed 192.0.2.1:443: the host matches",
        "denied restarted.invalid:443: no allow_hosts entry matches",
    ]
    for decision, expected_prefix in zip(decisions, expected_prefixes, strict=True):
        assert decision.startswith(expected_prefix)
    assert "status 407" in logged_run.log


def test_log_omits_paths_queries_headers_and_credentials(logged_run):
    upstream_credentials = base64.b64encode(b"SECRET-user:SECRET-password").decode()
    assert "status 400" in logged_run.log
    for secret in ("SECRET", upstream_credentials, logged_run.token, logged_run.encoded_credentials):
        assert secret.lower() not in logged_run.log.lower()


@requires_linux
def test_log_of_real_sandbox_reports_forwarded_connection(environment, echo_server):
    environment.require_namespaces("port forwarding")
    environment.monkeypatch.setenv("STOCKADE_DEBUG", "1")
    script = f"echo data >/dev/tcp/127.0.0.1/{echo_server.port}"
    result = environment.run_cli(f"--allow-host={echo_server.authority}", "--", "bash", "-c", script)
    assert result.returncode == 0, result.stderr
    assert f"allowed {echo_server.authority}: the port is forwarded" in result.stderr
