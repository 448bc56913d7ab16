"""Common git workflows succeed in the sandbox, and their results reach the host's repository."""

from support.marks import require_platform

require_platform("linux")

import subprocess
import sys

import pytest

from stockade import PolicyError

CREATE_CONFLICTING_BRANCHES_SCRIPT = """
git switch -qc side; echo side > a; git commit -qam side
git switch -q main; echo main > a; git commit -qam main
"""


def test_staged_changes_and_commit_are_imported(repo, git_state_directory):
    repo.run_in_sandbox("echo new > 'src/né w'; rm a; ln -s src link; git add -A")
    assert (
        repo.run_on_host("git -c core.quotePath=off diff --cached --name-status")
        == "D\ta\nA\tlink\nA\tsrc/né w"
    )
    repo.run_in_sandbox("git commit -qm second")
    assert repo.list_subjects() == ["second", "first"]
    assert repo.run_on_host("git reflog -1 --format=%gs main") == "commit: second"
    repo.assert_clean()
    repo.close_sandbox()
    assert list(git_state_directory.iterdir()) == []
    assert not (repo.path / ".git" / "stockade-host").exists()


def test_host_commit_uses_tree_staged_in_sandbox(repo):
    tree_id = repo.run_in_sandbox(
        "mkdir src/deep; echo c > src/deep/c; chmod +x a; git add -A; git write-tree"
    )
    assert repo.run_on_host("git commit -qm second; git rev-parse HEAD^{tree}") == tree_id


def test_branch_and_tag_changes_are_imported(repo):
    repo.run_on_host("git branch packed; git branch old; git pack-refs --all")
    repo.run_in_sandbox("git switch -qc topic/ü; git commit -q --allow-empty -m topic; git tag -am note v1")
    assert repo.run_on_host("git branch --show-current; git describe") == "topic/ü\nv1"
    repo.close_sandbox()
    repo.run_in_sandbox(
        "git switch -q -; git branch -qd packed; git branch -m old old/new; git branch -m main main/x"
    )
    assert repo.run_on_host("git branch --format='%(HEAD)%(refname:short)'") == "*main/x\n old/new\n topic/ü"
    repo.assert_clean()


def test_detached_head_commit_is_imported(repo):
    repo.run_in_sandbox("git switch -q --detach; git commit -q --allow-empty -m detached")
    assert repo.list_subjects() == ["detached", "first"]
    assert repo.list_subjects("main") == ["first"]


def test_commit_removed_by_reset_stays_in_reflog(repo):
    repo.run_in_sandbox("git commit -q --allow-empty -m undone; git reset -q --hard HEAD~")
    assert repo.list_subjects("HEAD@{1}") == repo.list_subjects("ORIG_HEAD") == ["undone", "first"]


def test_stash_push_drop_and_pop_are_imported(repo):
    repo.run_on_host("echo 0 > a; git stash push -qm host")
    repo.run_in_sandbox("echo 1 > a; git stash push -qm one; echo 2 > new; git stash push -qum two")
    assert repo.run_on_host("git stash list --format=%gs") == "On main: two\nOn main: one\nOn main: host"
    repo.run_in_sandbox("git stash drop -q stash@{1}")
    assert (
        repo.run_on_host("git stash list --format=%gs; git stash pop >&2; cat new")
        == "On main: two\nOn main: host\n2"
    )
    assert repo.run_in_sandbox("git stash pop -q; cat a; git stash list") == "0"
    assert repo.run_on_host("git stash list") == ""
    assert sorted(repo.list_recovery_subjects("replaced")) == ["On main: host", "On main: one"]


def test_conflicted_merge_continues_in_next_sandbox(repo):
    repo.run_in_sandbox(CREATE_CONFLICTING_BRANCHES_SCRIPT + "git merge side || true")
    assert repo.run_on_host("git status --porcelain") == "UU a"
    repo.close_sandbox()
    repo.run_in_sandbox("echo both > a; git add a; git commit -q --no-edit")
    assert (
        repo.run_on_host("git log -1 --format=%s; git log -1 --format=%s HEAD^2")
        == "Merge branch 'side'\nside"
    )
    assert not (repo.path / ".git" / "MERGE_HEAD").exists()
    repo.assert_clean()


def test_rebase_continues_across_commands_without_importing_its_state(repo):
    assert "unfinished rebase" in repo.run_and_get_denials(
        CREATE_CONFLICTING_BRANCHES_SCRIPT + "git switch -q side; git rebase main || true"
    )
    assert not (repo.path / ".git" / "rebase-merge").exists()
    repo.run_in_sandbox("echo both > a; git add a; GIT_EDITOR=true git rebase --continue")
    assert repo.list_subjects() == ["side", "main", "first"]
    repo.assert_clean()


def test_autostash_of_unfinished_rebase_gets_recovery_ref(repo):
    repo.run_and_get_denials(
        CREATE_CONFLICTING_BRANCHES_SCRIPT + "echo uncommitted > src/b; git rebase --autostash side || true"
    )
    repo.close_sandbox()
    assert (
        repo.run_on_host("git show $(git for-each-ref --format='%(refname)' refs/stockade):src/b")
        == "uncommitted"
    )


