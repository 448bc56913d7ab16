"""Python's packaging tools, pytest, multiprocessing and asyncio work in a sandbox."""

from support.marks import require_platform

require_platform("linux", "darwin")

import subprocess
import sys
import zipfile

import pytest
from support.marks import find_tool
from support.probes import list_directory, write_file

from stockade import Policy

POOL_SCRIPT = """
import multiprocessing, sys
from multiprocessing import shared_memory

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2) as pool, context.Manager() as manager:
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.unlink()
        print(manager.list(pool.map(abs, [-1, -2])))
"""
ASYNCIO_SCRIPT = """
import asyncio, sys, time

async def echo_line(reader, writer):
    writer.write(await reader.readline())
    writer.close()

async def request_echo(connection):
    reader, writer = await connection
    writer.write(b"echo\\n")
    return await reader.readline()

async def main():
    await asyncio.to_thread(time.sleep, 0.2)  # The delay makes the thread wake a waiting event loop.
    child = await asyncio.create_subprocess_exec("echo", "child", stdout=asyncio.subprocess.PIPE)
    tcp_server = await asyncio.start_server(echo_line, "localhost", 0)
    unix_server = await asyncio.start_unix_server(echo_line, "server.sock")
    port = tcp_server.sockets[0].getsockname()[1]
    tcp_reply = await request_echo(asyncio.open_connection("localhost", port))
    unix_reply = await request_echo(asyncio.open_unix_connection("server.sock"))
    print((await child.communicate())[0], tcp_reply, unix_reply)

asyncio.run(main())
"""
INNER_TEST_MODULE = """
import http.server, sqlite3, threading, urllib.request

def test_sqlite_in_tmp_path_enables_wal(tmp_path, capfd):
    database = sqlite3.connect(tmp_path / "data.db")
    assert database.execute("pragma journal_mode=wal").fetchone() == ("wal",)

def test_http_server_on_loopback_responds():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.handle_request).start()
    assert b"test_inner" in urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}").read()
"""


@pytest.fixture
def wheel_directory(environment):
    (directory := environment.outside / "wheels").mkdir()
    with zipfile.ZipFile(directory / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "def main(): print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ngreet = greeting:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"greeting-1.0.dist-info/{name}", text)
    return directory


def test_pip_in_new_venv_installs_wheel(sandboxed_shell, wheel_directory):
    script = '"$1" -m venv .venv; .venv/bin/pip install -q --no-index -f "$2" greeting; .venv/bin/greet'
    assert sandboxed_shell(script, sys.executable, wheel_directory) == "hello\n"


@pytest.mark.parametrize("cache_state", ["absent", "populated-by-host"])
def test_uv_installs_wheel_that_runs_on_host(environment, sandboxed_shell, wheel_directory, cache_state):
    script = '"$1" venv -q -p "$2"; "$1" pip install -q --no-index -f "$3" greeting; .venv/bin/greet'
    args = [find_tool("uv"), sys.executable, wheel_directory]
    if cache_state != "absent":
        subprocess.run(["sh", "-ec", script, "sh", *args], cwd=environment.outside, check=True)
    assert sandboxed_shell(script, *args) == "hello\n"
    assert subprocess.check_output([environment.workspace / ".venv/bin/greet"]) == b"hello\n"


def test_pytest_with_files_and_server_passes(environment, sandboxed_shell):
    write_file(environment.workspace / "test_inner.py", INNER_TEST_MODULE)
    assert "2 passed" in sandboxed_shell('PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$1" -m pytest -q', sys.executable)


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_pool_returns_results(environment, sandboxed_shell, start_method):
    assert (
        sandboxed_shell(
            '"$@"', sys.executable, write_file(environment.workspace / "pool.py", POOL_SCRIPT), start_method
        )
        == "[1, 2]\n"
    )


def test_asyncio_threads_subprocesses_and_servers_succeed(sandboxed_shell):
    assert (
        sandboxed_shell('"$1" -c "$2"', sys.executable, ASYNCIO_SCRIPT)
        == "b'child\\n' b'echo\\n' b'echo\\n'\n"
    )


def test_venv_in_temp_directory_is_usable_and_unchanged(environment, sandboxed_shell, host_temp_directory):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", host_temp_directory / "env"], check=True)
    (site_packages,) = (host_temp_directory / "env/lib").rglob("site-packages")
    write_file(site_packages / "greeting.py", "print('hello', __import__('sys').prefix.endswith('env'))")
    assert (
        sandboxed_shell('"$1" -c "import greeting"', host_temp_directory / "env/bin/python") == "hello True\n"
    )
    assert list_directory(site_packages) == ["greeting.py"]


def test_client_with_venv_in_temp_directory_runs_command(environment, host_temp_directory):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", host_temp_directory / "env"], check=True)
    (site_packages,) = (host_temp_directory / "env/lib").rglob("site-packages")
    write_file(
        site_packages / "stockade.pth", sys.modules[Policy.__module__].__file__.rpartition("/stockade/")[0]
    )
    python = host_temp_directory / "env/bin/python"
    argv = [python, *environment.build_cli_argv("--", python, "-c", "print('hello')")[1:]]
    assert subprocess.check_output(argv, cwd=environment.workspace) == b"hello\n"
