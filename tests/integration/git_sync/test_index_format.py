"""The index parser and writer, compared with index files that git writes."""

from support.marks import require_platform

require_platform("linux")

import random

import pytest

from stockade.git_sync.index import Index
from stockade.git_sync.trouble import Refused


@pytest.mark.parametrize("version", [2, 4])
def test_edited_index_matches_git(repo, version):
    rng = random.Random(version)
    blob_ids = repo.run_on_host("git rev-parse :a :src/b").split()
    index_path = repo.path / ".git" / "index"

    def stage_random_paths(path_count, stage_choices):
        """Give each path the merge stages of one of `stage_choices`. An empty choice removes the path."""
        lines = []
        for _ in range(path_count):
            path = f"d{rng.randrange(4)}/e{rng.randrange(4)}/{'f' * rng.randrange(9)}{rng.randrange(12)}"
            lines.append(f"0 {blob_ids[0]}\t{path}\n")
            lines += [
                f"100644 {rng.choice(blob_ids)} {stage}\t{path}\n" for stage in rng.choice(stage_choices)
            ]
        (repo.path / "index-info").write_text("".join(lines))
        repo.run_on_host(f"git update-index --index-version {version} --index-info < index-info")
        return Index(index_path.read_bytes(), "sha1")

    stage_random_paths(900, [(0,)])
    repo.run_on_host("git write-tree")
    edited_index = git_index = Index(index_path.read_bytes(), "sha1")
    for stage_choices in ([(0,), ()], [(0,), ()], [(1, 2, 3), (2,), ()], [(1, 2), (0,)]):
        previous_index, git_index = git_index, stage_random_paths(rng.choice([3, 200]), stage_choices)
        print_index = "git ls-files -s" + "; git write-tree" * (stage_choices[0] == (0,))
        changes = git_index.changes_since(previous_index, 0)
        edited_index = edited_index.edited({path: entries for path, (_, entries) in changes.items()}, {})
        (repo.path / "edited-index").write_bytes(edited_index.data)
        edited_listing = repo.run_on_host(f"export GIT_INDEX_FILE=edited-index; {print_index}")
        assert edited_listing == repo.run_on_host(print_index)


def test_corrupt_index_is_parsed_or_rejected(repo):
    rng = random.Random(3)
    for version in (2, 4):
        repo.run_on_host(f"git update-index --index-version {version}")
        valid_data = (repo.path / ".git" / "index").read_bytes()
        rejection_count = 0
        for _ in range(1500):
            corrupt_data = bytearray(
                valid_data[: rng.choice([None, None, rng.randrange(1, len(valid_data))])]
            )
            corrupt_data[rng.randrange(len(corrupt_data))] = rng.choice([0, 1, 0x40, 0x80, 0xFF])
            try:
                Index(bytes(corrupt_data), "sha1").changes_since(Index(valid_data, "sha1"), 0)
            except Refused:
                rejection_count += 1
        assert 0 < rejection_count < 1500