def test_host_changes_are_visible_to_next_command(repo):
    repo.run_on_host("git branch deleted; git pack-refs --all")
    repo.run_in_sandbox("true")
    repo.run_on_host(
        "git switch -qc other; echo x > x; git add x; git commit -qm host; git branch -qD deleted; git gc -q;"
        "git config user.name Changed; echo y > y; git add y"
    )
    output = repo.run_in_sandbox(
        "git branch --format='%(HEAD)%(refname:short)'; git status -s; git config user.name"
    )
    assert output == "main\n*other\nA  y\nChanged"
    repo.run_in_sandbox("git commit -qm inside")
    assert repo.list_subjects() == ["inside", "host", "first"]


def test_repository_hooks_run_only_in_sandbox(repo):
    for hook_name in ("pre-commit", "reference-transaction", "post-index-change"):
        path = repo.path / ".git" / "hooks" / hook_name
        path.write_text(f'#!/bin/sh\necho "{hook_name} $ORIGIN" >> {repo.path}/hook.log\n')
        path.chmod(0o755)
    repo.run_in_sandbox("echo 2 > a; ORIGIN=inside git commit -qam second")
    log_lines = (repo.path / "hook.log").read_text().splitlines()
    assert "pre-commit inside" in log_lines
    assert all(line.endswith(" inside") for line in log_lines)


def test_linked_worktree_can_commit_but_not_move_branch_of_other_worktree(repo):
    repo.run_on_host("git worktree add -q ../linked -b feature")
    linked_repo = repo.join_path("../linked")
    linked_repo.run_in_sandbox(
        "echo x > x; git add x; git commit -qm linked; echo y > x; git stash -q; git worktree list"
    )
    assert repo.list_subjects("feature") == ["linked", "first"]
    assert "another worktree" in linked_repo.run_and_get_denials("git update-ref refs/heads/main HEAD")
    assert repo.list_subjects() == ["first"]
    assert "[feature]" in repo.run_in_sandbox("git worktree list")
    linked_repo.assert_clean()
    repo.assert_clean()


def test_subdirectory_workspace_can_commit_only_paths_inside_workspace(repo):
    src_repo = repo.join_path("src")
    src_repo.run_in_sandbox("echo 2 > b; git commit -qm inner b")
    denials = src_repo.run_and_get_denials("git rm -q --cached ../a; git commit -qm outer")
    assert "change a, which is outside the writable roots" in denials
    assert repo.list_subjects() == ["inner", "first"]
    repo.assert_clean()


@pytest.mark.parametrize(
    "init_options", ["", "--object-format=sha256", "--shared=group", "--separate-git-dir=../g"]
)
def test_first_commit_is_imported(uninitialized_repo, init_options):
    uninitialized_repo.run_on_host(f"git init -q {init_options}")
    uninitialized_repo.run_in_sandbox("echo a > a; git add a; git commit -qm first; echo b > a; git stash -q")
    assert uninitialized_repo.list_subjects() == ["first"]
    assert uninitialized_repo.run_on_host("git show stash:a") == "b"
    uninitialized_repo.assert_clean()


@pytest.mark.parametrize(
    "clone_arguments", ["--depth 1 file://$PWD", "--shared .", "--filter=blob:none --sparse file://$PWD"]
)
def test_commit_in_shallow_shared_or_partial_clone_is_imported(repo, clone_arguments):
    repo.run_on_host("git config uploadpack.allowFilter true; git commit -q --allow-empty -m second")
    repo.run_on_host(f"git clone -q {clone_arguments} ../clone")
    cloned_repo = repo.join_path("../clone")
    cloned_repo.run_in_sandbox("echo 2 > a; git commit -qam third")
    assert cloned_repo.list_subjects()[:2] == ["third", "second"]
    assert cloned_repo.run_on_host("git status --porcelain; git show HEAD:a") == "2"


def test_intent_to_add_entry_in_version_4_index_is_imported(repo):
    repo.run_on_host("git update-index --index-version 4")
    repo.run_in_sandbox("echo c > src/c; echo d > src/d; git add src/c; git add -N src/d")
    assert repo.run_on_host("git status --porcelain") == "A  src/c\n A src/d"


def test_gc_in_sandbox_deletes_no_host_object(repo):
    dangling_id = repo.run_on_host("echo dangling | git hash-object -w --stdin")
    repo.run_in_sandbox(
        "for n in $(seq 120); do echo $n > f$n; done; git add .; git commit -qm many; git gc -q --prune=now"
    )
    assert repo.list_subjects() == ["many", "first"]
    assert repo.run_on_host(f"git cat-file -p {dangling_id}") == "dangling"
    assert repo.run_in_sandbox("git config gc.auto") == "0"
    repo.assert_clean()


def test_lfs_object_is_imported_only_if_hash_matches(repo):
    denials = repo.run_and_get_denials("""
        id=$(echo big | sha256sum | cut -c-64)
        directory=.git/lfs/objects/$(echo $id | cut -c1-2)/$(echo $id | cut -c3-4)
        mkdir -p $directory; echo big > $directory/$id
        echo forged > $directory/${id%????}0000
        git commit -q --allow-empty -m pointer""")
    assert "does not match its name" in denials
    assert repo.run_on_host("cat .git/lfs/objects/*/*/*") == "big"


