"""Temp directories, unusual file names, scripts and redirections work in a sandbox."""

from support.marks import require_platform

require_platform("linux", "darwin")

import os
import subprocess

import pytest
from support.marks import IS_LINUX, requires_linux
from support.probes import TIMEOUT_SECONDS, list_directory, write_file

BINARY_DATA = bytes(range(256)) * 8192
requires_overlay = pytest.mark.skipif(
    not IS_LINUX or "STOCKADE_LINUX_BUILDER" in os.environ,
    reason="without overlayfs, the host's temp files are read-only",
)


def test_mktemp_creates_writable_file_and_directory(sandboxed_shell):
    script = 'f=$(mktemp); d=$(mktemp -d); echo content >"$f"; mv "$f" "$d/f"; mv "$d" moved; cat moved/f'
    assert sandboxed_shell(script) == "content\n"


@requires_linux
def test_fixed_temp_paths_are_writable_and_executable(sandboxed_shell):
    script = 'for d in /tmp /var/tmp; do echo "echo $d" >$d/$1; chmod +x $d/$1; $d/$1; rm $d/$1; done'
    assert sandboxed_shell(script, f"stockade-test-{os.urandom(6).hex()}") == "/tmp\n/var/tmp\n"


def test_host_temp_file_is_readable(sandboxed_shell, host_temp_directory):
    assert sandboxed_shell('cat "$1"', write_file(host_temp_directory / "directory/input")) == "original"


@requires_overlay
def test_host_temp_file_modification_stays_private(sandboxed_shell, host_temp_directory):
    host_file = write_file(host_temp_directory / "directory/input")
    script = 'cd "$1"; cat directory/input; echo " appended" >>directory/input; '
    script += "cat directory/input; rm -r directory; ls"
    assert sandboxed_shell(script, host_temp_directory) == "originaloriginal appended\n"
    assert host_file.read_text() == "original"


@requires_overlay
def test_host_temp_directory_rename_succeeds(sandboxed_shell, host_temp_directory):
    write_file(host_temp_directory / "old/file")
    assert sandboxed_shell('cd "$1"; mv old new; cat new/file', host_temp_directory) == "original"


def test_workspace_in_temp_directory_receives_writes(environment, sandboxed_shell, host_temp_directory):
    environment.create_repository(host_temp_directory)
    assert (
        sandboxed_shell("echo new >file; git status --porcelain; mktemp >/dev/null", cwd=host_temp_directory)
        == "?? file\n"
    )
    assert list_directory(host_temp_directory) == [".git", "file", "tracked.txt"]


def test_custom_tmpdir_is_usable_and_stays_unchanged_on_host(environment, sandboxed_shell):
    (custom_tmpdir := environment.outside / "temp").mkdir()
    environment.monkeypatch.setenv("TMPDIR", str(custom_tmpdir))
    assert sandboxed_shell('f=$(mktemp); echo content >"$f"; cat "$f"') == "content\n"
    assert list_directory(custom_tmpdir) == []


@pytest.mark.parametrize(
    "name",
    [
        "with two  spaces",
        "프로젝트 проект مشروع 😀",
        "a,b:c\\d'e\"f$g*[h]",
        "line\nbreak",
        "-dash",
        pytest.param(os.fsdecode(b"latin-\xe9"), marks=requires_linux),
    ],
    ids=ascii,
)
def test_unusual_name_works_as_workspace_home_and_argument(environment, sandboxed_shell, name):
    repository = environment.create_repository(environment.workspace / name)
    write_file(environment.home / name / ".cache/entry")
    environment.monkeypatch.setenv("HOME", str(environment.home / name))
    script = 'cat ~/.cache/entry; printf %s "$1" >"./$1"; pwd; git log --format=%s'
    assert (
        sandboxed_shell(script, name, cwd=repository, errors="surrogateescape")
        == f"original{repository}\nFirst\n"
    )
    assert (repository / name).read_bytes() == os.fsencode(name)


