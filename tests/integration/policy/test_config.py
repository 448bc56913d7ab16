"""Config files in a process whose locale is not UTF-8."""

import os
import subprocess

from support.environment import STOCKADE_ARGV
from support.marks import requires_linux
from support.probes import write_file


@requires_linux
def test_non_ascii_path_in_c_locale_is_protected_or_rejected(environment):
    def run_explain(*args):
        argv = [STOCKADE_ARGV[0], "-X", "utf8=0", *STOCKADE_ARGV[1:], "explain", "-C", environment.workspace]
        return subprocess.run(
            [*argv, *args], env=os.environ | {"LC_ALL": "C"}, capture_output=True, text=True
        )

    write_file(environment.workspace / ".git/config", "[core]\nhooksPath = données")
    write_file(environment.workspace / ".git/HEAD", "")
    assert "core.hooksPath" in run_explain("données/pre-commit").stdout
    result = run_explain("--config", write_file(environment.outside / "config.toml", 'hidden = ["données"]'))
    assert result.returncode == 125 and "LC_ALL=C.UTF-8" in result.stderr
