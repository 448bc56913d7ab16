"""The generated Seatbelt profile, as an SBPL evaluator decides it. No test starts a process."""

from support.marks import require_platform

require_platform("linux", "darwin")

import os
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.macos.sbpl import ProfileEvaluator

from stockade import Policy, PolicyError
from stockade.backends.macos.profile import MAX_PATH_COUNT, SandboxLayout, plan_profile
from stockade.backends.macos.seatbelt import parse_socket_paths
from stockade.policy.base.host_info import HostInfo
from stockade.policy.resolver import resolve_policy
from stockade.policy.rules import HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule, ScanResults

HOST_INFO = HostInfo("darwin", ("/Users/me",), {}, ())
STATE_DIRECTORY = "/Users/me/.local/state/stockade"
TEMP_DIRECTORY = f"{STATE_DIRECTORY}/scratch-1/ab/tmp"
TYPICAL_ACCESS_BY_PATH = {
    "/w": WRITE,
    "/w/.git": READ,
    "/w/a/b/.git": READ,
    "/w/.env": HIDDEN,
    STATE_DIRECTORY: HIDDEN,
    "/private/tmp": PRIVATE,
}
TYPICAL_LAYOUT = SandboxLayout((TEMP_DIRECTORY,))
PATH_COMPONENTS = ["a", "ab", "A b", ".git", 'q"); (allow default', "\\"]


def build_rules(access_by_path, scan_results=None, **policy):
    rules = [Rule(path, access, "writable", "", True) for path, access in access_by_path.items()]
    return PathRules(Policy("/w", **policy), HOST_INFO, rules, scan_results)


def build_evaluator(
    access_by_path=TYPICAL_ACCESS_BY_PATH,
    scan_results=None,
    layout=TYPICAL_LAYOUT,
    **policy,
):
    return ProfileEvaluator(plan_profile(build_rules(access_by_path, scan_results, **policy), layout))


def assert_profile_matches_rules(rules, evaluator, paths):
    restricted_paths = [rule.path for rule in rules.sorted_rules if not rule.is_writable]
    restricted_paths += rules.scan_results.symlinks
    for path in paths:
        rule = rules.match_rule(path)
        for operation in ("file-read-data", "file-read-xattr", "file-clone", "process-exec"):
            assert evaluator.is_allowed(operation, path) == rule.is_readable, (operation, path)
        for operation in ("file-write-data", "file-write-mode", "file-write-times", "file-link"):
            assert evaluator.is_allowed(operation, path) == rule.is_writable, (operation, path)
        is_root = rules.path_style.normalize_path(rule.path) == rules.path_style.normalize_path(path)
        has_restricted_descendant = any(
            rules.path_style.contains(path, restricted_path) for restricted_path in restricted_paths
        )
        is_creatable = (
            rule.is_writable and rules.match_parent_rule(path).is_writable and not has_restricted_descendant
        )
        assert evaluator.is_allowed("file-write-create", path) == is_creatable, path
        assert evaluator.is_allowed("file-write-unlink", path) == (is_creatable and not is_root), path


ABSOLUTE_PATHS = st.lists(st.sampled_from(PATH_COMPONENTS), min_size=1, max_size=4).map(
    lambda names: "/" + "/".join(names)
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.dictionaries(ABSOLUTE_PATHS, st.sampled_from([HIDDEN, READ, PRIVATE, WRITE, WRITE]), max_size=12),
    st.lists(ABSOLUTE_PATHS),
)
def test_profile_for_random_rules_matches_rules(access_by_path, random_paths):
    rules = build_rules(access_by_path)
    profile = plan_profile(rules, SandboxLayout())
    nearby_paths = [
        variant
        for path in access_by_path
        for variant in (path, path + "/x", path + "x", path.upper(), os.path.dirname(path))
    ]
    assert_profile_matches_rules(
        rules, ProfileEvaluator(profile), [path for path in nearby_paths + random_paths if path != "/"]
    )
    assert "allow default" not in profile.text


