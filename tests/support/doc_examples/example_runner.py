"""Runs the manual's examples in a test home directory and project, on the fake network."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.probes import write_file

# The files that the examples expect.
_HOME_FILES = {
    ".codex/config.toml": 'model = "any"\nsandbox_mode = "workspace-write"\n',
    ".ssh/id_ed25519": "the key",
    "src/shared/kept": "",
    "src/shared-lib/kept": "",
    # A fake psql, which shows that the port is reachable without needing a database.
    "bin/psql": '#!/bin/sh\nexec curl -fsS "http://$2:5432/hello"\n',
}
_PROJECT_FILES = {
    "Makefile": "test:\n\ttouch tested\ninstall:\n\ttouch ../shared/installed\n",
    "configure": "#!/bin/sh\ntouch config.status\n",
    "package.json": json.dumps({"dependencies": {"tiny": "1.0.0"}, "scripts": {"dev": "true"}}),
    "requirements.txt": "tiny\n",
    "test_app.py": "def test_app():\n    pass\n",
}


class ExampleRunner:
    def __init__(self, environment, fake_network):
        self.home = environment.home
        self.project = environment.home / "src/app"
        self._nsenter_argv = fake_network.nsenter_argv
        for directory, files in ((self.home, _HOME_FILES), (self.project, _PROJECT_FILES)):
            for name, text in files.items():
                write_file(directory / name, text).chmod(0o755 if text.startswith("#!") else 0o644)
        write_file(self.home / ".config/stockade/config.toml", f"waive = {json.dumps(environment.gaps)}")
        environment.create_repository(self.project)
        environment.run_git("update-ref", "refs/stockade/kept/NAME", "HEAD", cwd=self.project)
        write_file(self.project / "tracked.txt", "changed, and ready to commit")
        self._environ = {
            **os.environ,
            **fake_network.environ,
            "PATH": os.pathsep.join([str(self.home / "bin"), fake_network.environ["PATH"]]),
            "PIP_TARGET": str(self.project / "packages"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def run_shell_line(self, line):
        """Run a shell line in the project. stdout and stderr are merged, as on a terminal."""
        return self._run_in_project(["sh", "-c", line], "")

    def run_program(self, source):
        """Run Python in the project, with "y" as its input."""
        return self._run_in_project(
            [sys.executable, Path(__file__).with_name("block_program.py"), source], "y\n"
        )

    def _run_in_project(self, argv, input_text):
        return subprocess.run(
            [*self._nsenter_argv, f"--wd={self.project}", *argv],
            env=self._environ,
            input=input_text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
