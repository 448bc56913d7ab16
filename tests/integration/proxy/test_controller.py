"""The lifecycle of the proxy process, and the assignment of denials to commands."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest
from support.proxy.proxy_fixture import ProxyFixture, build_auth_header, read_until_eof

from stockade.proxy import process_supervisor

TESTS_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def get_proxy_process(proxy):
    return proxy.controller._supervisor._process


def start_python(code, **options):
    code = f"import sys; sys.path.insert(0, {TESTS_DIRECTORY!r})\n{code}"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, **options)


def test_proxy_starts_on_demand_without_token_in_argv_and_exits_on_close(http_server):
    with ProxyFixture(["localhost"]) as proxy:
        time.sleep(0.05)
        assert get_proxy_process(proxy) is None
        assert b" 200 " in proxy.send_request(http_server.url)
        process = get_proxy_process(proxy)
        assert proxy.token not in " ".join(process.args)
    assert process.poll() == 0
    proxy.controller.close()
    with pytest.raises(ConnectionRefusedError):
        proxy.connect()


def test_killed_proxy_is_restarted(http_server):
    with ProxyFixture(["localhost"]) as proxy:
        proxy.send_request(http_server.url)
        first_process = get_proxy_process(proxy)
        first_process.kill()
        first_process.wait()
        assert b" 200 " in proxy.send_request(http_server.url)


def test_proxy_start_failure_returns_502(monkeypatch, http_server):
    monkeypatch.setattr(process_supervisor, "_BOOTSTRAP_CODE", "raise SystemExit(1)")
    with ProxyFixture(["localhost"]) as proxy:
        assert proxy.send_request(http_server.url).startswith(b"HTTP/1.1 502 ")
    assert not http_server.requests


@pytest.mark.parametrize("should_fork", [False, True] if hasattr(os, "fork") else [False])
def test_proxy_exits_when_client_process_is_killed(echo_server, should_fork):
    code = f"""
import os
from support.proxy.proxy_fixture import ProxyFixture
proxy = ProxyFixture(["localhost"])
print(proxy.address[1], proxy.build_request({echo_server.authority!r}, method="CONNECT").hex(), flush=True)
input()
if not ({should_fork} and os.fork()):
    print("ready", flush=True)
sys.stdin.read()
"""
    with start_python(code, stdin=subprocess.PIPE) as client_process:
        port, request_hex = client_process.stdout.readline().split()
        with socket.create_connection(("127.0.0.1", int(port)), timeout=20) as tunnel:
            tunnel.sendall(bytes.fromhex(request_hex))
            assert b" 200 " in tunnel.recv(100)
            print(file=client_process.stdin, flush=True)
            assert client_process.stdout.readline() == "ready\n"
            client_process.kill()
            with contextlib.suppress(ConnectionResetError):
                assert read_until_eof(tunnel) == b""


def test_proxy_imports_no_module_from_workspace(tmp_path, monkeypatch, http_server):
    marker_path = tmp_path / "imported"
    for module_name in ("h11", "asyncio", "sitecustomize", "stockade"):
        (tmp_path / module_name).mkdir()
        (tmp_path / module_name / "__init__.py").write_text(f"open({str(marker_path)!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with ProxyFixture(["localhost"], {"PYTHONPATH": str(tmp_path)}, workspace=tmp_path) as proxy:
        assert b" 200 " in proxy.send_request(http_server.url)
    assert not marker_path.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="socketpair() requires the `socket` module on Windows")
def test_controller_import_loads_no_slow_module():
    code = """
initial_modules = set(sys.modules)
import stockade.proxy.controller
print(*set(sys.modules) - initial_modules)
"""
    loaded_modules = set(start_python(code).communicate()[0].split())
    assert "stockade.proxy.controller" in loaded_modules
    assert not {"asyncio", "h11", "idna", "socket", "subprocess", "re", "enum", "typing"} & loaded_modules


def test_concurrent_commands_get_separate_denials(proxy):
    controller = proxy.controller

    def send_denied_request(command_id, host_label):
        auth_header = build_auth_header(controller.add_command_id(proxy.env, command_id))
        proxy.send_request(f"http://{host_label}.invalid/", auth_header=auth_header)

    def get_denied_labels(command_id):
        return [denial.target.partition(".")[0] for denial in controller.get_denials(command_id)]

    first_id, second_id = controller.register_command(), controller.register_command()
    send_denied_request(first_id, "one")
    send_denied_request(first_id, "one")
    send_denied_request(second_id, "two")
    proxy.send_request("http://anonymous.invalid/")
    assert get_denied_labels(first_id) == ["one", "anonymous"]
    controller.unregister_command(first_id)
    send_denied_request(first_id, "daemon")
    assert get_denied_labels(first_id) == ["one", "anonymous"]
    third_id = controller.register_command()
    assert get_denied_labels(second_id) == ["two", "anonymous", "daemon"]
    assert get_denied_labels(third_id) == []


def test_denial_is_recorded_before_first_response_byte(proxy):
    for index in range(100):
        with proxy.capture_denials() as denials, proxy.connect() as sock:
            sock.sendall(proxy.build_request(f"http://host{index}.invalid/"))
            sock.recv(1)
        assert [denial.target for denial in denials] == [f"host{index}.invalid:80"]
