"""The choice of the git executable that Stockade runs on the host."""

from support.marks import require_platform

require_platform("linux")

import os

import pytest
from support.probes import write_file

from stockade import CannotEnforce, Policy
from stockade.git_sync.site import find_git
from stockade.policy.resolver import resolve_policy
from stockade.policy.rules import WRITE, Rule


def test_git_in_writable_root_is_never_selected(environment):
    for directory in (environment.workspace / "bin", environment.outside):
        write_file(directory / "git", "").chmod(0o755)
    (environment.workspace / "symlink").symlink_to("../outside")

    def find_git_on_path(*directories):
        """`directories` are relative to the workspace. The system's git counts as writable."""
        environment.monkeypatch.setenv(
            "PATH", ":".join(f"{environment.workspace}/{name}" for name in directories)
        )
        rules = resolve_policy(Policy(environment.workspace))
        rules.add_rule(Rule(os.path.realpath("/usr/bin/git"), WRITE, "writable", "", True))
        return find_git(rules)

    assert find_git_on_path("bin", "symlink", "../outside") == str(environment.outside / "git")
    with pytest.raises(CannotEnforce):
        find_git_on_path("bin", "symlink")
