"""Signal handlers and other threads that use the sandbox while a command is starting."""

import signal
import threading

import pytest

from stockade import Policy, Sandbox, StockadeError


@pytest.mark.parametrize(
    ("method_name", "expected_status"), [("terminate", -signal.SIGTERM), ("kill", -signal.SIGKILL)]
)
def test_signal_handler_during_start_terminates_other_command(
    sandbox, monkeypatch, method_name, expected_status
):
    process = sandbox.spawn(["sleep", "100"])
    request_channel = sandbox._lifecycle._resources.instance._request_channel
    original_send_bytes = request_channel.send_bytes

    def send_with_interruption(data, fds):
        """Simulate a signal handler, which runs on the interrupted thread, in the middle of a request."""
        monkeypatch.undo()
        original_send_bytes(data[:-1], fds)
        getattr(process, method_name)()
        original_send_bytes(data[-1:])

    monkeypatch.setattr(request_channel, "send_bytes", send_with_interruption)
    assert sandbox.run(["echo", "complete"], capture_output=True).stdout == b"complete\n"
    assert process.wait(20) == expected_status


def test_signal_handler_during_start_closes_sandbox(tmp_path, monkeypatch):
    sandbox = Sandbox(Policy(tmp_path))
    instance = sandbox._lifecycle._resources.instance
    original_repair = instance.repair_if_stale
    monkeypatch.setattr(instance, "repair_if_stale", lambda: (sandbox.close(), original_repair())[1])
    errors = []

    def run_command():
        try:
            sandbox.run(["touch", "ran"])
        except StockadeError as error:
            errors.append(str(error))

    (thread := threading.Thread(target=run_command, daemon=True)).start()
    thread.join(10)
    assert (errors, list(tmp_path.iterdir())) == (["this sandbox is closed"], [])


def test_start_after_concurrent_rebuild_is_retried(tmp_path, monkeypatch):
    with Sandbox(Policy(tmp_path)) as sandbox:
        instance = sandbox._lifecycle._resources.instance
        original_start = instance.start_command

        def start_after_rebuild(command):
            instance.is_runner_lost = True
            (thread := threading.Thread(target=sandbox.run, args=[["touch", "first"]])).start()
            thread.join()
            return original_start(command)

        monkeypatch.setattr(instance, "start_command", start_after_rebuild)
        sandbox.run(["touch", "second"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
