import os
import threading

from stockade.common import debug_log_writer


def test_wait_for_relay_after_earlier_timeout_waits_for_new_lines(tmp_path, monkeypatch):
    log_path = tmp_path / "debug.log"
    writer = debug_log_writer.ClientLogWriter(str(log_path))
    is_relay_allowed = threading.Event()
    encode_line = debug_log_writer._encode_line
    monkeypatch.setattr(
        debug_log_writer, "_encode_line", lambda text: is_relay_allowed.wait() and encode_line(text)
    )

    monkeypatch.setattr(debug_log_writer, "_FLUSH_TIMEOUT_SECONDS", 0.01)
    os.write(writer.pipe_fd, b"first\n")
    writer.wait_for_relay()
    assert log_path.read_text() == ""

    monkeypatch.setattr(debug_log_writer, "_FLUSH_TIMEOUT_SECONDS", 20)
    os.write(writer.pipe_fd, b"second\n" * 500)
    is_relay_allowed.set()
    writer.wait_for_relay()
    assert log_path.read_text() == "first\n" + "second\n" * 500
