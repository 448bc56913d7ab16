"""No commit is lost to a concurrent change, a lock file or a killed client."""

from support.marks import require_platform

require_platform("linux")

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE


def run_concurrently(repo, sandbox_script, host_script):
    """Run `sandbox_script`, then `host_script` before the sandbox's command exits. Return the denials."""
    script = f"{sandbox_script}; touch .ready; while [ -e .ready ]; do sleep 0.01; done"
    with ThreadPoolExecutor() as pool:
        denials_future = pool.submit(repo.run_and_get_denials, script)
        repo.run_on_host(
            f"timeout 20 sh -c 'until [ -e .ready ]; do sleep 0.01; done'; "
            f"trap 'rm .ready' EXIT; {host_script}"
        )
        return denials_future.result()


def test_concurrent_host_commit_wins_and_sandbox_commit_gets_recovery_ref(repo):
    denials = run_concurrently(
        repo, "echo x > x; git add x; git commit -qm inside", "echo y > y; git add y; git commit -qm host"
    )
    assert "changed outside the sandbox at the same time" in denials
    assert "refs/stockade/kept/" in denials
    assert repo.list_subjects() == ["host", "first"]
    assert repo.list_recovery_subjects("kept") == ["inside"]
    repo.run_in_sandbox("git commit -qm again")
    assert repo.run_on_host("git ls-tree --name-only HEAD") == "a\nsrc\nx\ny"
    repo.assert_clean()


def test_branch_moved_by_host_is_not_deleted(repo):
    repo.run_on_host("git branch side")
    assert run_concurrently(
        repo, "git branch -D side", "git branch -f side $(git commit-tree -m host HEAD^{tree})"
    )
    assert repo.list_subjects("side") == ["host"]


def test_concurrent_disjoint_changes_are_merged(repo):
    sandbox_script = "git branch one; echo 1 > a; git stash push -qm inside; echo x > x; git add x"
    host_script = "git branch two; echo 2 > a; git stash push -qm host a; echo y > y; git add y"
    assert run_concurrently(repo, sandbox_script, host_script) == ""
    print_state = "git branch --format='%(refname:short)'; git stash list --format=%gs; git status -s"
    assert (
        repo.run_on_host(print_state)
        == repo.run_in_sandbox(print_state)
        == "main\none\ntwo\nOn main: inside\nOn main: host\nA  x\nA  y"
    )


def test_path_staged_on_both_sides_keeps_host_version(repo):
    assert "staged outside" in run_concurrently(
        repo, "echo inside > a; git add a", "echo host > a; git add a"
    )
    assert repo.run_on_host("git show :a") == repo.run_in_sandbox("git show :a") == "host"


def test_locked_host_index_postpones_import(repo, monkeypatch):
    monkeypatch.setattr("stockade.git_sync.exchange._PATIENCE", 0)
    repo.run_on_host("touch .git/index.lock")
    assert "index.lock" in repo.run_and_get_denials("echo 2 > a; git commit -qam second")
    assert repo.list_subjects() == ["first"]
    repo.run_on_host("rm .git/index.lock")
    repo.run_in_sandbox("true")
    assert repo.list_subjects() == ["second", "first"]
    repo.assert_clean()
    repo.run_on_host("touch .git/index.lock")
    repo.run_and_get_denials("echo 3 > a; git commit -qam third")
    repo.close_sandbox()
    assert repo.list_recovery_subjects("kept") == ["third"]