RELATIVE_PATHS = st.lists(st.sampled_from(["a", "b", "c d"]), min_size=1, max_size=3).map("/".join)
SHORT_PATH_LISTS = st.lists(RELATIVE_PATHS, max_size=2)


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    SHORT_PATH_LISTS,
    SHORT_PATH_LISTS,
    SHORT_PATH_LISTS,
    SHORT_PATH_LISTS,
    SHORT_PATH_LISTS,
    st.sampled_from(["read-only", "workspace-write"]),
)
def test_profile_for_resolved_policy_matches_rules(repositories, roots, protected, hidden, unhidden, mode):
    with tempfile.TemporaryDirectory() as temp_directory:
        base_path = Path(temp_directory).resolve()
        for name in (
            "home/.ssh",
            "work/real",
            *(f"work/{repository}/.git" for repository in repositories),
            *(f"work/{root}" for root in roots),
        ):
            (base_path / name).mkdir(parents=True, exist_ok=True)
        (base_path / "work/.codex").symlink_to("real/codex")
        policy = Policy(
            base_path / "work",
            mode=mode,
            writable_roots=roots,
            protected=protected,
            hidden=hidden,
            unhidden=unhidden,
        )
        rules = resolve_policy(policy, HOST_INFO.replace(home_directories=(str(base_path / "home"),)))
        nearby_paths = [
            str(path / name)
            for path in (base_path, *base_path.rglob("*"))
            for name in ("", "new", ".git", ".agents")
        ]
    assert_profile_matches_rules(rules, ProfileEvaluator(plan_profile(rules, SandboxLayout())), nearby_paths)


def test_head_creation_in_repository_subdirectory_is_denied(tmp_path):
    base_path = tmp_path.resolve()
    for name in ("home", "repo/.git", "repo/app"):
        (base_path / name).mkdir(parents=True)
    (base_path / "repo/.git/HEAD").write_text("ref: refs/heads/main\n")
    for workspace, is_creatable in ((base_path / "repo", True), (base_path / "repo/app", False)):
        rules = resolve_policy(
            Policy(workspace), HOST_INFO.replace(home_directories=(str(base_path / "home"),))
        )
        evaluator = ProfileEvaluator(plan_profile(rules, SandboxLayout()))
        assert evaluator.is_allowed("file-write-create", f"{workspace}/HEAD") == is_creatable


def test_profile_text_contains_no_path():
    scan_results = ScanResults(sockets=("/zebra/socket",), devices=("/dev/zebra",))
    rules = build_rules({"/zebra": WRITE, "/zebra/a/b": HIDDEN}, scan_results)
    assert "zebra" not in plan_profile(rules, SandboxLayout(("/zebra temp",), None, ("/zebra/c/s",))).text


def test_read_only_policy_denies_writes():
    assert not build_evaluator({}, layout=SandboxLayout()).is_allowed("file-write-data", "/w/file")


@pytest.mark.parametrize(
    "name",
    [".GIT", ".\u017ftockade", ".\ufb06oc\u212aade", ".gitmodule\u017f", "hoo\u212a\u017f", "Make\ufb01le"],
)
def test_protected_path_creation_with_case_folding_variant_is_denied(name):
    assert name.casefold().isascii()
    evaluator = build_evaluator({"/w": WRITE, f"/w/{name.casefold()}": READ})
    assert not evaluator.is_allowed("file-write-create", f"/w/{name}")
    assert evaluator.is_allowed("file-write-create", f"/w/{name}2")


def test_protected_name_with_many_case_folding_variants_is_accepted():
    name = "/w/" + "s" * 200
    assert not build_evaluator({"/w": WRITE, name: READ}).is_allowed("file-write-data", name)


