"""Error message parsing. For programs that CI lacks, the samples are model-written in their formats."""

import itertools
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marks import requires_posix

from stockade.denials.error_parser import SCAN_WINDOW_BYTES, parse_failures

deterministic_settings = settings(derandomize=True, max_examples=150, deadline=None, database=None)
EROFS_TEXT = "Read-only file system"


def parse_message(text):
    return [
        (failure.error, failure.target) for failure in parse_failures([text.encode(errors="surrogateescape")])
    ]


@pytest.mark.parametrize(
    ("message", "expected_error", "expected_target"),
    [
        ("open /opt/a b/go.sum: read-only file system", "EROFS", "/opt/a b/go.sum"),
        ("go: creating work dir: mkdir /opt/x: read-only file system", "EROFS", "/opt/x"),
        ("zsh: read-only file system: /opt/x", "EROFS", "/opt/x"),
        (f"bash: line 1: my file: {EROFS_TEXT}", "EROFS", "my file"),
        (f"sh: 1: cannot create my file: {EROFS_TEXT}", "EROFS", "my file"),
        (f"touch: cannot touch \u2018/opt/\u00e9\u2019: {EROFS_TEXT}", "EROFS", "/opt/\u00e9"),
        (f"\x1b[31mtouch: cannot touch '/x'\x1b[0m: {EROFS_TEXT}\r\n", "EROFS", "/x"),
        (f"java.io.FileNotFoundException: /opt/x ({EROFS_TEXT})", "EROFS", "/opt/x"),
        (f"-e:1:in `write': {EROFS_TEXT} @ rb_sysopen - /opt/x (Errno::EROFS)", "EROFS", "/opt/x"),
        (
            f"error: failed to create directory `/x`\n\nCaused by:\n  {EROFS_TEXT} (os error 30)\n",
            "EROFS",
            "/x",
        ),
        (f"error: Failed to create directory `/x`\n  Caused by: {EROFS_TEXT} (os error 30)", "EROFS", "/x"),
        (f"fatal: Unable to create '/r/.git/index.lock': {EROFS_TEXT}", "EROFS", "/r/.git/index.lock"),
        (f"Error: EROFS: {EROFS_TEXT.lower()}, open '/opt/it's'", "EROFS", "/opt/it's"),
        ("touch: /opt/x: Operation not permitted", "EPERM", "/opt/x"),
        (r"Set-Content : Access to the path 'C:\new\it's.txt' is denied.", "EACCES", r"C:\new\it's.txt"),
        (r"PermissionError: [WinError 5] Access is denied: 'C:\\new\\t'", "EACCES", r"C:\new\t"),
        (r"open C:\a b\c: Access is denied.", "EACCES", r"C:\a b\c"),
        ("Error: connect ENETUNREACH 192.0.2.1:80 - Local (0.0.0.0:0)", "network", "192.0.2.1:80"),
        ("dial tcp [2001:db8::1]:443: connect: network is unreachable", "network", "[2001:db8::1]:443"),
        ("Error: connect ECONNREFUSED ::1:5432", "network", "[::1]:5432"),
        ("curl: (6) Could not resolve host: example.com", "network", "example.com"),
        ("Error: getaddrinfo EAI_AGAIN example.com", "network", "example.com"),
        ("dial unix /run/x.sock: connect: permission denied", "EACCES", "/run/x.sock"),
        (
            "Cannot connect to the Docker daemon at unix:///run/d.sock. Is it up?",
            "ECONNREFUSED",
            "/run/d.sock",
        ),
    ],
)
def test_error_message_yields_error_and_target(message, expected_error, expected_target):
    assert parse_message(message) == [(expected_error, expected_target)]


@pytest.mark.parametrize(
    "message",
    [
        "wrote /etc/hosts",
        f"/usr/lib/errno.h:35:#define EROFS 30 /* {EROFS_TEXT} */",
        f"error: something went wrong: {EROFS_TEXT}",
        "Access is denied.",
        "git@example.com: see /etc/hosts if you get Permission denied",
    ],
)
def test_message_without_subject_path_yields_nothing(message):
    assert parse_message(message) == []


@requires_posix
@deterministic_settings
@given(st.binary(min_size=1, max_size=30).map(os.fsdecode))
def test_arbitrary_file_name_in_python_error_is_recovered(name):
    assert ("EROFS", name) in parse_message(f"OSError: {OSError(30, EROFS_TEXT, name)}")


@deterministic_settings
@given(
    st.lists(
        st.sampled_from([*"'\"`\\$:/ \n\0\udcff", ": ", EROFS_TEXT, " to ", "\\377", "connect", "(os error"])
    )
)
def test_arbitrary_output_never_raises(fragments):
    assert len(parse_message("".join(fragments))) <= 2 * len(fragments)


def test_long_output_is_scanned_only_at_start_and_end():
    padding = "x\n" * SCAN_WINDOW_BYTES
    text = padding.join(
        f"touch: cannot touch '/{name}': {EROFS_TEXT}\n" for name in ("head", "middle", "tail")
    )
    assert parse_message(text) == [("EROFS", "/head"), ("EROFS", "/tail")]


def test_each_stream_has_separate_cpu_time_limit(monkeypatch):
    monkeypatch.setattr("time.thread_time", itertools.count(step=0.01).__next__)
    long_output = "".join(f"touch: cannot touch '/{index}': {EROFS_TEXT}\n" for index in range(100))
    failures = parse_failures([long_output.encode(), f"touch: cannot touch '/last': {EROFS_TEXT}".encode()])
    assert len(failures) < 10 and failures[-1].target == "/last"


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "fragment", ["'", " '", "''", " '\\", ' "', " `", "$'a'", ": Cannot open", "connect to host "]
)
def test_lines_crafted_for_backtracking_parse_within_timeout(fragment):
    lines = (f"{index} {fragment * (1900 // len(fragment))}x: {EROFS_TEXT}\n" for index in range(120))
    assert len(parse_message("".join(lines))) <= 200
