from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.sandbox.result import OutputCapture


@settings(derandomize=True, max_examples=200, database=None)
@given(st.lists(st.binary(min_size=1, max_size=9)), st.integers(0, 30))
def test_output_capture_is_independent_of_chunk_boundaries(chunks, max_bytes):
    capture, output = OutputCapture(max_bytes), b"".join(chunks)
    for chunk in chunks:
        capture.append(chunk)
    notice = b"\n[... %d bytes omitted ...]\n" % (len(output) - max_bytes)
    truncated_output = output[: max_bytes // 2] + notice + output[len(output) - (max_bytes + 1) // 2 :]
    assert capture.get_bytes() == (truncated_output if len(output) > max_bytes else output)
