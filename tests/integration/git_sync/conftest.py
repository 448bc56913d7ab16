"""Fixtures for the tests of `git="commit"`, in which Stockade imports a command's git changes to the host."""

import os
import subprocess

import pytest

import stockade


class Repo:
    """A working tree in which a test runs shell scripts, on the host or in a sandbox."""

    def __init__(self, path, opened_sandboxes):
        self.path = path
        self._opened_sandboxes = opened_sandboxes
        self._sandbox = None

    def join_path(self, relative_path):
        """Return a `Repo` for `relative_path`, which is also the workspace of its sandboxes."""
        return Repo(self.path / relative_path, self._opened_sandboxes)

    def open_sandbox(self, **policy_fields):
        """Open the sandbox that later scripts use. An earlier sandbox stays open."""
        policy = stockade.Policy(workspace=str(self.path), git="commit", **policy_fields)
        self._sandbox = stockade.Sandbox(policy)
        self._opened_sandboxes.append(self._sandbox.__enter__())
        return self._sandbox

    def close_sandbox(self):
        self._sandbox.close()
        self._sandbox = None

    def run_on_host(self, script):
        """Run `script`, which must succeed, outside any sandbox. Return its output."""
        result = subprocess.run(["sh", "-ec", script], cwd=self.path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def run_in_sandbox(self, script):
        """Run `script`, which must succeed without a git denial, in the sandbox. Return its output."""
        output, denials = self._run_sandboxed_script(script)
        assert denials == ""
        return output

    def run_and_get_denials(self, script):
        """Run `script`, which must succeed, in the sandbox. Return its git denials, one on each line."""
        return self._run_sandboxed_script(script)[1]

    def list_subjects(self, revision="HEAD"):
        """Return the subjects of the commits that `revision` reaches on the host, newest first."""
        return self.run_on_host(f"git log --format=%s {revision}").split("\n")

    def list_recovery_subjects(self, kind):
        """Return the commit subjects of the recovery refs of `kind`, which is "kept" or "replaced"."""
        return self.run_on_host(f"git for-each-ref --format='%(subject)' refs/stockade/{kind}").splitlines()

    def assert_clean(self):
        assert self.run_on_host("git fsck --strict --no-dangling 2>&1; git status --porcelain") == ""

    def _run_sandboxed_script(self, script):
        sandbox = self._sandbox or self.open_sandbox()
        result = sandbox.run(["sh", "-ec", script], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        denials = "\n".join(str(denial) for denial in result.denials if denial.source == "git")
        return result.stdout.strip(), denials


@pytest.fixture
def git_state_directory(tmp_path):
    """The parent of each sandbox's private git directory."""
    return tmp_path / "state" / "stockade" / "git"


@pytest.fixture
def uninitialized_repo(tmp_path, monkeypatch):
    """An empty directory. The user's git config sets an identity and disables background maintenance."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    (tmp_path / "home" / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
        "[maintenance]\nauto = false\n"
    )
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    opened_sandboxes = []
    yield Repo(tmp_path / "work", opened_sandboxes)
    for sandbox in opened_sandboxes:
        sandbox.close()


@pytest.fixture
def repo(uninitialized_repo):
    """A repository whose only commit, "first", adds the files `a` and `src/b`."""
    uninitialized_repo.run_on_host(
        "git init -q; mkdir src; echo a > a; echo b > src/b; git add .; git commit -qm first"
    )
    return uninitialized_repo


@pytest.fixture
def repo_with_hook(repo):
    """A repository with the tracked hook tools/hooks/check. The tag `old` has an earlier version of it."""
    repo.run_on_host(
        "mkdir -p tools/hooks; echo old > tools/hooks/check; git add .; git commit -qm old-hook; git tag old;"
        "echo good > tools/hooks/check; git commit -qam good-hook; git config core.hooksPath tools/hooks"
    )
    return repo