@pytest.mark.parametrize(("rule_form", "disk_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_rule_in_one_unicode_normal_form_applies_to_other(rule_form, disk_form):
    evaluator = build_evaluator(
        {
            unicodedata.normalize(rule_form, path): access
            for path, access in {"/é": WRITE, "/é/ü": HIDDEN}.items()
        }
    )
    assert evaluator.is_allowed("file-write-data", unicodedata.normalize(disk_form, "/é/other"))
    assert not evaluator.is_allowed("file-read-data", unicodedata.normalize(disk_form, "/é/ü"))


def test_rule_with_data_volume_prefix_applies_to_firmlink():
    assert not build_evaluator({"/System/Volumes/Data/Users/me/key": HIDDEN}).is_allowed(
        "file-read-data", "/Users/me/key"
    )


def test_directory_clone_is_denied():
    evaluator = build_evaluator()
    assert evaluator.is_allowed("file-clone", "/w/file", vnode_type="REGULAR-FILE")
    assert not evaluator.is_allowed("file-clone", "/w", vnode_type="DIRECTORY")


def test_only_own_temp_directory_is_writable():
    evaluator = build_evaluator()
    assert evaluator.is_allowed("file-write-create", f"{TEMP_DIRECTORY}/file")
    assert all(
        evaluator.is_allowed("file-read-metadata", str(ancestor)) for ancestor in Path(TEMP_DIRECTORY).parents
    )
    assert not evaluator.is_allowed("file-read-data", f"{STATE_DIRECTORY}/scratch-1")
    assert not evaluator.is_allowed("file-read-metadata", f"{STATE_DIRECTORY}/scratch-1/cd/tmp/file")
    assert not evaluator.is_allowed("file-write-unlink", TEMP_DIRECTORY)
    assert evaluator.is_allowed("file-read-data", "/private/tmp/file")
    assert not evaluator.is_allowed("file-write-create", "/private/tmp/file")


@pytest.mark.parametrize("has_network", [False, True])
def test_unix_sockets_are_limited_to_private_and_allowed_paths(has_network):
    layout = SandboxLayout((TEMP_DIRECTORY,), host_sockets=("/w/run/host",))
    evaluator = build_evaluator(
        scan_results=ScanResults(sockets=("/w/allowed",)), layout=layout, network=has_network
    )
    for operation in ("network-bind", "network-inbound", "network-outbound", "file-write-unlink"):
        assert evaluator.is_allowed(operation, f"{TEMP_DIRECTORY}/a/own", vnode_type="SOCKET")
    assert evaluator.is_allowed("network-outbound", "/w/allowed")
    for path in ("/w/run/host", "/w/allowed2", "/private/var/run/docker.sock", "/private/tmp/agent"):
        for operation in ("network-outbound", "file-link", "file-write-unlink"):
            assert not evaluator.is_allowed(operation, path, vnode_type="SOCKET")
    assert not evaluator.is_allowed("file-write-unlink", "/w/run", vnode_type="DIRECTORY")
    assert evaluator.is_allowed("network-outbound", "/private/var/run/mDNSResponder") == has_network


def test_only_listed_devices_and_own_terminals_are_accessible():
    evaluator = build_evaluator(scan_results=ScanResults(devices=("/dev/cu.usb",)))
    for operation in ("file-read-data", "file-write-data"):
        assert all(
            evaluator.is_allowed(operation, f"/dev/{name}") for name in ("null", "tty", "fd/1", "cu.usb")
        )
        assert not any(
            evaluator.is_allowed(operation, f"/dev/{name}")
            for name in ("ttys001", "disk0", "bpf0", "console")
        )
        assert evaluator.is_allowed(operation, "/dev/ttys001", extension="com.apple.sandbox.pty")
    assert not evaluator.is_allowed("file-write-mode", "/dev/null")


ADDRESSES = {
    "proxy": "tcp4 127.0.0.1 4000",
    "proxy-udp": "udp4 127.0.0.1 4000",
    "proxy-v6": "tcp6 ::1 4000",
    "database": "tcp6 ::1 5432",
    "remote-host": "tcp4 192.0.2.1 4000",
}


@pytest.mark.parametrize(
    ("policy", "connectable_names", "bindable_names"),
    [
        ({}, "", ""),
        ({"allow_hosts": ["example.com"]}, "proxy", ""),
        ({"allow_hosts": ["localhost:5432"]}, "proxy database", ""),
        ({"publish": [5432]}, "proxy", "database"),
        ({"allow_hosts": ["localhost"]}, *["proxy proxy-udp proxy-v6 database"] * 2),
        ({"network": True}, *[" ".join(ADDRESSES)] * 2),
    ],
)
def test_ip_access_matches_policy(policy, connectable_names, bindable_names):
    evaluator = build_evaluator(layout=SandboxLayout(proxy_port=4000 if policy else None), **policy)
    for name, address in ADDRESSES.items():
        assert evaluator.is_allowed("network-outbound", remote=address, local="tcp4 127.0.0.1 0") == (
            name in connectable_names.split()
        )
        assert evaluator.is_allowed("network-bind", local=address) == (name in bindable_names.split())
        assert evaluator.is_allowed("network-inbound", local=address) == (name in bindable_names.split())


@pytest.mark.parametrize(
    ("policy", "is_allowed"),
    [
        ({}, False),
        ({"waive": ["network.trust"]}, False),
        ({"allow_hosts": ["@go"]}, False),
        ({"allow_hosts": ["@go"], "waive": ["network"]}, False),
        ({"allow_hosts": ["@go"], "waive": ["network.trust"]}, True),
        ({"network": True}, True),
    ],
)
def test_trust_service_requires_full_network_or_named_waiver(policy, is_allowed):
    assert (
        build_evaluator(**policy).is_allowed("mach-lookup", global_name="com.apple.trustd.agent")
        == is_allowed
    )


def test_host_services_and_processes_with_full_network_are_denied():
    evaluator = build_evaluator(network=True)
    for service in (
        "SecurityServer",
        "securityd.xpc",
        "coreservices.appleevents",
        "lsd.open",
        "pasteboard.1",
    ):
        assert not evaluator.is_allowed("mach-lookup", global_name=f"com.apple.{service}")
    for operation in ("appleevent-send", "lsopen", "job-creation", "mach-priv-task-port", "nvram-get"):
        assert not evaluator.is_allowed(operation)
    for operation in ("signal", "process-info-pidinfo"):
        assert evaluator.is_allowed(operation, target="same-sandbox")
        assert not evaluator.is_allowed(operation, target="others")
    assert not evaluator.is_allowed("sysctl-read", sysctl_name="kern.procargs2")
    denied_fcntl_commands = [
        command
        for command in (3, 6, 80, 110)
        if not evaluator.is_allowed("system-fcntl", fcntl_command=command)
    ]
    assert denied_fcntl_commands == [6, 80, 110]


def test_semaphore_with_arbitrary_name_can_be_created_but_not_opened():
    evaluator = build_evaluator()
    for operation in ("create", "wait", "post", "unlink"):
        assert evaluator.is_allowed(f"ipc-posix-sem-{operation}", ipc_posix_name="/some-tool")
    assert not evaluator.is_allowed("ipc-posix-sem-open", ipc_posix_name="/some-tool")
    for name in ("/mp-x1y2z3", "/loky-7-x1y2z3", "/MDBrabc"):
        assert evaluator.is_allowed("ipc-posix-sem-open", ipc_posix_name=name)


def test_policy_exceeding_path_limits_is_rejected():
    with pytest.raises(PolicyError, match="whole directories"):
        build_evaluator({f"/{number}": HIDDEN for number in range(MAX_PATH_COUNT)})
    with pytest.raises(PolicyError, match="1023 bytes"):
        build_evaluator({"/é" * 400: HIDDEN})


def test_parse_socket_paths_returns_absolute_paths():
    def build_record(path):
        return b"\x07" * 40 + (bytes([len(path) + 2, 1]) + path).ljust(256, b"\0")

    assert parse_socket_paths(build_record(b"/w/caf\xc3\xa9") + build_record(b"") + build_record(b"/x")) == [
        "/w/café",
        "/x",
    ]
