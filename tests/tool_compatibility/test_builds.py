"""Compilers, package managers and archivers work in a sandbox with the default policy."""

from support.marks import require_platform

require_platform("linux", "darwin")

import hashlib
import os
import subprocess
import tarfile

from support.marks import IS_ROOT, find_tool
from support.probes import snapshot_tree, write_file

RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")
CARGO_REGISTRY_CONFIG = """
[registries.local]
index = "file://{index}"
"""
NODE_TEST_SCRIPT = """
const { execFileSync } = require("child_process"), http = require("http");
const server = http.createServer((_, response) => response.end(require("greeting")));
server.listen(0, "127.0.0.1", async () => {
  const text = await (await fetch(`http://127.0.0.1:${server.address().port}`)).text();
  console.log(execFileSync("echo", [text, require("os").cpus().length > 0]).toString().trim());
  process.exit();
});
"""


def create_archive(path, root_name, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            archive.add(write_file(path.parent / "archive_contents" / name, text), f"{root_name}/{name}")
    return path


def test_make_with_gcc_builds_runnable_program(environment, sandboxed_shell):
    write_file(
        environment.workspace / "main.c",
        'int puts(const char *); int word(void); int main() { puts("built"); }',
    )
    write_file(environment.workspace / "word.c", "int word(void) { return 0; }")
    write_file(environment.workspace / "Makefile", "main: main.o word.o\n")
    assert sandboxed_shell('"$1" -s -j2 CC="$2"; ./main', find_tool("make"), find_tool("gcc")) == "built\n"


def test_cargo_offline_builds_from_host_cache_without_modifying_it(environment, sandboxed_shell):
    cargo = find_tool("cargo")
    environment.monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    files = {
        "Cargo.toml": '[package]\nname = "word"\nversion = "1.0.0"\n',
        "src/lib.rs": "pub const N: u8 = 7;",
    }
    crate = create_archive(environment.outside / "word.crate", "word-1.0.0", files)
    checksum = hashlib.sha256(crate.read_bytes()).hexdigest()
    index_directory = environment.outside / "index"
    write_file(index_directory / "config.json", f'{{"dl": "file://{environment.outside}/{{crate}}.crate"}}')
    write_file(
        index_directory / "wo/rd/word",
        f'{{"name":"word","vers":"1.0.0","deps":[],"features":{{}},"cksum":"{checksum}"}}',
    )
    for git_args in (["init", "-q"], ["add", "."], ["commit", "-qm", "Index"]):
        environment.run_git(*git_args, cwd=index_directory)
    write_file(environment.home / ".cargo/config.toml", CARGO_REGISTRY_CONFIG.format(index=index_directory))
    manifest = '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n[workspace]\n[dependencies]\n'
    write_file(
        environment.workspace / "Cargo.toml", manifest + 'word = { version = "1", registry = "local" }'
    )
    write_file(environment.workspace / "src/main.rs", 'fn main() { println!("{}", word::N) }')
    subprocess.run([cargo, "fetch", "-q"], cwd=environment.workspace, check=True)
    crate.unlink()
    cache_snapshot = snapshot_tree(environment.home / ".cargo")

    assert sandboxed_shell('"$1" build -q --offline; target/debug/app', cargo) == "7\n"
    assert snapshot_tree(environment.home / ".cargo") == cache_snapshot


def test_npm_offline_installs_package_and_runs_tests(environment, sandboxed_shell):
    files = {
        "package.json": '{"name": "greeting", "version": "1.0.0"}',
        "index.js": 'module.exports = "hello"',
    }
    package = create_archive(environment.outside / "greeting.tgz", "package", files)
    write_file(environment.workspace / "package.json", '{"scripts": {"test": "node test.js"}}')
    write_file(environment.workspace / "test.js", NODE_TEST_SCRIPT)
    write_file(environment.home / ".npmrc", "//registry.invalid/:_authToken=dummy-token")
    environment.monkeypatch.setenv("npm_config_update_notifier", "false")
    assert (
        sandboxed_shell(
            '"$1" install --offline --silent --no-audit "$2"; "$1" test -s', find_tool("npm"), package
        )
        == "hello true\n"
    )


def test_tar_extraction_preserves_modes_links_and_owners(environment, sandboxed_shell):
    def set_other_uid_and_gid(member):
        member.uid = member.gid = 1234
        member.uname = member.gname = ""
        return member

    write_file(environment.outside / "tree/bin/tool").chmod(0o750)
    (environment.outside / "tree/link").symlink_to("bin/tool")
    (environment.outside / "tree/hard_link").hardlink_to(environment.outside / "tree/bin/tool")
    with tarfile.open(environment.outside / "tree.tar", "w") as archive:
        archive.add(environment.outside / "tree", "tree", filter=set_other_uid_and_gid)

    sandboxed_shell(
        'tar xf "$1"; tar xf "$1" -C "$(mktemp -d)"; tar czf "$(mktemp)" .', environment.outside / "tree.tar"
    )

    stat_result = (environment.workspace / "tree/link").stat()
    assert (stat_result.st_mode & 0o777, stat_result.st_nlink) == (0o750, 2)
    assert stat_result.st_uid == (1234 if IS_ROOT else os.geteuid())
