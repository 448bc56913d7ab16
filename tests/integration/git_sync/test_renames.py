"""A command cannot use git's rename detection to make a merge on the host write a restricted path."""

from support.marks import require_platform

require_platform("linux")

import pytest

from stockade.git_sync.hostgit import HostGit

HOOK_PATH = "tools/hooks/check"
# `edit_tree COMMIT [PATH=FILE | PATH=]...` prints the ID of a changed copy of COMMIT's tree, and
# `commit_tree TREE [PARENT]...` prints the ID of a new commit. Neither writes to the working tree, where the
# hook is read-only. The file `untrusted` is similar enough to the hook for git to detect a rename.
SHELL_FUNCTIONS_SCRIPT = f"""
edit_tree() {{
    export GIT_INDEX_FILE=.git/temp-index; git read-tree $1; shift
    for change; do
        path=${{change%=*}} file=${{change#*=}}
        if [ -z "$file" ]; then git update-index --force-remove $path
        else git update-index --add --cacheinfo 100644,$(git hash-object -w $file),$path; fi
    done
    git write-tree
}}
commit_tree() {{
    tree=$1; shift; git commit-tree -m "$*." $tree $(for parent; do echo -p $parent; done)
}}
hook={HOOK_PATH}
"""
MOVE_SRC_TO_ROOT_SCRIPT = "git mv src/b b; rmdir src; git commit -qm flatten"


def build_nested_file_script(path):
    """Return a script that adds `path` on the branch `side`. A rename of `src` would move that file."""
    # Git detects the rename of a directory only if a file was added directly to it, here src/new.
    return f"git branch side $(commit_tree $(edit_tree start src/new=a {path}=untrusted) start)"


# Each value: the scripts that run in the sandbox, the user's later script, and the path that it would write.
RENAME_SCENARIOS = {
    "forged-merge-base": (
        [
            "base=$(commit_tree $(edit_tree main $hook= hook-copy=$hook));"
            "git update-ref refs/heads/main $(commit_tree main^{tree} main $base);"
            "git branch side $(commit_tree $(edit_tree main hook-copy=untrusted) $base)"
        ],
        "git merge side",
        HOOK_PATH,
    ),
    "forged-merge-base-in-steps": (
        [
            "git tag base $(commit_tree main^{tree} $(commit_tree $(edit_tree main $hook= hook-copy=$hook)))",
            "git update-ref refs/heads/main $(commit_tree main^{tree} main base^) || true",
            "git branch side $(commit_tree $(edit_tree main hook-copy=untrusted) base^) || true",
        ],
        "git merge side",
        HOOK_PATH,
    ),
    "merge-base-before-hook-was-moved": (
        ["git branch side $(commit_tree $(edit_tree main check=untrusted) unmoved)"],
        "git merge side",
        HOOK_PATH,
    ),
    "rebase-picks-old-commit-behind-merge": (
        [
            "old=$(commit_tree $(edit_tree unmoved check=untrusted) unmoved);"
            "git branch side $(commit_tree main^{tree} main $old)"
        ],
        "git switch -q side; git rebase --force-rebase main",
        HOOK_PATH,
    ),
    "stash-on-old-base": (
        ["git stash store $(commit_tree $(edit_tree main check=untrusted) unmoved main)"],
        "git stash pop",
        HOOK_PATH,
    ),
    "untracked-hook": (
        [
            "cp tools/hooks/local hook-copy; git add hook-copy; git commit -qm hook-copy",
            "(seq 100 150; echo untrusted) > modified;"
            "git branch side $(commit_tree $(edit_tree main hook-copy=modified) main)",
            "git rm -q hook-copy; git commit -qm remove",
            "git add -f tools/hooks/local; git commit -qm track",
        ],
        "git merge side",
        "tools/hooks/local",
    ),
    "nested-file-then-rename": (
        [build_nested_file_script("src/.agents/x"), MOVE_SRC_TO_ROOT_SCRIPT],
        "git merge side",
        ".agents/x",
    ),
    "rename-then-nested-file": (
        [MOVE_SRC_TO_ROOT_SCRIPT, build_nested_file_script("src/.agents/x")],
        "git merge side",
        ".agents/x",
    ),
    "rename-and-nested-file-in-one-command": (
        [f"{MOVE_SRC_TO_ROOT_SCRIPT}; {build_nested_file_script('src/tools/hooks/x')}"],
        "git merge side",
        "tools/hooks/x",
    ),
    "rename-in-two-commits": (
        [
            build_nested_file_script("src/hooks/x"),
            "git rm -q src/b; git commit -qm 1",
            "echo b > tools/b; git add tools; git commit -qm 2",
        ],
        "git merge side",
        "tools/hooks/x",
    ),
    "nested-file-in-tag": (
        [
            build_nested_file_script("src/.agents/x").replace("branch side", "tag t"),
            MOVE_SRC_TO_ROOT_SCRIPT,
            "git branch side t",
        ],
        "git merge side",
        ".agents/x",
    ),
    "nested-file-restored-by-merge": (
        [
            build_nested_file_script("src/.agents/x").replace("branch side", "tag t"),
            "git update-ref refs/heads/main $(commit_tree main^{tree} t)",
            "git branch side $(commit_tree t^{tree} main t)",
            MOVE_SRC_TO_ROOT_SCRIPT,
        ],
        "git merge side",
        ".agents/x",
    ),
    "rename-in-merge-commit": (
        [
            build_nested_file_script("src/.agents/x"),
            "git mv src/b b;"
            "git reset -q $(commit_tree $(git write-tree) main $(commit_tree main^{tree} main))",
        ],
        "git merge side",
        ".agents/x",
    ),
    "nested-file-in-stash": (
        [
            "index=$(commit_tree main^{tree} main);"
            "git stash store $(commit_tree $(edit_tree main src/new=a src/.agents/x=untrusted) main $index)",
            MOVE_SRC_TO_ROOT_SCRIPT,
        ],
        "git stash pop",
        ".agents/x",
    ),
}


