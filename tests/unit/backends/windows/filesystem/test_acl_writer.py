"""The ACL journal, the sandbox registry, and recovery from failures, on an in-memory file system."""

import json

import pytest
from support.windows.fake_ntfs import PROFILE_ACES, USERS_SID, WORKSPACE, FakeSandbox, MemoryFileSystem

from stockade.backends.windows.filesystem import acl_journal, acl_propagation
from stockade.backends.windows.filesystem.acl_journal import JOURNAL_FILE_NAME
from stockade.backends.windows.filesystem.acl_writer import AclWriter
from stockade.backends.windows.filesystem.sandbox_registry import SandboxRegistry
from stockade.backends.windows.plan import acl
from stockade.backends.windows.plan.acl import Ace, Dacl
from stockade.common.errors import CannotEnforce, StockadeError

RULES = {WORKSPACE: "workspace", f"{WORKSPACE}\\.git": "protected", f"{WORKSPACE}\\.env": "hidden"}


def create_project(source_file_count=3):
    file_system = MemoryFileSystem()
    for relative_path in (".git\\config", ".env", *(f"src\\{index}" for index in range(source_file_count))):
        file_system.create_file(f"{WORKSPACE}\\{relative_path}")
    return file_system


@pytest.fixture
def file_system():
    return create_project()


def test_second_start_writes_nothing_and_opens_constant_file_count(tmp_path):
    open_counts = []
    for file_count in (3, 300):
        file_system, state_directory = create_project(file_count), tmp_path / str(file_count)
        FakeSandbox(file_system, state_directory, RULES).close()
        assert len(file_system.written_paths) > file_count
        file_system.written_paths, file_system.open_count = [], 0
        journal_mtime = (state_directory / JOURNAL_FILE_NAME).stat().st_mtime_ns
        FakeSandbox(file_system, state_directory, RULES).close()
        assert file_system.written_paths == []
        assert (state_directory / JOURNAL_FILE_NAME).stat().st_mtime_ns == journal_mtime
        open_counts.append(file_system.open_count)
    assert open_counts[0] == open_counts[1]


def test_ace_is_journaled_before_it_is_written(file_system, tmp_path):
    def assert_explicit_aces_journaled(path, dacl):
        entries = json.loads((tmp_path / JOURNAL_FILE_NAME).read_text())["paths"].get(path, [])
        explicit_keys = {ace.inheritance_key for ace in dacl.aces if not ace.flags & acl.INHERITED_ACE}
        assert explicit_keys <= {(entry["type"], entry["mask"], entry["sid"]) for entry in entries}

    file_system.pre_write_hook = assert_explicit_aces_journaled
    FakeSandbox(file_system, tmp_path, RULES)
    assert file_system.written_paths


@pytest.mark.parametrize("next_action", ["start", "uninstall"])
def test_start_interrupted_at_any_write_is_completed_or_reverted(file_system, tmp_path, next_action):
    initial_dacls = file_system.snapshot_dacls()
    FakeSandbox(file_system, tmp_path / "uninterrupted", RULES).close()
    final_dacls = file_system.snapshot_dacls()
    for write_index in range(len(file_system.written_paths)):
        for path, file in file_system.files.items():
            file.dacl = initial_dacls[path]
        file_system.written_paths, state_directory = [], tmp_path / str(write_index)

        def interrupt_write(*_, write_index=write_index):
            if len(file_system.written_paths) == write_index:
                raise KeyboardInterrupt

        file_system.pre_write_hook = interrupt_write
        with pytest.raises(KeyboardInterrupt):
            FakeSandbox(file_system, state_directory, RULES)
        file_system.pre_write_hook = lambda *_: None
        if next_action == "start":
            FakeSandbox(file_system, state_directory, RULES).close()
        else:
            writer = AclWriter(file_system, str(state_directory), print)
            writer.remove_aces(writer.load_journaled_aces())
        assert file_system.snapshot_dacls() == (final_dacls if next_action == "start" else initial_dacls)


def test_replaced_file_receives_aces_again(file_system, tmp_path):
    FakeSandbox(file_system, tmp_path, RULES).close()
    expected_aces = file_system.files[f"{WORKSPACE}\\.env"].dacl.aces
    new_file = file_system.create_file(f"{WORKSPACE}\\.env")
    FakeSandbox(file_system, tmp_path, RULES)
    assert set(new_file.dacl.aces) == set(expected_aces)


@pytest.mark.parametrize(
    "content",
    [
        b"\0" * 64,
        b"",
        b"[]",
        b'{"format": 1, "paths": {"C:": [1]}}',
        b'{"format": 1, "paths": {"C:": [{"type": 0, "flags": null, "mask": "", "sid": "", "done": true}]}}',
    ],
    ids=["null-bytes", "empty", "array", "non-object-ace", "invalid-ace-fields"],
)
def test_corrupt_journal_is_reported_backed_up_and_rebuilt(file_system, tmp_path, content):
    (first_sandbox := FakeSandbox(file_system, tmp_path, RULES)).close()
    expected_aces = first_sandbox.writer.load_journaled_aces()
    (tmp_path / JOURNAL_FILE_NAME).write_bytes(content)
    sandbox = FakeSandbox(file_system, tmp_path, RULES)
    assert JOURNAL_FILE_NAME in sandbox.progress_messages[0]
    assert sandbox.writer.load_journaled_aces() == expected_aces
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [content]


