"""No imported commit, ref, stash or index entry makes the host's git write a path that commands cannot."""

from support.marks import require_platform

require_platform("linux")

import pytest


def build_stage_script(path, mode=100644):
    """Return a script that stages new content for `path` without writing to the working tree."""
    return (
        f"git update-index --add --cacheinfo {mode},$(echo untrusted | git hash-object -w --stdin),{path}\n"
    )


@pytest.fixture
def repo_with_recovery_ref(repo_with_hook):
    """A repository with a recovery ref for a rejected commit that changes the hook."""
    repo_with_hook.run_and_get_denials(
        build_stage_script("tools/hooks/check", 100755) + "git commit -qm untrusted"
    )
    assert repo_with_hook.list_recovery_subjects("kept") == ["untrusted"]
    return repo_with_hook


@pytest.mark.parametrize(
    "script",
    [
        build_stage_script("tools/hooks/post-checkout", 100755),
        build_stage_script(".stockade/config.toml"),
        build_stage_script("Tools/HOOKS/check"),
        "git rm -qr --cached tools\n" + build_stage_script("tools", 120000),
        "git rm -q --cached tools/hooks/check\n",
        "git update-index --chmod=+x tools/hooks/check\n",
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),submodule\n",
    ],
    ids=[
        "new-hook",
        "config",
        "case-variant",
        "symlink-parent",
        "deleted-hook",
        "hook-mode",
        "new-submodule",
    ],
)
def test_protected_path_or_new_submodule_is_neither_staged_nor_committed(repo_with_hook, script):
    denials = repo_with_hook.run_and_get_denials(script + "git commit -qm untrusted")
    assert "was not staged" in denials
    assert repo_with_hook.list_subjects()[0] == "good-hook"
    assert repo_with_hook.list_recovery_subjects("kept") == ["untrusted"]
    repo_with_hook.assert_clean()
    assert repo_with_hook.run_in_sandbox("git status --porcelain; git log -1 --format=%s") == "good-hook"


@pytest.mark.parametrize(
    ("script", "expected_denial"),
    [
        pytest.param("git reset -q --soft old", "tools/hooks/check", id="reset"),
        pytest.param("git update-ref --no-deref HEAD old", "tools/hooks/check", id="detached-head"),
        pytest.param(
            "git branch back old; git symbolic-ref HEAD refs/heads/back",
            "tools/hooks/check",
            id="other-branch",
        ),
        pytest.param("git symbolic-ref HEAD refs/heads/unborn", "tools/hooks/check", id="unborn-branch"),
        pytest.param("git update-ref -d refs/heads/main", "HEAD is on that branch", id="deleted-branch"),
        pytest.param(
            "git stash store $(git commit-tree -m s -p HEAD -p old old^{tree})",
            "tools/hooks/check",
            id="stash",
        ),
        pytest.param(
            "git reset --soft $(git commit-tree -m2 -p $(git commit-tree -m1 -p @ old^{tree}) @^{tree})",
            "tools/hooks/check",
            id="intermediate-commit",
        ),
    ],
)
def test_ref_update_that_changes_hook_is_rejected(repo_with_hook, script, expected_denial):
    head_before = repo_with_hook.run_on_host("git rev-parse HEAD")
    assert expected_denial in repo_with_hook.run_and_get_denials(script)
    assert repo_with_hook.run_on_host("git rev-parse HEAD; git stash list") == head_before


def test_branch_at_rejected_commit_is_rejected(repo_with_recovery_ref):
    assert repo_with_recovery_ref.run_and_get_denials(
        "git branch again $(git for-each-ref --format='%(refname)' refs/stockade)"
    )
    assert repo_with_recovery_ref.run_on_host("git branch --list again") == ""


def test_host_edit_of_protected_file_can_be_committed(repo_with_hook):
    repo_with_hook.run_on_host("echo edited > tools/hooks/check")
    repo_with_hook.run_in_sandbox("git add -A; git reset -q")
    repo_with_hook.run_in_sandbox("git commit -qam edited")
    assert repo_with_hook.run_on_host("git show HEAD:tools/hooks/check") == "edited"


def test_hooks_path_configured_after_open_is_protected(repo):
    repo.run_in_sandbox("true")
    repo.run_on_host("git config core.hooksPath late")
    assert "hooks directory" in repo.run_and_get_denials(build_stage_script("late/pre-commit", 100755))


def test_commit_with_existing_submodule_is_accepted(repo):
    repo.run_on_host(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule add ../lib; git commit -m lib"
    )
    assert (
        repo.run_in_sandbox("echo 2 > a; git add -A; git commit -qm second; git -C lib log --format=%s")
        == "first"
    )
    repo.assert_clean()


