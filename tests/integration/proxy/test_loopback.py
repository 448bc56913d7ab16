"""`--allow-host localhost:PORT` and `--publish`, in a sandbox that has its own loopback interface."""

import queue
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.proxy.proxy_fixture import LoopbackServer, echo_data, read_until_eof

import stockade
from stockade.common.errors import PolicyError, StockadeError
from stockade.policy.model import Policy

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="only a Linux sandbox has its own loopback interface"
)

ECHO_CLIENT_SCRIPT = """
import socket, sys
for target in sys.argv[1:]:
    host, _, port = target.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), timeout=20) as sock:
            sock.sendall(b"echo")
            print(sock.recv(4).decode() or "refused")
    except ConnectionError:
        print("refused")
"""
HTTP_SERVER_SCRIPT = """
import http.server, socket, sys
http.server.HTTPServer.address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
server = http.server.HTTPServer((sys.argv[1], int(sys.argv[2])), http.server.SimpleHTTPRequestHandler)
print(flush=True)
server.serve_forever()
"""
PROXY_REQUEST_SCRIPT = """
import sys, urllib.request
input()
try:
    urllib.request.urlopen(f"http://{sys.argv[1]}/")
except OSError:
    pass
"""


def open_sandbox(workspace, **policy_fields):
    return stockade.Sandbox(Policy(workspace, **policy_fields))


def run_echo_client(sandbox, *targets):
    argv = [sys.executable, "-c", ECHO_CLIENT_SCRIPT, *targets]
    return sandbox.run(argv, capture_output=True, text=True).stdout.split()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_forwarded_port_is_reachable_without_proxy_variables(tmp_path, echo_server, host):
    with (
        LoopbackServer(echo_data) as other_server,
        open_sandbox(tmp_path, allow_hosts=[f"{host}:{echo_server.port}"]) as sandbox,
    ):
        targets = (
            f"localhost:{echo_server.port}",
            echo_server.authority,
            other_server.authority,
            f"127.0.0.2:{echo_server.port}",
        )
        assert run_echo_client(sandbox, *targets) == ["echo", "echo", "refused", "refused"]


def test_forwarded_port_without_host_service_refuses_connection(tmp_path):
    with open_sandbox(tmp_path, allow_hosts=[target := f"localhost:{find_free_port()}"]) as sandbox:
        assert run_echo_client(sandbox, target) == ["refused"]


def test_localhost_without_port_allows_no_host_service(tmp_path, http_server):
    script = f"curl -s {http_server.url}; curl -s --noproxy '' {http_server.url}"
    with open_sandbox(tmp_path, allow_hosts=["localhost"]) as sandbox:
        result = sandbox.run(script, shell=True, capture_output=True, text=True)
    assert f"--allow-host {http_server.authority}" in result.stdout
    assert not http_server.requests


def test_data_written_just_before_command_exit_is_delivered(tmp_path):
    received_data = queue.Queue()
    with LoopbackServer(lambda sock, *_: received_data.put(read_until_eof(sock))) as server:
        script = f"head -c 1000000 /dev/zero >/dev/tcp/127.0.0.1/{server.port}"
        with open_sandbox(tmp_path, allow_hosts=[server.authority]) as sandbox:
            sandbox.run(["bash", "-c", script], check=True)
        assert len(received_data.get(timeout=10)) == 1_000_000


@pytest.mark.parametrize("bind_address", ["127.0.0.1", "0.0.0.0", *["::1"] * has_ipv6()])
def test_published_port_is_reachable_only_on_host_loopback(tmp_path, bind_address):
    (tmp_path / "page").write_text("inside")
    port = find_free_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with open_sandbox(tmp_path, publish=[port]) as sandbox:
        with pytest.raises(OSError, match=r"reset|closed"):
            opener.open(f"http://127.0.0.1:{port}/page")
        server = sandbox.spawn(
            [sys.executable, "-c", HTTP_SERVER_SCRIPT, bind_address, str(port)], stdout=subprocess.PIPE
        )
        server.stdout.readline()
        assert opener.open(f"http://127.0.0.1:{port}/page").read() == b"inside"
        with ThreadPoolExecutor(4) as pool:
            pages = pool.map(lambda _: opener.open(f"http://localhost:{port}/page").read(), range(40))
        assert set(pages) == {b"inside"}
        with pytest.raises(ConnectionRefusedError):  # A listener on 0.0.0.0 would accept.
            socket.create_connection(("127.0.0.2", port))
        server.stdout.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_publishing_used_or_forwarded_port_raises(tmp_path, echo_server):
    with pytest.raises(
        StockadeError, match=f"port {echo_server.port} for --publish.*stop the process that uses"
    ):
        open_sandbox(tmp_path, publish=[echo_server.port]).run(["true"])
    with pytest.raises(PolicyError, match="both published"):
        open_sandbox(tmp_path, publish=[3000], allow_hosts=["localhost:3000"]).run(["true"])


def test_concurrent_command_results_have_separate_denials(tmp_path):
    with open_sandbox(tmp_path, allow_hosts=["localhost"]) as sandbox:
        first_process = sandbox.spawn(
            [sys.executable, "-c", PROXY_REQUEST_SCRIPT, "first.invalid"], stdin=subprocess.PIPE
        )
        second_result = sandbox.run(
            [sys.executable, "-c", PROXY_REQUEST_SCRIPT, "second.invalid"], input=b"\n"
        )
        first_process.communicate(b"\n")
        assert first_process.denials_in(b"") == first_process.denials
    assert [denial.target for denial in second_result.denials] == ["second.invalid:80"]
    assert [denial.target for denial in first_process.denials] == ["first.invalid:80"]
