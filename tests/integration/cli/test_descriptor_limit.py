import subprocess

import pytest
from support.marks import requires_linux
from support.probes import TIMEOUT_SECONDS


@requires_linux
@pytest.mark.parametrize("max_open_files", range(7, 13))
def test_run_with_too_few_descriptors_fails_without_traceback(environment, max_open_files):
    argv = ["sh", "-c", f'ulimit -n {max_open_files}; exec "$@"', "sh", *environment.build_cli_argv("true")]
    result = subprocess.run(
        argv, cwd=environment.workspace, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 125
    assert result.stderr.startswith("stockade: ")
    assert "Traceback" not in result.stderr