def test_stash_with_hook_as_untracked_file_is_rejected(repo_with_hook):
    repo_with_hook.run_on_host("git rm -qr tools; git commit -qm no-hook")
    assert "tools/hooks" in repo_with_hook.run_and_get_denials(
        "index=$(git commit-tree -mi -p @ @^{tree});"
        "git stash store $(git commit-tree -ms -p @ -p $index -p old @^{tree})"
    )
    assert repo_with_hook.run_on_host("git stash list") == ""


def test_branch_with_different_hook_can_be_renamed_or_tracked_but_not_created(repo_with_hook):
    repo_with_hook.run_on_host("git branch before old; git update-ref refs/remotes/origin/feature old")
    repo_with_hook.run_in_sandbox("git branch -m before after; git branch --no-track feature origin/feature")
    assert repo_with_hook.run_and_get_denials("git branch master origin/feature")
    assert repo_with_hook.run_on_host("git branch --format='%(refname:short)'") == "after\nfeature\nmain"


def test_hook_deletion_under_unreadable_directory_is_rejected(repo_with_hook):
    denials = repo_with_hook.run_and_get_denials(
        "git rm -q --cached tools/hooks/check; git commit -qm untrusted; chmod 0 tools"
    )
    repo_with_hook.run_on_host("chmod 755 tools")
    assert "tools/hooks/check" in denials
    repo_with_hook.assert_clean()


def test_commit_replacing_workspace_with_symlink_is_rejected(repo):
    script = (
        "cd ..; git rm -qr --cached src\n" + build_stage_script("src", 120000) + "git commit -qm untrusted"
    )
    assert "would change src," in repo.join_path("src").run_and_get_denials(script)
    assert repo.list_subjects() == ["first"]


@pytest.mark.parametrize(
    "previous_ref", ["$kept", ":/untrusted", "$short", "x-g$short", "${name#refs/}", "stale"]
)
def test_forged_reflog_entry_cannot_redirect_previous_branch(repo_with_recovery_ref, previous_ref):
    repo_with_recovery_ref.run_on_host("git branch stale old")
    repo_with_recovery_ref.run_and_get_denials(f"""
        name=$(git for-each-ref --format='%(refname)' refs/stockade)
        kept=$(git rev-parse $name); short=$(git rev-parse --short $name)
        for alias_name in $short x-g$short ${{name#refs/}}; do git branch $alias_name; done
        next=$(git commit-tree -mx -p @ @^{{tree}})
        git update-ref -m "checkout: moving from {previous_ref} to main" HEAD $next""")
    repo_with_recovery_ref.run_in_sandbox(
        "git branch --format='%(refname:lstrip=2)' | grep -vx -e main -e stale | xargs git branch -D"
    )
    assert repo_with_recovery_ref.run_on_host("git checkout -q - || true; cat tools/hooks/check") == "good"


def test_hook_symlink_target_added_after_open_is_protected(repo):
    repo.run_in_sandbox("true")
    repo.run_on_host("ln -s ../../a .git/hooks/pre-push")
    assert "a was not staged" in repo.run_and_get_denials(build_stage_script("a", 100755))


def test_submodule_update_is_accepted_only_for_writable_submodule(repo):
    add_submodule = "git -c protocol.file.allow=always submodule -q add ../lib"
    repo.run_on_host(
        "git clone -q . ../lib;"
        f"for name in writable unused .agents hook-parent; do {add_submodule} $name; done; git commit -m lib"
    )
    repo.run_on_host("git submodule -q deinit unused; git config core.hooksPath hook-parent/src")
    update_submodule = "git update-index --cacheinfo 160000,$(git rev-parse HEAD),"
    repo.run_in_sandbox(f"{update_submodule}writable; {update_submodule}unused; git commit -qm moved")
    for name in (".agents", "hook-parent"):
        assert f"{name} was not staged" in repo.run_and_get_denials(update_submodule + name)
    assert "the list of submodules" in repo.run_and_get_denials(build_stage_script(".gitmodules"))
    assert "writable was not staged" in repo.join_path("src").run_and_get_denials(
        f"cd ..; {update_submodule}writable"
    )
    assert repo.run_on_host("git diff --cached --name-only --ignore-submodules=none") == ""


def test_intent_to_add_flag_cannot_remove_hook(repo_with_hook):
    index_path = repo_with_hook.path / "forged"
    repo_with_hook.run_on_host(
        "cp .git/index forged; GIT_INDEX_FILE=forged git update-index --skip-worktree tools/hooks/check"
    )
    # Replace the extended flag CE_SKIP_WORKTREE with CE_INTENT_TO_ADD.
    index_path.write_bytes(
        index_path.read_bytes().replace(b"\x40\0tools/hooks/check", b"\x20\0tools/hooks/check")
    )
    assert "was not staged" in repo_with_hook.run_and_get_denials("mv forged .git/index")
    repo_with_hook.assert_clean()