def test_workspace_path_through_symlink_is_writable(environment, sandboxed_shell):
    (environment.outside / "link").symlink_to(environment.workspace)
    sandboxed_shell('echo new >"$1/file"', environment.outside / "link", cwd=environment.outside / "link")
    assert list_directory(environment.workspace) == ["file"]


@pytest.mark.parametrize("shebang", ["#!/bin/sh", "#!/usr/bin/env sh", ""])
def test_script_with_or_without_shebang_receives_arguments(environment, shebang):
    write_file(environment.workspace / "my script", f'{shebang}\necho "$#:$1"').chmod(0o755)
    result = environment.run_cli("./my script", "", "two")
    assert (result.stdout, result.stderr) == ("2:\n", "")


def test_user_umask_and_limits_match_host(sandboxed_shell):
    script = "id -un || :; id -u; id -g; umask; uname -n; ulimit -n; ulimit -s"
    assert sandboxed_shell(script, umask=0o027) == subprocess.check_output(
        ["sh", "-c", script], text=True, umask=0o027
    )


def test_binary_data_through_pipes_is_unchanged(environment):
    assert environment.run_cli("cat", input=BINARY_DATA, text=False).stdout == BINARY_DATA
    assert (
        environment.open_sandbox().run(["cat"], input=BINARY_DATA, capture_output=True).stdout == BINARY_DATA
    )


def test_binary_data_through_files_is_unchanged(environment):
    (environment.outside / "in").write_bytes(BINARY_DATA)
    with (
        open(environment.outside / "in") as input_file,
        open(environment.outside / "out", "w") as output_file,
    ):
        assert environment.run_cli("cat", stdin=input_file, stdout=output_file).returncode == 0
    assert (environment.outside / "out").read_bytes() == BINARY_DATA


def run_host_shell(environment, script):
    """Run `script` on the host, with "$@" set to `stockade run --`. Return its stdout and stderr."""
    argv = ["bash", "-c", script, "bash", *environment.build_cli_argv("--")]
    result = subprocess.run(
        argv,
        cwd=environment.outside,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    ("script", "expected_output"),
    [
        pytest.param(script, expected_output, id=name)
        for name, script, expected_output in [
            ("output-order", """ "$@" sh -c 'echo 1; echo 2 >&2; echo 3' >log 2>&1; cat log""", "1\n2\n3\n"),
            (
                "dev-stdout",
                """ "$@" sh -c 'echo 1 >/dev/stdout; echo 2 >/dev/stderr' >log; cat log""",
                "1\n2\n",
            ),
            ("dev-stdin", 'echo 1 >in; "$@" cat /dev/stdin <in; echo 2 | "$@" cat /dev/stdin', "1\n2\n"),
            (
                "shared-file-offset",
                """seq 3 >in; { "$@" sh -c 'read a; echo got $a'; cat; } <in""",
                "got 1\n2\n3\n",
            ),
            ("unread-pipe", 'seq 2 | { "$@" true; cat; }', "1\n2\n"),
            ("here-document", '"$@" cat <<END\ntext\nEND', "text\n"),
            ("closed-streams", '"$@" sh -c "exit 3" <&- >&- 2>&-; echo $?', "3\n"),
            ("reader-exits", '"$@" yes | head -1; echo ${PIPESTATUS[0]}', "y\n141\n"),
            ("inner-reader-exits", """ "$@" bash -c 'yes | head -1; echo ${PIPESTATUS[0]}'""", "y\n141\n"),
            (
                "inner-process-substitution",
                """ "$@" bash -c 'diff <(echo a) <(echo a) && echo same'""",
                "same\n",
            ),
            ("named-pipe", 'mkfifo pipe; cat pipe & "$@" echo 1 >pipe; wait', "1\n"),
        ]
    ],
)
def test_shell_redirection_produces_expected_output(environment, script, expected_output):
    assert run_host_shell(environment, script) == expected_output


@requires_linux
def test_output_to_full_disk_fails_command(environment):
    assert not run_host_shell(environment, '"$@" echo text >/dev/full 2>/dev/null && echo success')
