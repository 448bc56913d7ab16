"""An isolated test environment: a home directory, a workspace and a directory outside both."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from stockade import CannotEnforce, Policy, Sandbox, SetupRequired
from support.marks import IS_LINUX, find_tool, is_inaccessible
from support.probes import TIMEOUT_SECONDS, write_file

STOCKADE_ARGV = [sys.executable, "-I", "-m", "stockade"]
# Gaps that depend on the policy. Every other gap depends only on the host.
_POLICY_GAPS = {"protected.links", "protected.names", "secrets.workspace"}
# The names that other platforms use for a gap that a test declares.
_GAP_ALIASES = {
    "writes.files": ("writes.acl", "writes.token", "writes.canary"),
    "protected.names": ("protected.acl", "protected.canary", "protected.files", "protected.folders"),
    "secrets.files": ("secrets.account", "secrets.acl", "secrets.canary"),
    "secrets.names": ("secrets.account", "secrets.acl"),
    "secrets.workspace": ("secrets.account", "secrets.acl"),
    "network.ip": ("network.advisory", "network.filter"),
    "processes.signals": ("processes.account", "processes.host"),
}
_KEPT_VARIABLES = """
    PATH PATHEXT LANG LC_ALL CI SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC TEMP TMP PROGRAMDATA PROGRAMFILES
    USERNAME LOCALAPPDATA LD_LIBRARY_PATH PYTEST_CURRENT_TEST
"""
_GIT_CONFIG = """\
[user]
name = Test
email = test@example.invalid
[init]
defaultBranch = main
[protocol "file"]
allow = always
[gc]
auto = 0
[maintenance]
auto = false
"""


class IsolatedEnvironment:
    cached_host_gaps = None

    def __init__(self, root):
        self.root = root
        self.home, self.workspace, self.outside = root / "home", root / "work", root / "outside"
        for directory in (self.home, self.workspace, self.outside, root / "templates"):
            directory.mkdir(parents=True)
        write_file(self.home / ".gitconfig", _GIT_CONFIG)
        self.exit_stack = ExitStack()

    def __enter__(self):
        """Remove the real user's variables from `os.environ` until `__exit__`."""
        self.monkeypatch = monkeypatch = self.exit_stack.enter_context(pytest.MonkeyPatch.context())
        for name in list(os.environ):
            if name not in _KEPT_VARIABLES.split() and not name.startswith("STOCKADE_"):
                monkeypatch.delenv(name)
        monkeypatch.setenv(
            "PATH", os.pathsep.join(path for path in os.get_exec_path() if not is_inaccessible(path))
        )
        monkeypatch.setenv("HOME", str(self.home))
        monkeypatch.setenv("USERPROFILE", str(self.home))
        monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        monkeypatch.setenv("GIT_TEMPLATE_DIR", str(self.root / "templates"))
        return self

    def __exit__(self, *_):
        self.exit_stack.close()

    @property
    def gaps(self):
        """The gaps that this host reports under the default policy. test_gaps.py verifies them."""
        if IsolatedEnvironment.cached_host_gaps is None:
            (empty_directory := self.root / "empty").mkdir()
            IsolatedEnvironment.cached_host_gaps = _discover_gaps(Policy(empty_directory))
        return IsolatedEnvironment.cached_host_gaps

    @property
    def has_namespaces(self):
        return IS_LINUX and "processes.runner" not in self.gaps

    def require_namespaces(self, feature):
        if IS_LINUX and not self.has_namespaces:
            pytest.skip(f"{feature} requires user namespaces")

    def build_policy(self, workspace=None, **policy_fields):
        return Policy(workspace or self.workspace, waive=self.gaps, **policy_fields)

    def open_sandbox(self, workspace=None, **policy_fields):
        """Open a sandbox that waives exactly the reported gaps, and close it in `__exit__`."""
        policy = self.build_policy(workspace, **policy_fields)
        try:
            sandbox = Sandbox(policy)
        except CannotEnforce as error:
            new_gaps = {gap.name for gap in error.gaps}
            if not new_gaps or not new_gaps <= _POLICY_GAPS:
                raise
            sandbox = Sandbox(policy.extend(waive=new_gaps))
        return self.exit_stack.enter_context(sandbox)

    def build_cli_argv(self, *args):
        """Return the argv of `stockade run`, with this host's gaps waived."""
        return [*STOCKADE_ARGV, "run", *(f"--waive={gap}" for gap in self.gaps), *map(str, args)]

    def run_cli(self, *args, **options):
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.workspace}
        return subprocess.run(self.build_cli_argv(*args), timeout=TIMEOUT_SECONDS, **defaults | options)

    def start_host_process(self, argv, **options):
        """Start an unconfined process, and kill it in `__exit__`."""
        process = subprocess.Popen(argv, **{"cwd": self.workspace, "stdin": subprocess.DEVNULL} | options)
        self.exit_stack.enter_context(process)
        self.exit_stack.callback(process.kill)
        return process

    def run_git(self, *args, cwd=None):
        argv = [find_tool("git"), *map(str, args)]
        result = subprocess.run(argv, cwd=cwd or self.workspace, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create_repository(self, directory=None):
        """Create a repository with one commit."""
        directory = directory or self.workspace
        write_file(directory / "tracked.txt")
        for args in (["init", "-q"], ["add", "tracked.txt"], ["commit", "-qm", "First"]):
            self.run_git(*args, cwd=directory)
        return directory


def _discover_gaps(policy):
    """Waive the gaps that each error names until a sandbox opens. Before setup, Windows takes two rounds."""
    try:
        with Sandbox(policy) as sandbox:
            return sandbox.waived
    except (CannotEnforce, SetupRequired) as error:
        if not (new_gaps := set(re.findall(r"--waive (\S+)", str(error))) - set(policy.waive)):
            raise
    return _discover_gaps(policy.extend(waive=new_gaps))


@contextmanager
def xfail_if_waived(subject, *gaps):
    """Report a failed assertion as xfail if `subject` (a sandbox or environment) waived any of `gaps`."""
    try:
        yield
    except AssertionError:
        gap_names = {name for gap in gaps for name in (gap, *_GAP_ALIASES.get(gap, ()))}
        if waived_gaps := gap_names & set(
            subject.gaps if isinstance(subject, IsolatedEnvironment) else subject.waived
        ):
            # pytrace=False, because pytest takes longer to format the traceback than to run the test.
            raise pytest.xfail.Exception(
                f"reported as {', '.join(sorted(waived_gaps))}", pytrace=False
            ) from None
        raise
