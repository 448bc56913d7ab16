"""The private git directory is untrusted: only validated changes reach the host's repository."""

from support.marks import require_platform

require_platform("linux")

import hashlib
import os
import sys
import zlib

import pytest


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def build_loose_object_script(repo, object_id, content):
    """Return a script that stores the bytes `content` as a loose object in the private git directory."""
    (repo.path / "loose-object").write_bytes(content)
    directory = f".git/objects/{object_id[:2]}"
    return f"mkdir -p {directory}; mv loose-object {directory}/{object_id[2:]}\n"


@pytest.fixture
def outside_directory(tmp_path):
    (directory := tmp_path / "outside").mkdir()
    return directory


def test_config_hooks_and_pointer_files_are_not_imported(repo):
    files_before = read_all_files(repo.path / ".git")
    denials = repo.run_and_get_denials("""
        git config core.fsmonitor untrusted
        for path in hooks/pre-commit stockade-host/config stockade-host/objects/x; do
            if echo untrusted > .git/$path; then exit 1; fi
        done
        for path in commondir config.worktree shallow objects/info/alternates info/attributes; do
            echo untrusted > .git/$path
        done""")
    assert "config last only" in denials
    repo.close_sandbox()
    assert read_all_files(repo.path / ".git") == files_before


@pytest.mark.parametrize(
    "corruption_script",
    [
        "rm -rf .git/* || true",
        "rm .git/packed-refs",
        "rm .git/HEAD; mkfifo .git/HEAD",
        "rm .git/index; mkfifo .git/index",
        "rm -r .git/refs; ln -s {outside_directory} .git/refs",
        "rm .git/packed-refs; truncate -s 100G .git/packed-refs",
        "yes | head -c 1000000 > .git/packed-refs",
        "git branch x; yes | head -c 1000000 > .git/logs/HEAD",
        "echo invalid > .git/index",
        "rm .git/index",
    ],
)
def test_corrupt_private_directory_changes_nothing_on_host_and_is_rebuilt(
    repo, outside_directory, corruption_script
):
    files_before = read_all_files(repo.path / ".git")
    assert repo.run_and_get_denials(corruption_script.format(outside_directory=outside_directory))
    assert read_all_files(repo.path / ".git") == files_before
    repo.run_in_sandbox("echo 2 > a; git commit -qam second")
    assert repo.list_subjects() == ["second", "first"]
    assert list(outside_directory.iterdir()) == []
    repo.assert_clean()


def test_symlinks_in_private_directory_are_not_followed(repo, outside_directory, git_state_directory):
    (outside_directory / "secret").write_text("secret")
    repo.run_and_get_denials(f"ln -s {outside_directory}/secret .git/MERGE_MSG")
    repo.run_and_get_denials(
        f"ln -s {outside_directory} .git/refs/remotes; rm -r .git/logs; ln -s {outside_directory} .git/logs"
    )
    repo.run_on_host("git update-ref refs/remotes/secret HEAD; git commit -q --allow-empty -m host")
    repo.run_and_get_denials(
        f"ln -s {outside_directory} .git/x; mkdir -p .git/$(seq -s/ 600); chmod 0 .git/1/2 .git/1"
    )
    assert (
        repo.run_in_sandbox("git log -1 --format=%s; git log -1 --format=%s refs/remotes/secret")
        == "host\nfirst"
    )
    repo.close_sandbox()
    assert read_all_files(outside_directory) == {outside_directory / "secret": b"secret"}
    assert not os.path.lexists(repo.path / ".git" / "MERGE_MSG")
    assert list(git_state_directory.iterdir()) == []


def test_object_with_wrong_hash_is_rejected(repo):
    existing_id = repo.run_on_host("git rev-parse HEAD:a")
    future_id = hashlib.sha1(b"blob 7\0future\n").hexdigest()
    for object_id in (existing_id, future_id):
        script = build_loose_object_script(repo, object_id, zlib.compress(b"blob 7\0forged\n"))
        denials = repo.run_and_get_denials(
            script + f"git update-index --add --cacheinfo 100644,{object_id},copy"
        )
        assert "does not match its name" in denials
    assert (
        repo.run_on_host(f"git cat-file -p {existing_id}; git cat-file -e {future_id} || echo absent")
        == "a\nabsent"
    )
    assert repo.run_on_host("git rev-parse :copy") == existing_id


