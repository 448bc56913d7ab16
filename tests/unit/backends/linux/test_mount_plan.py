"""The mount plan, with `PathRules.match_rule` as the oracle."""

from support.marks import require_platform

require_platform("linux")

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade import Policy
from stockade.backends.linux.monitor import bubblewrap_builder
from stockade.backends.linux.plan import mounts
from stockade.policy.base.host_info import HostInfo
from stockade.policy.base.mountinfo import MountTable
from stockade.policy.rules import HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule

ROOT_MOUNTINFO = "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
WSL_MOUNTINFO = ROOT_MOUNTINFO + (
    "2 1 0:50 / /mnt/c rw - 9p C:\\134 rw,aname=drvfs;path=C:\\;uid=1000\n"
    "3 1 0:51 / /usr/lib/wsl/drivers ro - 9p drivers ro,aname=drivers\n"
    "4 1 8:1 / /mnt/wslg/distro ro - ext4 /dev/sda rw\n"
    "5 1 0:52 /.X11-unix /tmp/.X11-unix ro - tmpfs none rw\n"
    "6 1 8:1 /home/u/.ssh/keys /mnt/my\\040keys rw - ext4 /dev/sda rw\n"
)
ACCESS_BY_ACTION = {
    mounts.WRITABLE: WRITE,
    mounts.READ_ONLY: READ,
    mounts.READ_ONLY_OVERLAY: READ,
    mounts.OVERLAY: PRIVATE,
    mounts.EMPTY_DIRECTORY: HIDDEN,
}
PATH_STRATEGY = st.lists(st.sampled_from(["a", "ab", "a b", "a-"]), min_size=1, max_size=4).map(
    lambda components: "/" + "/".join(components)
)


def create_filesystem(mountinfo):
    """Return a fake host on which every path is a directory."""
    return mounts.HostFilesystem(
        stat_path=lambda _: mounts.PathStatus("directory"),
        read_text=lambda _: "",
        resolve_path=lambda path: path,
        mount_table=MountTable(mountinfo),
        can_overlay=lambda _: True,
    )


ROOT_FILESYSTEM, WSL_FILESYSTEM = create_filesystem(ROOT_MOUNTINFO), create_filesystem(WSL_MOUNTINFO)


def create_rules(*rules):
    return PathRules(Policy("/w"), HostInfo("linux", ("/home/u",), {}, ()), rules)


def get_effective_access(operations, path):
    """Simulate the kernel: the last mount at `path` or at one of its ancestors determines the access."""
    actions = [
        operation.action
        for operation in operations
        if operation.action != mounts.RENAME_PROTECTION and f"{path}/".startswith(f"{operation.target}/")
    ]
    return ACCESS_BY_ACTION[actions[-1]] if actions else READ


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.dictionaries(PATH_STRATEGY, st.sampled_from([HIDDEN, READ, PRIVATE, WRITE]), max_size=8), PATH_STRATEGY
)
def test_plan_for_random_rules_grants_same_access_as_rules(access_by_path, queried_path):
    rules = create_rules()
    for path, access in sorted(access_by_path.items()):
        # The resolver creates a PRIVATE rule only inside a read-only directory.
        if access != PRIVATE or rules.match_parent_rule(path).access == READ:
            rules.add_rule(Rule(path, access, "test", ""))
    operations = mounts.plan_mounts(rules, ROOT_FILESYSTEM)
    assert get_effective_access(operations, queried_path) == rules.match_rule(queried_path).access
    # Renaming a writable ancestor would move a restricted path, so each such ancestor must be a mount point.
    targets = {operation.target for operation in operations}
    for rule in rules.sorted_rules:
        for ancestor in rules.path_style.iter_ancestors(rule.path):
            assert rule.is_writable or not rules.match_rule(ancestor).is_writable or ancestor in targets


def test_secret_with_mount_aliases_is_hidden_at_every_alias():
    rules = create_rules(Rule("/home/u/.ssh", HIDDEN, "secret", ""))
    operations = mounts.plan_mounts(
        mounts.add_mount_aliases(rules, WSL_FILESYSTEM.mount_table), WSL_FILESYSTEM
    )
    hidden_paths = {
        operation.target for operation in operations if operation.action == mounts.EMPTY_DIRECTORY
    }
    assert hidden_paths == {"/home/u/.ssh", "/mnt/wslg/distro/home/u/.ssh", "/mnt/my keys"}


def test_mount_table_on_wsl_lists_windows_drives():
    assert MountTable(WSL_MOUNTINFO).list_windows_drives() == ["/mnt/c"]


def test_temp_directory_with_submount_uses_symlinks_and_keeps_paths_hidden():
    rules = create_rules(Rule("/tmp", PRIVATE, "test", ""), Rule("/tmp/key", HIDDEN, "hidden", ""))
    operations = mounts.plan_mounts(rules, WSL_FILESYSTEM)
    actions = {operation.target: operation.action for operation in operations}
    assert actions["/tmp"] == mounts.TEMP_SYMLINKS
    assert actions["/tmp/key"] == actions[mounts.HOST_ALIAS_ROOT + "/tmp/key"] == mounts.EMPTY_DIRECTORY
    variables = mounts.plan_redirected_variables(rules, operations, WSL_FILESYSTEM, "/tmp/.stockade")
    assert variables["TMPDIR"] == "/tmp/.stockade"


def test_protected_path_on_windows_drive_reports_case_gap():
    def find_gap_names(workspace):
        rules = create_rules(
            Rule(workspace, WRITE, "workspace", ""), Rule(f"{workspace}/.git", READ, "protected", "")
        )
        operations = mounts.plan_mounts(rules, WSL_FILESYSTEM)
        return [gap.name for gap in mounts.find_case_insensitivity_gaps(operations, WSL_FILESYSTEM)]

    assert find_gap_names("/mnt/c/app") == ["protected.case"]
    assert find_gap_names("/home/u/app") == []


def test_bubblewrap_path_with_special_characters_stays_one_argument():
    path = "/w/--bind / /\n"
    argv = bubblewrap_builder.build_mount_arguments([mounts.MountOperation(mounts.WRITABLE, path, path)], str)
    assert argv[5:8] == ["--bind", path, path]


def test_protected_path_in_dev_or_hidden_directory_exposes_no_host_file():
    # A command can make any of these paths protected by creating a symlink to it.
    protected_paths = ("/dev", "/dev/shm", "/mnt/wslg/distro/home/u/.ssh", "/mnt/wslg/distro/home/u/.ssh/id")
    rules = create_rules(
        Rule("/home/u/.ssh", HIDDEN, "secret", ""),
        *(Rule(path, READ, "protected", "", True) for path in protected_paths),
    )
    operations = mounts.plan_mounts(
        mounts.add_mount_aliases(rules, WSL_FILESYSTEM.mount_table), WSL_FILESYSTEM
    )
    assert not [operation for operation in operations if operation.action == mounts.READ_ONLY]
    assert get_effective_access(operations, protected_paths[-1]) == HIDDEN


def test_operation_description_for_substitute_file_omits_content():
    assert str(mounts.MountOperation(mounts.SUBSTITUTE_FILE, "/w/a", "content")) == "substitute file at /w/a"
    assert str(mounts.MountOperation(mounts.READ_ONLY, "/w/a", "/b")) == "read-only at /w/a from /b"
