"""Applies ACL plans to an in-memory file system, and evaluates the result with Samba's access check."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.windows.access_check_oracle import AccessCheckOracle
from support.windows.fake_ntfs import (
    ACCOUNT_SID,
    DATA_DRIVE_ACES,
    ELEVATED_PRINCIPALS,
    GROUP_SID,
    HOME,
    HOST,
    PROFILE_ACES,
    SECOND_ACCOUNT_PRINCIPALS,
    UNELEVATED_PRINCIPALS,
    USER_SID,
    USERS_SID,
    WORKSPACE,
    FakeSandbox,
    MemoryFileSystem,
    create_rules,
)

from stockade.backends.windows.filesystem import world_writable
from stockade.backends.windows.plan import acl, permissions
from stockade.backends.windows.plan.acl import ALLOW, INHERIT_TO_ALL, NO_INHERITANCE, Ace
from stockade.common.errors import CannotEnforce, PolicyError
from stockade.policy.rules import ScanResults

# FILE_WRITE_DATA, FILE_APPEND_DATA, FILE_WRITE_EA and FILE_WRITE_ATTRIBUTES.
WRITE_RIGHTS = (0x2, 0x4, 0x10, 0x100)
WORLD_WRITABLE_ACES = [Ace(ALLOW, INHERIT_TO_ALL, acl.FULL_MASK, acl.EVERYONE)]
SSH_DIRECTORY = f"{HOME}\\.ssh"
DOTENV_PATH = f"{WORKSPACE}\\.env"
HIDING_RULES = {WORKSPACE: "workspace", SSH_DIRECTORY: "secret", DOTENV_PATH: "hidden"}
UNHIDING_RULES = {WORKSPACE: "workspace", SSH_DIRECTORY: "unhidden"}


@pytest.fixture(scope="module")
def oracle():
    with AccessCheckOracle.start() as access_check_oracle:
        yield access_check_oracle


@pytest.fixture
def file_system():
    """A file system with an empty workspace."""
    memory_file_system = MemoryFileSystem()
    memory_file_system.create_directory(WORKSPACE)
    return memory_file_system


@pytest.fixture
def sandbox_factory(file_system, tmp_path):
    """A function that opens a sandbox on `file_system`. The default rules have only the workspace."""
    return lambda kinds_by_path=None, principals=ELEVATED_PRINCIPALS: FakeSandbox(
        file_system, tmp_path, kinds_by_path or {WORKSPACE: "workspace"}, principals
    )


@pytest.fixture
def ssh_key(file_system):
    return file_system.create_file(f"{SSH_DIRECTORY}\\key")


@pytest.fixture
def dotenv_file(file_system):
    return file_system.create_file(DOTENV_PATH)


directory_paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=4).map(
    lambda components: "\\".join(("C:\\root", *components))
)
rule_kinds = st.sampled_from(["writable", "writable", "protected", "hidden", "unhidden"])
rule_sets = st.dictionaries(directory_paths, rule_kinds, min_size=1, max_size=5)


def assert_read_access_matches_rules(oracle, sandbox, file_system):
    for path, file in file_system.files.items():
        rule = sandbox.rules.match_rule(path)
        if rule.kind != "default" and (
            rule.kind != "protected" or sandbox.rules.match_parent_rule(rule.path).is_writable
        ):
            assert oracle.can_read(sandbox, file) == rule.is_readable, path


def assert_write_access_matches_rules(oracle, sandbox, file_system):
    rules = sandbox.rules
    rename_protected_paths = {*rules.get_rename_protected_paths(), *rules.writable_roots}
    for path, file in list(file_system.files.items())[1:]:  # The first entry is the drive root.
        is_writable = rules.match_rule(path).is_writable
        assert [oracle.has_right(sandbox, file, right) for right in WRITE_RIGHTS] == [is_writable] * 4, path
        assert not oracle.has_right(sandbox, file, acl.WRITE_DAC), path
        assert not oracle.has_right(sandbox, file, acl.WRITE_OWNER), path
        # Unelevated mode does not prevent deletion outside the writable roots.
        if sandbox.principals.group_sid or any(
            permissions.PATH_STYLE.contains(root, permissions.get_parent_path(path))
            for root in rules.writable_roots
        ):
            is_deletable = is_writable and path not in rename_protected_paths
            assert oracle.can_delete(sandbox, file_system, path) == is_deletable, path
        assert oracle.is_granted_to_user(file, acl.MODIFY_MASK | acl.WRITE_DAC), path


@settings(max_examples=60, derandomize=True, deadline=None, database=None, report_multiple_bugs=False)
@given(
    st.lists(rule_sets, min_size=1, max_size=3),
    st.sampled_from([ELEVATED_PRINCIPALS, ELEVATED_PRINCIPALS, UNELEVATED_PRINCIPALS]),
    st.sampled_from([PROFILE_ACES, DATA_DRIVE_ACES]),
)
def test_access_check_agrees_with_match_rule(oracle, sandbox_rule_sets, principals, root_aces):
    file_system = MemoryFileSystem(root_aces)
    for path in sorted({path for kinds_by_path in sandbox_rule_sets for path in kinds_by_path}):
        file_system.create_directory(path)
    for directory in list(file_system.files):
        file_system.create_file(directory + "\\old")
    initial_dacls = file_system.snapshot_dacls()
    with tempfile.TemporaryDirectory() as state_directory:
        sandboxes = []
        for kinds_by_path in sandbox_rule_sets:
            sandboxes.append(sandbox := FakeSandbox(file_system, state_directory, kinds_by_path, principals))
            assert sandbox.gaps == []
            if principals.group_sid:
                assert_read_access_matches_rules(oracle, sandbox, file_system)
            sandbox.close()
        for directory in [path for path, file in file_system.files.items() if file.is_directory]:
            is_created_by_command = principals.account_sid and any(
                sandbox.rules.match_rule(directory).is_writable for sandbox in sandboxes
            )
            owner_sid = ACCOUNT_SID if is_created_by_command else USER_SID
            file_system.create_file(directory + "\\new", owner_sid=owner_sid)

        # Each token is checked after all plans are applied, to show that no plan affects another's token.
        for sandbox in sandboxes:
            assert_write_access_matches_rules(oracle, sandbox, file_system)

        assert sandbox.writer.remove_aces(sandbox.writer.load_journaled_aces()) == {}
        assert {path: file_system.files[path].dacl for path in initial_dacls} == initial_dacls
        remaining_sids = {ace.sid for file in file_system.files.values() for ace in file.dacl.aces}
        assert remaining_sids == {ace.sid for ace in root_aces}
        assert sandbox.writer.load_journaled_aces() == {}


def test_moved_workspace_is_not_writable_from_new_workspace_at_same_path(
    oracle, file_system, sandbox_factory
):
    old_directory = file_system.create_directory(WORKSPACE)
    assert oracle.can_write(sandbox_factory(), old_directory)
    new_directory = file_system.create_directory(WORKSPACE)
    sandbox = sandbox_factory()
    assert oracle.can_write(sandbox, new_directory) and not oracle.can_write(sandbox, old_directory)


def test_hard_linked_file_is_writable_only_if_all_links_are_writable(oracle, file_system, sandbox_factory):
    outside_file = file_system.create_file(f"{HOME}\\store\\index.js")
    build_output = file_system.create_file(f"{WORKSPACE}\\target\\deps\\app.exe")
    hook = file_system.create_file(f"{WORKSPACE}\\.git\\hook")
    file_system.create_hard_link(f"{HOME}\\store\\index.js", f"{WORKSPACE}\\index.js")
    file_system.create_hard_link(f"{WORKSPACE}\\target\\deps\\app.exe", f"{WORKSPACE}\\target\\app.exe")
    file_system.create_hard_link(f"{WORKSPACE}\\.git\\hook", f"{WORKSPACE}\\hook")
    sandbox = sandbox_factory({WORKSPACE: "workspace", f"{WORKSPACE}\\.git": "protected"})
    assert oracle.can_write(sandbox, build_output)
    assert not oracle.can_write(sandbox, outside_file) and not oracle.can_write(sandbox, hook)
    assert oracle.can_read(sandbox, outside_file)
    assert f"{WORKSPACE}\\index.js" in sandbox.progress_messages[0]


def test_world_writable_directory_is_denied_unless_policy_allows_it(oracle, file_system, sandbox_factory):
    shared_path = f"{HOME}\\shared"
    file_system.create_directory(shared_path, explicit_aces=WORLD_WRITABLE_ACES)
    inheriting_file = file_system.create_file(f"{shared_path}\\file")
    non_inheriting_directory = file_system.create_directory(
        f"{shared_path}\\protected dacl", explicit_aces=WORLD_WRITABLE_ACES, is_protected=True
    )
    workspace = file_system.create_directory(f"{shared_path}\\work")
    sandbox = sandbox_factory({f"{shared_path}\\work": "workspace"})
    assert oracle.can_write(sandbox, workspace)
    assert not oracle.can_write(sandbox, inheriting_file)
    assert not oracle.can_write(sandbox, non_inheriting_directory)
    assert not oracle.can_delete(sandbox, file_system, f"{shared_path}\\file")
    assert sandbox.world_writable_failures == {}
    with pytest.raises(CannotEnforce, match="close that sandbox first"):
        sandbox_factory({shared_path: "workspace"})
    sandbox.close()
    sandbox = sandbox_factory({shared_path: "workspace"})
    assert oracle.can_write(sandbox, inheriting_file) and oracle.can_write(sandbox, non_inheriting_directory)


def test_nested_world_writable_workspace_is_denied_to_other_sandboxes(oracle, file_system, sandbox_factory):
    file_system.create_directory(f"{HOME}\\shared", explicit_aces=WORLD_WRITABLE_ACES)
    inner_directory = file_system.create_directory(
        f"{HOME}\\shared\\inner", explicit_aces=WORLD_WRITABLE_ACES
    )
    for workspace in (f"{HOME}\\shared\\inner", WORKSPACE) * 2:
        sandbox = sandbox_factory({workspace: "workspace"})
        assert oracle.can_write(sandbox, inner_directory) == (workspace != WORKSPACE)
        sandbox.close()


def test_setup_denies_world_writable_directory_deep_in_program_data(oracle, file_system, sandbox_factory):
    report_queue = file_system.create_directory(
        "C:\\ProgramData\\Microsoft\\Windows\\WER\\ReportQueue", explicit_aces=WORLD_WRITABLE_ACES
    )
    sandbox = sandbox_factory()
    assert oracle.can_write(sandbox, report_queue)
    host = HOST.replace(environ={"PROGRAMDATA": "C:\\ProgramData"})
    assert world_writable.deny_writes_during_setup(sandbox.writer, host, GROUP_SID) == {}
    assert not oracle.can_write(sandbox, report_queue)


def test_scan_result_is_protected_without_new_root_propagation(oracle, file_system, sandbox_factory):
    source_file = file_system.create_file(f"{WORKSPACE}\\source")
    hooks_directory = file_system.create_directory(f"{WORKSPACE}\\hooks")
    first_sandbox = sandbox_factory()
    file_system.written_paths = []
    second_sandbox = sandbox_factory({WORKSPACE: "workspace", f"{WORKSPACE}\\hooks": "scanned"})
    sandbox_factory().close()
    assert oracle.can_write(second_sandbox, source_file)
    assert not oracle.can_write(second_sandbox, hooks_directory)
    assert f"{WORKSPACE}\\source" not in file_system.written_paths
    first_sandbox.close()
    second_sandbox.close()
    assert oracle.can_write(sandbox_factory(), hooks_directory)


def test_uneditable_world_writable_directory_is_reported(tmp_path):
    file_system = MemoryFileSystem((*PROFILE_ACES, Ace(ALLOW, NO_INHERITANCE, acl.MODIFY_MASK, acl.EVERYONE)))
    directory = file_system.create_directory(
        "C:\\Users\\Public\\drop", explicit_aces=[Ace(ALLOW, INHERIT_TO_ALL, 0x2, acl.EVERYONE)]
    )
    directory.is_dacl_editable = False
    file_system.create_directory(WORKSPACE)
    sandbox = FakeSandbox(file_system, tmp_path, {WORKSPACE: "workspace"})
    assert set(sandbox.world_writable_failures) == {"C:\\", "C:\\Users\\Public\\drop"}
    assert "C:" not in file_system.written_paths


def test_hidden_directory_hides_descendants_with_explicit_grants(oracle, file_system, sandbox_factory):
    old_workspace_file = file_system.create_file(f"{HOME}\\clients\\acme\\code.py")
    public_aces = [*PROFILE_ACES, Ace(ALLOW, NO_INHERITANCE, acl.READ_MASK, USERS_SID)]
    public_file = file_system.create_file(
        f"{HOME}\\clients\\list", explicit_aces=public_aces, is_protected=True
    )
    (first_sandbox := sandbox_factory({f"{HOME}\\clients\\acme": "workspace"})).close()
    assert oracle.can_read(first_sandbox, old_workspace_file) and oracle.can_read(first_sandbox, public_file)
    sandbox = sandbox_factory({WORKSPACE: "workspace", f"{HOME}\\clients": "hidden"})
    assert not oracle.can_read(sandbox, old_workspace_file) and not oracle.can_read(sandbox, public_file)


def test_sandboxes_on_same_root_have_independent_read_access(oracle, sandbox_factory, ssh_key, dotenv_file):
    initial_key_dacl = ssh_key.dacl
    hiding_sandbox = sandbox_factory(HIDING_RULES)
    unhiding_sandbox = sandbox_factory(UNHIDING_RULES, SECOND_ACCOUNT_PRINCIPALS)
    for file in (dotenv_file, ssh_key):
        assert not oracle.can_read(hiding_sandbox, file) and oracle.can_read(unhiding_sandbox, file)
    unhiding_sandbox.close()
    assert ssh_key.dacl == initial_key_dacl and not oracle.can_read(hiding_sandbox, dotenv_file)
    with pytest.raises(CannotEnforce, match="another open sandbox hides"):
        sandbox_factory({SSH_DIRECTORY: "writable"}, SECOND_ACCOUNT_PRINCIPALS)


def test_path_unhidden_by_killed_sandbox_is_hidden_from_next_sandbox(oracle, sandbox_factory, ssh_key):
    sandbox_factory({SSH_DIRECTORY: "unhidden"}).registry.close()
    assert not oracle.can_read(sandbox_factory({SSH_DIRECTORY: "secret"}), ssh_key)


def test_object_dacl_grants_no_right_to_other_sandbox_account(sandbox_factory):
    dacl = sandbox_factory().token_spec.object_dacl
    same_account_rights, other_account_rights = (
        dacl.get_granted_rights((principals.account_sid, GROUP_SID, *acl.ANY_ACCOUNT_SIDS))
        for principals in (ELEVATED_PRINCIPALS, SECOND_ACCOUNT_PRINCIPALS)
    )
    assert same_account_rights and not other_account_rights


def test_shared_account_cannot_unhide_path_that_open_sandbox_hides(
    oracle, sandbox_factory, ssh_key, dotenv_file
):
    initial_key_dacl = ssh_key.dacl
    hiding_sandbox = sandbox_factory(HIDING_RULES)
    assert ssh_key.dacl == initial_key_dacl
    sandbox_factory().close()
    with pytest.raises(CannotEnforce, match=r"another open sandbox hides .*\.ssh"):
        sandbox_factory(UNHIDING_RULES)
    assert not oracle.can_read(hiding_sandbox, dotenv_file) and not oracle.can_read(hiding_sandbox, ssh_key)
    hiding_sandbox.close()
    unhiding_sandbox = sandbox_factory(UNHIDING_RULES)
    assert oracle.can_read(unhiding_sandbox, dotenv_file) and oracle.can_read(unhiding_sandbox, ssh_key)
    unhiding_sandbox.close()
    assert ssh_key.dacl == initial_key_dacl


def test_grant_is_not_propagated_to_credential_store(oracle, file_system, sandbox_factory):
    credentials_file = file_system.create_file(f"{HOME}\\.cargo\\credentials")
    initial_dacl = credentials_file.dacl
    sandbox = sandbox_factory({f"{HOME}\\.cargo": "writable", f"{HOME}\\.cargo\\credentials": "secret"})
    assert not oracle.can_read(sandbox, credentials_file) and not oracle.can_write(sandbox, credentials_file)
    assert [ace for ace in credentials_file.dacl.aces if ace.kind == ALLOW] == list(initial_dacl.aces)


def test_workspace_ancestor_is_listable_but_its_files_are_unreadable(oracle, file_system, sandbox_factory):
    home_file = file_system.create_file(f"{HOME}\\notes.txt")
    sandbox = sandbox_factory()
    assert oracle.can_read(sandbox, file_system.files[HOME]) and not oracle.can_read(sandbox, home_file)
    assert "C:" not in file_system.written_paths


def test_restricting_sids_exclude_user_and_group(sandbox_factory):
    elevated_spec = sandbox_factory(principals=ELEVATED_PRINCIPALS).token_spec
    unelevated_spec = sandbox_factory(principals=UNELEVATED_PRINCIPALS).token_spec
    assert not {USER_SID, GROUP_SID} & {*elevated_spec.restricting_sids, *unelevated_spec.restricting_sids}
    assert {ACCOUNT_SID, acl.EVERYONE} <= set(elevated_spec.restricting_sids)
    assert (elevated_spec.should_disable_logon_sid, unelevated_spec.should_disable_logon_sid) == (True, False)


def test_symlink_to_protected_path_cannot_be_retargeted():
    rules = create_rules({WORKSPACE: "workspace", f"{WORKSPACE}\\real": "protected"})
    rules.scan_results = ScanResults(symlinks=(f"{WORKSPACE}\\.git",))
    (ace,) = permissions.create_acl_plan(rules, ELEVATED_PRINCIPALS, {}).denials[f"{WORKSPACE}\\.git"]
    assert (ace.flags, ace.mask) == (NO_INHERITANCE, acl.CHANGE_MASK)


def test_root_sid_matches_sid_in_aces_of_earlier_releases():
    rules = create_rules({WORKSPACE: "workspace", DOTENV_PATH: "hidden"})
    plan = permissions.create_acl_plan(rules, ELEVATED_PRINCIPALS, {WORKSPACE: 7})
    assert plan.restricting_sids == ("S-1-5-21-88524737-1647154067-403597586-1895297236",)


def test_hidden_paths_add_no_restricting_sids():
    hidden_rules = {f"{WORKSPACE}\\{index}": "hidden" for index in range(3000)}
    rules = create_rules({WORKSPACE: "workspace"} | hidden_rules)
    assert len(permissions.create_acl_plan(rules, ELEVATED_PRINCIPALS, {}).restricting_sids) == 1


def test_too_many_writable_roots_are_rejected():
    rules = create_rules({f"{WORKSPACE}{index}": "writable" for index in range(300)})
    with pytest.raises(PolicyError, match=r"has 300 writable roots.*at most 256 writable roots"):
        permissions.create_acl_plan(rules, ELEVATED_PRINCIPALS, {})


@pytest.mark.parametrize("rule_kind", ["scanned", "hidden"])
def test_denial_overrides_grants_converted_to_explicit_aces(oracle, file_system, sandbox_factory, rule_kind):
    file = file_system.create_file(f"{WORKSPACE}\\tools\\hook")
    (first_sandbox := sandbox_factory()).close()
    # This is the effect of `icacls /inheritance:d`.
    file.dacl = acl.Dacl(tuple(ace._replace(flags=NO_INHERITANCE) for ace in file.dacl.aces), True)
    assert oracle.can_write(first_sandbox, file) and oracle.can_read(first_sandbox, file)
    sandbox = sandbox_factory({WORKSPACE: "workspace", f"{WORKSPACE}\\tools": rule_kind})
    assert not oracle.can_write(sandbox, file)
    assert oracle.can_read(sandbox, file) == (rule_kind == "scanned")


def test_hidden_directory_hides_renamed_former_workspace(oracle, file_system, sandbox_factory):
    source_file = file_system.create_file(f"{HOME}\\clients\\acme\\code.py")
    (first_sandbox := sandbox_factory({f"{HOME}\\clients\\acme": "workspace"})).close()
    file_system.rename(f"{HOME}\\clients\\acme", f"{HOME}\\clients\\acme-old")
    assert oracle.can_read(first_sandbox, source_file)
    sandbox = sandbox_factory({WORKSPACE: "workspace", f"{HOME}\\clients": "hidden"})
    assert not oracle.can_read(sandbox, source_file)


def test_root_with_explicit_aces_in_hidden_directory_stays_accessible(oracle, file_system, sandbox_factory):
    output_path = f"{WORKSPACE}\\private\\out"
    output_directory = file_system.create_directory(output_path, explicit_aces=WORLD_WRITABLE_ACES)
    sandbox = sandbox_factory(
        {WORKSPACE: "workspace", f"{WORKSPACE}\\private": "hidden", output_path: "writable"}
    )
    assert oracle.can_read(sandbox, output_directory) and oracle.can_write(sandbox, output_directory)


def test_hard_link_in_directory_moved_during_propagation_is_counted_once(
    oracle, file_system, sandbox_factory
):
    outside_file = file_system.create_file(f"{HOME}\\store\\index.js")
    for name in "ab":
        file_system.create_directory(f"{WORKSPACE}\\{name}")
    file_system.create_hard_link(f"{HOME}\\store\\index.js", f"{WORKSPACE}\\b\\index.js")

    def move_into_unvisited_directory(path, _dacl):
        if path == f"{WORKSPACE}\\b\\index.js":
            file_system.rename(f"{WORKSPACE}\\b", f"{WORKSPACE}\\a\\b")

    file_system.pre_write_hook = move_into_unvisited_directory
    sandbox = sandbox_factory()
    assert f"{WORKSPACE}\\a\\b\\index.js" in file_system.files
    assert not oracle.can_write(sandbox, outside_file)


def test_root_without_protected_path_has_undeletable_placeholder(oracle, file_system, sandbox_factory):
    """The placeholder keeps the root nonempty, because an empty directory can be converted to a junction."""
    root = file_system.create_directory(root_path := f"{HOME}\\.agents")
    placeholder = file_system.create_directory(placeholder_path := f"{root_path}\\.stockade")
    sandbox = sandbox_factory(
        {WORKSPACE: "workspace", f"{WORKSPACE}\\.git": "scanned", root_path: "writable"}
    )
    assert sandbox.plan.placeholders == (f"{WORKSPACE}\\.git", placeholder_path)
    assert oracle.can_write(sandbox, root) and not oracle.can_write(sandbox, placeholder)
    assert not oracle.can_delete(sandbox, file_system, placeholder_path)


def test_private_directory_in_hidden_directory_stays_readable(oracle, file_system, tmp_path):
    private_aces = permissions.create_private_dacl(ELEVATED_PRINCIPALS).aces
    private_directory, other_directory = (
        file_system.create_directory(f"{HOME}\\local\\{name}", explicit_aces=private_aces, is_protected=True)
        for name in "ab"
    )
    kinds_by_path = {WORKSPACE: "workspace", f"{HOME}\\local": "hidden"}
    sandbox = FakeSandbox(file_system, tmp_path, kinds_by_path, stockade_directories=[f"{HOME}\\local\\a"])
    assert oracle.can_read(sandbox, private_directory) and not oracle.can_read(sandbox, other_directory)
