"""The framing of requests, and the validation of the runner's untrusted replies."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.backends import runner_protocol


@settings(derandomize=True, max_examples=300, database=None)
@given(
    st.binary(max_size=40)
    | st.binary(min_size=runner_protocol.REPLY.size, max_size=runner_protocol.REPLY.size)
)
def test_decode_reply_of_arbitrary_bytes_returns_bounded_values_or_raises(data):
    try:
        reply_type, _, value = runner_protocol.decode_reply(data)
    except runner_protocol.RunnerLostError as error:
        assert "runner" in str(error)
    else:
        assert reply_type in (
            runner_protocol.STARTED,
            runner_protocol.NOT_STARTED,
            runner_protocol.BAD_CWD,
            runner_protocol.EXITED,
        )
        assert -256 < value < 1 << 32


def test_read_request_with_partial_reads_returns_whole_request():
    request = (runner_protocol.START, 1, ["caf\udce9", "é"], {b"A": b"1"})
    stream = io.BytesIO(runner_protocol.encode_request(request) * 2)
    assert (
        runner_protocol.read_request(lambda _: stream.read(1))
        == runner_protocol.read_request(stream.read)
        == request
    )
    with pytest.raises(EOFError):
        runner_protocol.read_request(stream.read)
