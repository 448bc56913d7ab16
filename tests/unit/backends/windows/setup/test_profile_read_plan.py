"""The selection of the profile paths that sandbox accounts may read, on real directories."""

import os
import sys

import pytest

from stockade.backends.windows.setup.profile_read_plan import plan_path_reads, plan_profile_reads
from stockade.policy.base.defaults import iter_credential_stores
from stockade.policy.base.host_info import HostInfo

requires_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="Wine cannot create symlinks")


class ProfileDirectory:
    def __init__(self, parent_directory):
        self.home = parent_directory.resolve() / "김 [a]"
        self.environ = {}

    def create_files(self, *relative_paths, text=""):
        for relative_path in relative_paths:
            (self.home / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / relative_path).write_text(text, encoding="utf-8")

    @property
    def host(self):
        return HostInfo("win32", (str(self.home),), self.environ, ())

    def find_readable_files(self, plan=None):
        readable_trees = (plan or plan_profile_reads(self.host)).readable_trees
        return {
            path.relative_to(self.home).as_posix()
            for path in self.home.rglob("*")
            if path.is_file() and any(path.is_relative_to(root) for root in readable_trees)
        }


@pytest.fixture
def profile(tmp_path):
    return ProfileDirectory(tmp_path)


def test_plan_excludes_only_secrets_and_acl_sensitive_files(profile):
    expected_files = {".gitconfig", "src/app/main.py", ".cargo/bin/cargo.exe", ".config/git/ignore"}
    profile.create_files(*expected_files)
    profile.create_files(".ssh/id_rsa", ".cargo/credentials.toml", ".config/gh/hosts.yml", ".NPMRC")
    profile.create_files("NTUSER.DAT", "ntuser.dat.LOG1", "server.pem")
    assert profile.find_readable_files() == expected_files


def test_no_readable_tree_contains_credential_store(profile):
    stores = [os.path.normpath(path) for path in iter_credential_stores(profile.host)]
    profile.create_files(*(f"{path}.sibling" for path in stores), "AppData/Local/stockade/journal")
    profile.environ["PATH"] = os.pathsep.join([*stores, *map(os.path.dirname, stores)])

    readable_trees = plan_profile_reads(profile.host).readable_trees

    assert len(readable_trees) > 20
    for store in (*stores, profile.host.state_directory):
        assert [root for root in readable_trees if (store + os.sep).startswith(root + os.sep)] == []


def test_app_data_grants_only_toolchains(profile):
    toolchain_files = {
        "AppData/Local/Programs/Python/Python312/python.exe",
        "AppData/Roaming/npm/tsc.cmd",
        "AppData/Local/Programs/Julia/bin/julia.exe",
        "AppData/Local/Programs/Julia/lib/sys.dll",
    }
    profile.create_files(
        *toolchain_files,
        "AppData/Roaming/Chat/Cookies",
        "AppData/Local/Microsoft/WindowsApps/pwsh.exe",
        "AppData/Local/Editor/bin/edit.cmd",
        "AppData/Local/Editor/app-1.0/chrome_100_percent.pak",
    )
    profile.environ["PATH"] = os.pathsep.join(
        str(profile.home / "AppData/Local" / relative_path)
        for relative_path in ("Programs/Julia/bin", "Editor/bin", "Microsoft/WindowsApps", "", "missing")
    )

    assert profile.find_readable_files() == toolchain_files
    plan = plan_profile_reads(profile.host)
    assert plan.readable_trees[0] == str(profile.home / "AppData/Local/Programs/Julia")
    assert {str(profile.home), str(profile.home / "AppData/Local/Programs")} <= set(plan.listable_directories)


def test_files_named_in_ssh_config_are_excluded(profile):
    ssh_config = '\ufeffInclude ../dotfiles/ssh/*.conf\r\nHost a\r\n  IdentityFile="~/my keys/work"\r\n'
    profile.create_files(".ssh/config", text=ssh_config)
    profile.create_files("dotfiles/ssh/b.conf", text="identityfile %d/Downloads/b\nInclude config\n")
    profile.create_files("my keys/work", "my keys/notes", "Downloads/b", "Downloads/c", "dotfiles/vimrc")
    assert profile.find_readable_files() == {"my keys/notes", "Downloads/c", "dotfiles/vimrc"}


def test_cloud_directory_is_excluded(profile):
    profile.create_files("OneDrive - Firm/a", "b")
    profile.environ["ONEDRIVECOMMERCIAL"] = str(
        profile.home / "OneDrive - Firm"
    )  # Upper case, as in os.environ.
    assert profile.find_readable_files() == {"b"}


def test_path_plan_includes_only_existing_programs_in_profile(profile):
    profile.create_files("AppData/Local/Tool/tool.exe", "AppData/Local/Other/data", ".ssh/x.exe")
    requested_paths = [
        str(profile.home / relative_path)
        for relative_path in ("AppData/Local/Tool/tool.exe", "AppData/Local/Other/missing.exe", ".ssh/x.exe")
    ]
    plan = plan_path_reads(profile.host, [*requested_paths, sys.executable])
    assert plan.readable_trees == (str(profile.home / "AppData/Local/Tool"),)


@requires_symlinks
def test_symlinks_and_target_of_symlinked_credential_store_are_excluded(profile):
    profile.create_files("dotfiles/ssh/key", "dotfiles/vimrc", "../outside/file")
    (profile.home / ".ssh").symlink_to(profile.home / "dotfiles/ssh")
    (profile.home / "link").symlink_to(profile.home.parent / "outside")
    assert plan_profile_reads(profile.host).readable_trees == (str(profile.home / "dotfiles/vimrc"),)


@requires_symlinks
@pytest.mark.parametrize("is_home_symlink", [False, True])
def test_path_symlink_into_app_data_is_followed_only_to_toolchain(profile, is_home_symlink):
    expected_files = {"AppData/Roaming/nvm/v22/node.exe", "AppData/Local/Tool/tool.exe"}
    profile.create_files(*expected_files, "AppData/Roaming/Chat/update.exe")
    real_home = profile.home
    (real_home / "untrusted").symlink_to(real_home / "AppData/Roaming/Chat")
    (real_home / "current").symlink_to(real_home / "AppData/Roaming/nvm/v22")
    if is_home_symlink:
        profile.home = real_home.with_name("alias")
        profile.home.symlink_to(real_home)
    path_directories = [str(profile.home / name) for name in ("untrusted", "current", "AppData/Local/Tool")]
    profile.environ["PATH"] = os.pathsep.join(path_directories)

    for plan in (plan_profile_reads(profile.host), plan_path_reads(profile.host, path_directories)):
        profile.home = real_home
        assert profile.find_readable_files(plan) == expected_files
