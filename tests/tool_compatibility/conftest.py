import subprocess

import pytest


@pytest.fixture
def sandboxed_shell(environment):
    """A function that runs a shell script under `stockade run`, asserts success and returns its output."""

    def run_script(script, *args, **options):
        result = environment.run_cli(
            "--", "sh", "-ec", script, "sh", *args, stderr=subprocess.PIPE, **options
        )
        assert result.returncode == 0, result.stderr + result.stdout
        return result.stdout

    return run_script