def test_deleted_workspace_is_pruned_from_journal(file_system, tmp_path):
    FakeSandbox(file_system, tmp_path, RULES).close()
    file_system.files = {
        path: file for path, file in file_system.files.items() if not path.startswith(WORKSPACE)
    }
    file_system.create_directory("C:\\next")
    sandbox = FakeSandbox(file_system, tmp_path, {"C:\\next": "workspace"})
    assert set(sandbox.writer.load_journaled_aces()) == {"C:\\next", "C:\\Users", "C:\\Users\\me"}


def test_format_1_journal_and_registration_are_read_and_reverted(file_system, tmp_path):
    sid, initial_dacls = "S-1-5-21-4-5-6-7", file_system.snapshot_dacls()
    for path, file in file_system.files.items():
        if path.startswith(WORKSPACE):
            flags = 3 if path == WORKSPACE else 0x13 if file.is_directory else 0x10
            file.dacl = Dacl((Ace(0, flags, 1245631, sid), *file.dacl.aces), False)
    entry = {"type": 0, "flags": 3, "mask": 1245631, "sid": sid, "done": True}
    registration = {
        "format": 1,
        "access": {WORKSPACE.lower(): "write"},
        "sids": [sid],
        "placeholders": [WORKSPACE],
        "account": None,
    }
    (tmp_path / "acl-journal.json").write_text(json.dumps({"format": 1, "paths": {WORKSPACE: [entry]}}))
    (tmp_path / "open").mkdir()
    (tmp_path / "open/killed.json").write_text(json.dumps(registration))

    registry = SandboxRegistry(file_system, str(tmp_path))
    assert registry.read_other_registrations(is_alive=False)["killed"].placeholders == (WORKSPACE,)
    writer = AclWriter(file_system, str(tmp_path), print)
    assert writer.remove_aces(writer.load_journaled_aces()) == {}
    assert writer.load_journaled_aces() == {}
    assert file_system.snapshot_dacls() == initial_dacls


def test_journal_with_newer_format_is_rejected(file_system, tmp_path):
    (tmp_path / JOURNAL_FILE_NAME).write_text('{"format": 2}')
    with pytest.raises(StockadeError, match="newer Stockade"):
        FakeSandbox(file_system, tmp_path, RULES)


def test_uneditable_root_is_rejected_with_fix(file_system, tmp_path):
    file_system.files[WORKSPACE].is_dacl_editable = False
    with pytest.raises(CannotEnforce, match=r"(?s)me\\work: Access is denied.*icacls"):
        FakeSandbox(file_system, tmp_path, RULES)


def test_uneditable_protected_path_is_reported_as_gap_on_every_start(file_system, tmp_path):
    file_system.files[f"{WORKSPACE}\\.git\\config"].is_dacl_editable = False
    for _ in range(2):
        (gap,) = FakeSandbox(file_system, tmp_path, RULES).gaps
        assert gap.name == "protected.acl" and ".git\\config" in gap.cause


def test_directory_with_inheritance_disabled_is_reported_and_unchanged(file_system, tmp_path):
    directory = file_system.create_directory(
        f"{WORKSPACE}\\keys", explicit_aces=PROFILE_ACES, is_protected=True
    )
    assert f"{WORKSPACE}\\keys" in FakeSandbox(file_system, tmp_path, RULES).progress_messages[0]
    assert directory.dacl == Dacl(PROFILE_ACES, True)


def test_journal_write_count_is_independent_of_explicit_denial_count(tmp_path, monkeypatch):
    written_paths, write_json = [], acl_journal.write_json_atomically

    def record_write(path, value):
        written_paths.append(path)
        write_json(path, value)

    monkeypatch.setattr(acl_journal, "write_json_atomically", record_write)
    write_counts = []
    for file_count in (2, 40):
        file_system = create_project()
        for index in range(file_count):
            file_system.create_file(
                f"{WORKSPACE}\\src\\{index}", explicit_aces=[Ace(acl.ALLOW, 0, acl.READ_MASK, USERS_SID)]
            )
        written_paths.clear()
        sandbox = FakeSandbox(
            file_system, tmp_path / str(file_count), {WORKSPACE: "workspace", f"{WORKSPACE}\\src": "hidden"}
        )
        assert f"{WORKSPACE}\\src\\{file_count - 1}" in sandbox.writer.load_journaled_aces()
        write_counts.append(len(written_paths))
    assert write_counts[0] == write_counts[1]


@pytest.mark.parametrize(
    "content",
    ["", '{"format": 2, "access": {}, "sids": [], "placeholders": [], "account": ""}'],
    ids=["empty", "newer-format"],
)
def test_unreadable_registration_blocks_start_only_while_sandbox_is_open(file_system, tmp_path, content):
    first_sandbox = FakeSandbox(file_system, tmp_path, RULES)
    sandbox_id = first_sandbox.registry.sandbox_id
    (registration_path := tmp_path / "open" / f"{sandbox_id}.json").write_text(content)
    with pytest.raises(CannotEnforce, match="close the other sandboxes"):
        FakeSandbox(file_system, tmp_path, RULES)
    first_sandbox.close()
    registration_path.write_text(content)
    registry = FakeSandbox(file_system, tmp_path, RULES).registry
    assert list(registry.read_other_registrations(is_alive=False)) == [sandbox_id]


def test_slow_propagation_reports_progress(file_system, tmp_path, monkeypatch):
    monkeypatch.setattr(acl_propagation, "_PROGRESS_INTERVAL_SECONDS", -1)
    sandbox = FakeSandbox(file_system, tmp_path, RULES)
    assert f"setting permissions in {WORKSPACE}: 5 files so far" in sandbox.progress_messages