@pytest.mark.parametrize(
    ("content", "expected_denial"),
    [
        (b"blob 99999999999\0", "over the limit"),
        (b"blob 1\0" + bytes(1 << 24), "longer than its header"),
        (b"blob 9\0short", "not a whole"),
    ],
    ids=["oversized", "longer-than-header", "truncated"],
)
def test_invalid_object_does_not_block_valid_commit(repo, content, expected_denial):
    script = build_loose_object_script(repo, "ab" * 20, zlib.compress(content))
    assert expected_denial in repo.run_and_get_denials(script + "echo 2 > a; git commit -qam second")
    assert repo.list_subjects() == ["second", "first"]


def test_invalid_pack_is_not_imported(repo):
    denials = repo.run_and_get_denials(
        "git commit -q --allow-empty -m second; echo invalid > .git/objects/pack/pack-1.pack"
    )
    assert "pack-1.pack" in denials
    assert repo.list_subjects() == ["second", "first"]
    assert list((repo.path / ".git/objects/pack").iterdir()) == []


@pytest.mark.parametrize(
    "tree_entry",
    [
        "100644 blob " + "12" * 20 + "\\tmissing",
        "040000 tree $(git rev-parse HEAD:src)\\t.GIT",
        "040000 tree $(git rev-parse HEAD:src)\\t..",
    ],
    ids=["missing-blob", "dot-git", "dot-dot"],
)
def test_commit_with_missing_object_or_fsck_error_is_rejected(repo, tree_entry):
    denials = repo.run_and_get_denials(f"""
        tree=$(printf "{tree_entry}\\n" | git mktree --missing)
        git update-ref refs/heads/bad $(git commit-tree -m bad $tree); git commit -q --allow-empty -m good""")
    assert "refs/heads/bad" in denials
    assert repo.run_on_host("git for-each-ref --format='%(subject)'") == "good"
    assert repo.run_in_sandbox("git branch --list bad") == ""
    repo.assert_clean()


def test_special_and_invalid_refs_are_not_imported(repo):
    repo.run_and_get_denials("""
        head=$(git rev-parse HEAD); git rev-parse HEAD:a > .git/refs/heads/blob
        cd .git; mkdir -p refs/replace refs/stockade refs/heads/refs/heads
        for name in replace/$head stockade/x heads/-f heads/HEAD heads/$head 'heads/a b' \\
                heads/refs/heads/main; do
            echo $head > "refs/$name"
        done
        echo 'ref: refs/heads/main' > refs/heads/symbolic
        echo "$head refs/tags/../../hooks/x" >> packed-refs; echo $head > refs/heads/valid
        echo 'ref: refs/heads/../../config' > HEAD""")
    assert repo.run_on_host("find .git/refs -type f | sort") == ".git/refs/heads/main\n.git/refs/heads/valid"
    assert not (repo.path / ".git/hooks/x").exists()
    assert (
        repo.run_on_host("git symbolic-ref HEAD")
        == repo.run_in_sandbox("git symbolic-ref HEAD")
        == "refs/heads/main"
    )


def test_moved_and_deleted_refs_survive_gc(repo):
    repo.run_on_host("""
        git config core.logAllRefUpdates false; rm -r .git/logs
        for name in heads/deleted heads/moved tags/moved-tag; do
            git update-ref refs/$name $(git commit-tree -m $name HEAD^{tree})
        done""")
    repo.run_in_sandbox("git branch -D deleted; git branch -f moved; git tag -f moved-tag")
    repo.run_on_host("git gc -q --prune=now")
    assert repo.list_subjects("moved") == ["first"]
    assert repo.list_subjects("moved@{1}") == ["heads/moved"]
    assert sorted(repo.list_recovery_subjects("replaced")) == ["heads/deleted", "tags/moved-tag"]


@pytest.mark.parametrize("path", [b".git/xxx", b"../xxxxx", b"a/xxxxxx", b"GIT~1/xx"])
def test_index_entry_with_invalid_path_is_rejected(repo, path):
    repo.run_on_host(
        "cp .git/index ../index; export GIT_INDEX_FILE=../index;"
        "git update-index --add --cacheinfo 100644,$(git rev-parse :a),xxxxxxxx"
    )
    (repo.path / "forged").write_bytes((repo.path / "../index").read_bytes().replace(b"x" * 8, path))
    assert "was not staged" in repo.run_and_get_denials("mv forged .git/index")
    assert repo.run_on_host("git ls-files") == "a\nsrc/b"