def test_concurrent_threads_and_sandboxes_lose_no_commit(repo):
    sandboxes = [repo.open_sandbox(), repo.open_sandbox()]

    def create_branch(index):
        commit = f"$(git commit-tree -m c{index} -p HEAD HEAD^{{tree}})"
        script = f"git update-ref refs/heads/t{index % 4} {commit} ''"
        return index, sandboxes[index // 4 % 2].run(["sh", "-c", script], capture_output=True).returncode

    with ThreadPoolExecutor(8) as pool:
        created_subjects = {
            f"c{index}" for index, status in pool.map(create_branch, range(16)) if status == 0
        }
    assert len(created_subjects) >= 4
    assert set(repo.list_subjects("--all")) == {"first", *created_subjects}
    repo.assert_clean()


def test_background_process_commits_are_imported_while_other_commands_run(repo):
    sandbox = repo.open_sandbox()
    commit_loop = "for n in $(seq 15); do echo $n > f$n; git add f$n; git commit -qm $n; done"
    process = sandbox.spawn(["sh", "-ec", commit_loop])
    while process.poll() is None:
        repo.run_in_sandbox("true")
    assert process.returncode == 0
    repo.close_sandbox()
    assert len(repo.list_subjects()) == 16
    repo.assert_clean()


def test_commit_of_killed_client_gets_recovery_ref(repo, git_state_directory):
    script = "echo 2 > a; git commit -qam orphan; echo done; cat"
    argv = [sys.executable, "-m", "stockade", "run", "--git", "commit", "--", "sh", "-c", script]
    with subprocess.Popen(argv, cwd=repo.path, stdin=PIPE, stdout=PIPE) as client:
        assert client.stdout.readline() == b"done\n"
        repo.run_in_sandbox("true")  # Must not remove the private git directory of a live client.
        repo.close_sandbox()
        client.kill()
        client.stdout.read()
    (private_directory,) = git_state_directory.iterdir()
    subprocess.run(["flock", "-w", "20", private_directory / "lock", "true"], check=True)
    assert "refs/stockade/kept/" in repo.run_and_get_denials("true")
    assert repo.list_recovery_subjects("kept") == ["orphan"]
    repo.close_sandbox()
    assert list(git_state_directory.iterdir()) == []


def test_repeated_concurrent_commits_on_both_sides_are_not_lost(repo):
    sandbox = repo.open_sandbox()
    commit_template = "echo {0} > {0}; git add {0} && git commit -qm {0}"

    def commit_on_host():
        """Return the subjects of the commits that succeeded. A commit fails while the index is locked."""
        return {
            subject
            for subject in (f"host{index}" for index in range(25))
            if repo.run_on_host(f"({commit_template.format(subject)} && echo done; sleep 0.02) || true")
        }

    with ThreadPoolExecutor() as pool:
        host_future = pool.submit(commit_on_host)
        attempted_subjects = [f"sandbox{index}" for index in range(15)]
        sandbox_subjects = {
            subject
            for subject in attempted_subjects
            if sandbox.run(commit_template.format(subject), shell=True).returncode == 0
        }
    repo.close_sandbox()
    host_subjects = host_future.result()
    assert host_subjects
    assert host_subjects <= set(repo.list_subjects())
    assert host_subjects <= set(repo.run_on_host("git ls-tree --name-only HEAD").split())
    assert sandbox_subjects == set(attempted_subjects) <= set(repo.list_subjects("--all"))


def test_host_commit_in_progress_is_not_reverted(repo, monkeypatch):
    monkeypatch.setattr("stockade.git_sync.hostindex._INDEX_WAIT", 20)
    repo.run_in_sandbox("true")
    hook_path = repo.path.parent / "reference-transaction"
    hook_path.write_text('#!/bin/sh\nif [ "$1" = committed ]; then echo moved; sleep 0.3; fi\n')
    hook_path.chmod(0o755)
    repo.run_on_host("echo host > a")
    argv = ["git", "-c", f"core.hooksPath={hook_path.parent}", "commit", "-qam", "host"]
    with subprocess.Popen(argv, cwd=repo.path, stderr=PIPE) as host_git:
        assert host_git.stderr.readline() == b"moved\n"
        repo.run_in_sandbox("git commit -q --allow-empty -m inside")
    assert repo.list_subjects() == ["inside", "host", "first"]
    assert repo.run_on_host("git show HEAD:a") == "host"