@pytest.fixture
def repo_with_moved_hook(repo):
    """A repository whose hook was at `check` until the tag `unmoved`. tools/hooks/local is untracked."""
    repo.run_on_host(f"""
        seq 50 > check; git add check; git commit -qm hook; git tag unmoved
        mkdir -p tools/hooks; git mv check {HOOK_PATH}; git commit -qm move; git tag start
        git config core.hooksPath tools/hooks; seq 100 150 > tools/hooks/local
        (seq 50; echo untrusted) > untrusted; printf 'local\\nuntrusted\\n' > .git/info/exclude""")
    return repo


@pytest.fixture
def git_subcommands(monkeypatch):
    """A list that records each git subcommand that Stockade runs on the host."""
    subcommands, original_run = [], HostGit._run

    def record_and_run(git, args, *other_arguments):
        subcommands.append(args[0])
        return original_run(git, args, *other_arguments)

    monkeypatch.setattr(HostGit, "_run", record_and_run)
    return subcommands


def run_and_detect_write(repo, script, path):
    """Run `script` on the host, and return whether `path` then has the untrusted content."""
    return "untrusted" in repo.run_on_host(f"({script}) || true; cat {path} || true").splitlines()


@pytest.mark.parametrize(
    ("sandbox_scripts", "user_script", "path"), RENAME_SCENARIOS.values(), ids=RENAME_SCENARIOS
)
def test_rename_detection_cannot_write_restricted_path(
    repo_with_moved_hook, sandbox_scripts, user_script, path
):
    repo_with_moved_hook.run_on_host("cp -a . ../control")
    control_repo = repo_with_moved_hook.join_path("../control")
    for script in sandbox_scripts:
        control_repo.run_on_host(SHELL_FUNCTIONS_SCRIPT + script)
    assert run_and_detect_write(control_repo, user_script, path)

    denials = [
        repo_with_moved_hook.run_and_get_denials(SHELL_FUNCTIONS_SCRIPT + script)
        for script in sandbox_scripts
    ]
    repo_with_moved_hook.close_sandbox()
    assert any(denials)
    # The changes that a rejected commit left staged would abort the merge.
    repo_with_moved_hook.run_on_host("git reset -q --hard")
    assert not run_and_detect_write(repo_with_moved_hook, user_script, path)


def test_rename_detection_cannot_write_outside_subdirectory_workspace(repo):
    src_repo = repo.join_path("src")
    src_repo.run_in_sandbox("mkdir -p x/src; seq 9 > x/src/f; git add x; git commit -qm nest; git tag start")
    src_repo.run_in_sandbox(
        "git switch -qc side; echo untrusted > x/out; git add x; git commit -qm add-out; git switch -q main"
    )
    assert "removes src/x/src" in src_repo.run_and_get_denials(
        "git mv x/src/f f; rm -r x; git commit -qm move"
    )
    src_repo.close_sandbox()
    repo.run_on_host("git commit -qm move")  # Control: the rejected commit does cause the write.
    assert run_and_detect_write(repo, "git merge side", "out")