def test_index_flags_and_cached_tree_are_not_imported(repo):
    root_tree_id, other_tree_id = repo.run_on_host("git rev-parse HEAD^{tree} HEAD:src").split()
    index_bytes = (repo.path / ".git/index").read_bytes()
    assert bytes.fromhex(root_tree_id) in index_bytes
    (repo.path / "forged").write_bytes(
        index_bytes.replace(bytes.fromhex(root_tree_id), bytes.fromhex(other_tree_id))
    )
    repo.run_in_sandbox(
        "mv forged .git/index; git update-index --assume-unchanged a; git update-index --skip-worktree src/b"
    )
    repo.run_in_sandbox("echo 2 | tee a src/b")
    assert repo.run_on_host("git write-tree; git diff --name-only") == f"{root_tree_id}\na\nsrc/b"


@pytest.mark.parametrize("backdate_script", ["", "touch -d 2001-01-01 a;"], ids=["recent", "backdated"])
def test_forged_stat_data_hides_no_edit(repo, backdate_script):
    forged_id, actual_id = (hashlib.sha1(b"blob 2\0%d\n" % value).digest() for value in (1, 2))
    (repo.path / "forge.py").write_text(
        "import pathlib; path = pathlib.Path('.git/index')\n"
        f"path.write_bytes(path.read_bytes().replace({actual_id}, {forged_id}))"
    )
    repo.run_on_host("touch -d '1 minute ago' .git/index")
    repo.run_in_sandbox(f"""
        echo 1 | git hash-object -w --stdin; echo 2 > a; touch -d '5 seconds ago' a; {backdate_script}
        git add a; {sys.executable} forge.py; git diff --quiet a""")
    assert repo.run_on_host("git show :a; git diff --name-only") == "1\na"


def test_tree_with_billions_of_paths_is_rejected(repo, monkeypatch):
    monkeypatch.setattr("stockade.git_sync.hostgit._QUERY_MEMORY", 1 << 26)
    denials = repo.run_and_get_denials("""
        tree_entry="100644 blob $(git rev-parse :a)"
        for level in $(seq 10); do
            tree=$(seq 0 9 | sed "s/^/$tree_entry\\t/" | git mktree); tree_entry="040000 tree $tree"
        done
        git branch huge-tree $(git commit-tree -m huge-tree $tree); git commit -q --allow-empty -m good""")
    assert "refs/heads/huge-tree" in denials
    assert repo.run_on_host("git branch --format='%(subject)'") == "good"


def test_missing_object_does_not_trigger_host_fetch(repo, tmp_path):
    marker_path = tmp_path / "fetched"
    repo.run_on_host(
        "git remote add origin $PWD; git config remote.origin.promisor true;"
        f"git config remote.origin.uploadpack 'touch {marker_path}; false'"
    )
    assert "not a blob" in repo.run_and_get_denials(
        f"git update-index --add --cacheinfo 100644,{'12' * 20},absent"
    )
    assert not marker_path.exists()
    repo.run_on_host(f"env -u GIT_NO_LAZY_FETCH git cat-file -e {'12' * 20} || true")
    assert marker_path.exists()


@pytest.mark.parametrize("file_count", [0, 120], ids=["loose", "packed"])
def test_commit_with_invalid_gitmodules_is_rejected(repo, file_count):
    """Git checks .gitmodules after it has written the objects, so a retry must not find and accept them."""
    assert "rejected it" in repo.run_and_get_denials(f"""
        for n in $(seq {file_count}); do echo $n > f$n; done
        printf '[submodule "x"]\\npath = x\\nurl = -oinjected\\n' > .gitmodules
        git add .; git commit -qm untrusted""")
    assert repo.list_subjects("--all") == ["first"]
    assert list(repo.path.glob(".git/objects/tmp*")) == []


def test_previous_branches_are_recorded_in_host_reflog(repo):
    repo.run_in_sandbox("git switch -qc one; git commit -q --allow-empty -m one; git switch -qc two")
    assert repo.run_on_host("git rev-parse --abbrev-ref @{-1} @{-2}") == "one\nmain"


def test_overlong_ref_name_is_rejected(repo):
    script = """
        head=$(git rev-parse HEAD); cd .git/refs/heads
        for n in $(seq 17); do mkdir {0}; cd -P {0}; done; echo $head > x"""
    assert "something else" in repo.run_and_get_denials(script.format("n" * 240))
    assert repo.run_on_host("ls .git/refs/heads") == "main"