def test_cli_imports_commit_and_reports_rejected_ref(repo, git_state_directory):
    argv = [sys.executable, "-m", "stockade", "run", "--git", "commit", "--", "sh", "-c"]
    result = subprocess.run([*argv, "echo 2 > a; git commit -qam cli"], cwd=repo.path, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert repo.list_subjects() == ["cli", "first"]
    result = subprocess.run(
        [*argv, "git update-ref refs/unsupported HEAD"], cwd=repo.path, capture_output=True
    )
    assert b"refs/unsupported" in result.stderr
    # The cleanup process holds the captured pipes open, so subprocess.run has waited for it.
    assert list(git_state_directory.iterdir()) == []


@pytest.mark.parametrize(
    ("setup_script", "policy_fields", "expected_message"),
    [
        ("rm -rf .git", {}, "needs a repository"),
        ("", {"mode": "read-only"}, "writable workspace"),
        ("", {"writable_roots": [".git"]}, "use one of them"),
        ("", {"protected": [".git/refs"]}, "use one of them"),
        ("", {"hidden": [".git/config"]}, "is hidden"),
        ("git config core.splitIndex true", {}, "split index"),
        ("mkdir .git/reftable", {}, "reftable"),
        ("git init -q ../other; rm -r .git; echo gitdir: ../other/.git > .git", {}, "repository of"),
        ("git init -q ../other; rm -r .git; ln -s ../other/.git .git", {}, "repository of"),
        ("git init -q --bare ../other; rm -r .git; echo gitdir: ../other > .git", {}, "repository of"),
        ("git config core.worktree ../src", {}, "repository of"),
        ("mkdir -p ../state/stockade/git", {"writable_roots": ["../state/stockade/git"]}, "not be writable"),
        (
            "git worktree add -q ../linked; mv .git ../real; echo gitdir: ../real/worktrees/linked > .git",
            {},
            "not list",
        ),
    ],
)
def test_unsupported_repository_or_policy_raises_policy_error(
    repo, setup_script, policy_fields, expected_message
):
    repo.run_on_host(setup_script)
    with pytest.raises(PolicyError, match=expected_message):
        repo.open_sandbox(**policy_fields)


def test_host_can_abort_merge_started_in_sandbox(repo):
    repo.run_on_host("git switch -qc side; echo side | tee a src/b; git commit -qam side; git switch -q main")
    repo.run_in_sandbox("echo main > a; git commit -qam main")
    repo.run_on_host("git diff-index --quiet HEAD")
    repo.run_in_sandbox("git merge side || true")
    assert repo.run_on_host("git merge --abort; cat a src/b") == "main\nb"


def test_bisect_continues_across_commands(repo):
    repo.run_on_host("for n in 1 2 3 4; do echo $n > a; git commit -qam $n; done")
    repo.run_in_sandbox("git bisect start HEAD HEAD~4")
    assert repo.run_in_sandbox("git bisect run grep -qv [34] a >&2; git log -1 --format=%s bisect/bad") == "3"
    repo.run_in_sandbox("git bisect reset")
    assert repo.run_on_host("git for-each-ref --format='%(HEAD)%(refname)'") == "*refs/heads/main"


def test_fast_forward_pull_is_imported(repo):
    repo.run_on_host("git clone -q . ../clone; echo 2 > a; git commit -qam upstream")
    cloned_repo = repo.join_path("../clone")
    cloned_repo.run_in_sandbox("git pull -q --ff-only")
    assert cloned_repo.list_subjects() == cloned_repo.list_subjects("origin/main") == ["upstream", "first"]
    cloned_repo.assert_clean()


def test_host_branch_switches_and_deletion_are_visible_in_sandbox(repo):
    repo.run_in_sandbox("git switch -qc side")
    repo.run_on_host("git switch -q main; git branch -d side")
    assert repo.run_in_sandbox("git branch") == "* main"
    repo.run_on_host("git switch -qc visited; git switch -q main")
    assert repo.run_in_sandbox("git switch -q -; git branch --show-current") == "visited"


@pytest.mark.parametrize(
    ("setup_script", "directory"),
    [
        ("git clone -q --bare . ../bare; git -C ../bare worktree add -q ../tree main", "../tree"),
        ("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib", "lib"),
        ("git worktree add -q .trees/inner", ".trees/inner"),
        ("git clone -q . '../a \"b\\é'", '../a "b\\é'),
    ],
    ids=["bare", "submodule", "nested-worktree", "special-characters"],
)
def test_commit_in_other_repository_layout_is_imported(repo, setup_script, directory):
    repo.run_on_host(setup_script)
    other_repo = repo.join_path(directory)
    other_repo.run_in_sandbox("echo 2 > a; git commit -qam second; git clean -fdq")
    assert other_repo.list_subjects() == ["second", "first"]
    other_repo.assert_clean()