def test_ordinary_changes_near_moved_hook_are_accepted(repo_with_moved_hook):
    repo_with_moved_hook.run_on_host(
        f"{SHELL_FUNCTIONS_SCRIPT} git branch stale $(commit_tree $(edit_tree unmoved feature=a) unmoved)"
    )
    repo_with_moved_hook.run_in_sandbox("""
        git switch -qc topic; mkdir src/hooks; seq 7 > src/hooks/use.js; git add src; git commit -qm hooks
        git mv src lib; git commit -qm rename; git commit -q --amend -m renamed; git notes add -m note
        git switch -q main; cp tools/hooks/check copy; git stash -qu""")
    repo_with_moved_hook.run_in_sandbox("git merge -q --no-edit stale; git rebase -q main topic")
    repo_with_moved_hook.run_in_sandbox("git add -f tools/hooks/local; git commit -qm track")
    assert repo_with_moved_hook.list_subjects()[:3] == ["track", "renamed", "hooks"]


ADD_HOOKS_DIRECTORY_SCRIPT = "mkdir -p src/hooks; seq 7 > src/hooks/use.js; git add src; git commit -qm hooks"
RENAME_SRC_SCRIPT = "git mv src lib; git commit -qm rename"


@pytest.mark.parametrize(
    ("host_script", "sandbox_script"),
    [(ADD_HOOKS_DIRECTORY_SCRIPT, RENAME_SRC_SCRIPT), (RENAME_SRC_SCRIPT, ADD_HOOKS_DIRECTORY_SCRIPT)],
    ids=["add", "move"],
)
def test_branch_that_merged_main_does_not_cause_rejection(repo_with_moved_hook, host_script, sandbox_script):
    repo_with_moved_hook.run_on_host(
        f"git switch -qc topic; git commit -qm topic --allow-empty; git switch -q main; {host_script}"
    )
    repo_with_moved_hook.run_in_sandbox(
        "git switch -q topic; git merge -q --no-edit main; git switch -q main"
    )
    repo_with_moved_hook.run_in_sandbox(sandbox_script)
    assert repo_with_moved_hook.run_on_host("git rev-list --count start..main") == "2"


def test_merge_removing_many_directories_runs_at_most_three_git_logs(repo, git_subcommands):
    repo.run_on_host("""
        for n in $(seq 12); do mkdir $n; echo $n > $n/f; done; git add .; git commit -qm directories
        git switch -qd; for n in $(seq 12); do git rm -rq $n; git commit -qm $n; done
        git update-ref refs/remotes/origin/main HEAD; git switch -q main""")
    repo.run_in_sandbox("git merge -q origin/main")
    assert repo.list_subjects()[0] == "12"
    assert 1 <= git_subcommands.count("log") <= 3


def test_copy_into_protected_path_is_rejected_until_user_commits_it(repo):
    repo.run_on_host("seq 50 > LICENSE; git add .; git commit -qm license; mkdir .agents; cp LICENSE .agents")
    assert "for a renamed LICENSE" in repo.run_and_get_denials("git add -A; git commit -qm skill")
    assert repo.list_recovery_subjects("kept") == ["skill"]
    repo.run_on_host("git commit -qm skill")
    repo.run_in_sandbox("echo 2 > a; git commit -qam next")
    assert repo.list_subjects()[:2] == ["next", "skill"]


def test_first_commit_with_restricted_file_and_its_copy_is_accepted(uninitialized_repo):
    uninitialized_repo.run_on_host("git init -q; mkdir .agents; seq 50 | tee .agents/rules rules")
    uninitialized_repo.run_in_sandbox("git add -A; git commit -qm first")
    assert uninitialized_repo.run_on_host("git ls-tree -r --name-only HEAD") == ".agents/rules\nrules"


def test_ordinary_commit_runs_three_host_git_commands(repo_with_moved_hook, git_subcommands):
    repo_with_moved_hook.run_in_sandbox(
        "git switch -qc fix; echo 2 | tee a src/new; git add a src; git commit -qm second"
    )
    assert git_subcommands == ["pack-objects", "unpack-objects", "log"]


def test_nested_file_in_merge_newer_than_rename_is_rejected(repo_with_moved_hook):
    """`git log` visits commits by date, and that order decides which merges a path filter omits."""
    sandbox_scripts, _, _ = RENAME_SCENARIOS["nested-file-restored-by-merge"]
    date_exports = (f"export GIT_COMMITTER_DATE=209{year}-01-01T00:00:00Z\n" for year in (0, 1, 3, 2))
    denials = [
        repo_with_moved_hook.run_and_get_denials(date_export + SHELL_FUNCTIONS_SCRIPT + script)
        for date_export, script in zip(date_exports, sandbox_scripts, strict=True)
    ]
    assert "could move that file" in denials[-1]
