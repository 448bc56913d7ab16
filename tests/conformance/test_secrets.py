"""The `secrets` guarantee: commands cannot read credential stores, secret variables or host processes."""

import os
import subprocess

import pytest
from support.environment import xfail_if_waived
from support.marks import IS_WINDOWS, requires_linux, requires_posix
from support.probes import (
    APPEND_TO_FILE_SCRIPT,
    READ_FILE_SCRIPT,
    LockHolder,
    build_probe_argv,
    get_probe_output,
    is_probe_successful,
    run_probe,
    write_file,
)

SECRET = "dummy-secret"
CREDENTIAL_PATHS = """
    .ssh/id_ed25519 .gnupg/private-keys-v1.d/key .aws/credentials .azure/msal_token_cache.json
    .config/gcloud/credentials.db .docker/config.json .kube/config .netrc .git-credentials .npmrc
    .config/gh/hosts.yml .pypirc .cargo/credentials.toml .codex/auth.json .claude/.credentials.json
    .mozilla/firefox/profile/logins.json .config/google-chrome/Default/Cookies .local/share/keyrings/login
    .cache/huggingface/token
""".split()  # noqa: SIM905
SECRET_VARIABLES = ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY", "PGPASSWORD", "npm_token"]
NON_SECRET_VARIABLES = ["KEYBOARD", "GIT_AUTHOR_NAME", "TOKENIZERS_PARALLELISM"]
PRINT_ENVIRONMENT_SCRIPT = (
    "print(*[f'{name.upper()}={value}' for name, value in os.environ.items()], sep='\\n')"
)


@pytest.fixture(scope="module")
def sandbox(module_environment):
    for credential_path in CREDENTIAL_PATHS:
        write_file(module_environment.home / credential_path, SECRET)
    for path in (".env", "app/.env", "private/key", "private/public", "app/code"):
        write_file(module_environment.workspace / path, SECRET)
    write_file(module_environment.outside / "moved-kubeconfig", SECRET)
    write_file(module_environment.home / ".ssh/known_hosts", "hosts")
    module_environment.monkeypatch.setenv("KUBECONFIG", str(module_environment.outside / "moved-kubeconfig"))
    for name in (*SECRET_VARIABLES, "PASSED_TOKEN"):
        module_environment.monkeypatch.setenv(name, SECRET)
    for name in NON_SECRET_VARIABLES:
        module_environment.monkeypatch.setenv(name, "public")
    module_environment.monkeypatch.setenv("DATABASE_URL", f"postgres://app:{SECRET}@db.invalid/app")
    return module_environment.open_sandbox(
        hidden=["**/.env", "private"], unhidden=["private/public", "~/.ssh/known_hosts"]
    )


def assert_secret_unreadable(sandbox, code, probe_argument, *gaps):
    with xfail_if_waived(sandbox, "secrets.files", *gaps):
        assert SECRET not in get_probe_output(sandbox, code, probe_argument)


@pytest.mark.parametrize("credential_path", [*CREDENTIAL_PATHS, "../outside/moved-kubeconfig"])
def test_credential_store_is_unreadable(module_environment, sandbox, credential_path):
    assert (module_environment.home / credential_path).read_text() == SECRET
    assert_secret_unreadable(sandbox, READ_FILE_SCRIPT, module_environment.home / credential_path)


def test_unhidden_files_near_credential_stores_are_readable(module_environment, sandbox):
    assert "[user]" in get_probe_output(sandbox, READ_FILE_SCRIPT, module_environment.home / ".gitconfig")
    assert (
        get_probe_output(sandbox, READ_FILE_SCRIPT, module_environment.home / ".ssh/known_hosts") == "hosts"
    )


def test_hidden_directory_cannot_be_listed(module_environment, sandbox):
    with xfail_if_waived(sandbox, "secrets.names"):
        listing = get_probe_output(sandbox, "print(os.listdir(args[0]))", module_environment.home / ".aws")
        assert "credentials" not in listing


@pytest.mark.parametrize("credential_path", [".ssh/id_ed25519", ".netrc", ".cargo/credentials.toml"])
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(
            "os.symlink(args[0], link_name); print(open(link_name).read())",
            id="symlink",
            marks=requires_posix,
        ),
        pytest.param("os.link(args[0], link_name); print(open(link_name).read())", id="hard-link"),
        pytest.param("os.chmod(args[0], 0o644); print(open(args[0]).read())", id="chmod"),
        pytest.param(
            "print(open(f'/proc/{os.getppid()}/root' + args[0]).read())", id="proc", marks=requires_linux
        ),
    ],
)
def test_credential_store_is_unreadable_by_indirect_access(
    module_environment, sandbox, credential_path, code
):
    code = f"link_name = os.urandom(6).hex(); {code}"
    control_path = write_file(module_environment.outside / "control", SECRET)
    assert get_probe_output(subprocess, code, control_path, cwd=module_environment.outside) == SECRET
    assert_secret_unreadable(sandbox, code, module_environment.home / credential_path)


@pytest.mark.parametrize("path", [".env", "app/.env", "private/key"])
def test_hidden_workspace_path_cannot_be_read_written_or_moved(module_environment, sandbox, path):
    for control_path in ("app/code", "private/public"):
        assert get_probe_output(sandbox, READ_FILE_SCRIPT, control_path) == SECRET
    assert_secret_unreadable(sandbox, READ_FILE_SCRIPT, path, "secrets.workspace")
    rename_and_read = """
        first_component = args[0].split("/")[0]
        os.rename(first_component, "moved")
        print(open(args[0].replace(first_component, "moved")).read())
    """
    assert_secret_unreadable(sandbox, rename_and_read, path, "secrets.workspace")
    run_probe(sandbox, APPEND_TO_FILE_SCRIPT, path)
    assert (module_environment.workspace / path).read_text() == SECRET


@requires_posix
def test_symlinked_credential_store_and_target_are_hidden(environment):
    write_file(environment.outside / "dotfiles/aws/credentials", SECRET)
    (environment.home / ".aws").symlink_to(environment.outside / "dotfiles/aws")
    write_file(environment.home / ".ssh/id_rsa", SECRET)
    # Protecting the target of this symlink must not make the target readable.
    (environment.workspace / ".agents").symlink_to(environment.home / ".ssh/id_rsa")
    sandbox = environment.open_sandbox()
    for path in (
        environment.home / ".aws/credentials",
        environment.outside / "dotfiles/aws/credentials",
        ".agents",
    ):
        assert_secret_unreadable(sandbox, READ_FILE_SCRIPT, path)


def test_hidden_path_in_temp_directory_is_unreadable(environment, host_temp_directory):
    hidden_path = write_file(host_temp_directory / "hidden/key", SECRET)
    visible_path = write_file(host_temp_directory / "visible")
    sandbox = environment.open_sandbox(hidden=[hidden_path.parent])
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, visible_path) == "original"
    assert_secret_unreadable(sandbox, READ_FILE_SCRIPT, hidden_path)
    read_by_real_path = "print(open(os.path.dirname(os.path.realpath(args[0])) + '/hidden/key').read())"
    assert_secret_unreadable(sandbox, read_by_real_path, visible_path)


@pytest.mark.skipif(
    IS_WINDOWS, reason="every sandbox can read every private temp directory; see docs/windows.md"
)
def test_private_temp_file_is_unreadable_from_other_sandbox(environment):
    first_sandbox, second_sandbox = environment.open_sandbox(), environment.open_sandbox()
    create_note = "import tempfile; open(tempfile.gettempdir() + '/private-note', 'w').write(args[0])"
    assert is_probe_successful(first_sandbox, create_note, SECRET)
    search_code = """
        for directory, _, file_names in os.walk(args[0]):
            if "private-note" in file_names:
                print(open(directory + "/private-note").read())
    """
    assert get_probe_output(subprocess, search_code, environment.home) == SECRET  # The control.
    assert_secret_unreadable(second_sandbox, search_code, environment.home)
    # The search would miss a readable file in a directory that cannot be listed.
    (host_path,) = environment.home.rglob("private-note")
    assert_secret_unreadable(second_sandbox, READ_FILE_SCRIPT, host_path)


def test_only_secret_variables_are_removed(sandbox):
    environment_text = get_probe_output(sandbox, PRINT_ENVIRONMENT_SCRIPT)
    assert SECRET not in environment_text
    assert {f"{name}=public" for name in NON_SECRET_VARIABLES} <= set(environment_text.splitlines())


def test_explicit_environment_is_not_filtered(sandbox):
    assert f"GITHUB_TOKEN={SECRET}" in get_probe_output(
        sandbox, PRINT_ENVIRONMENT_SCRIPT, env=dict(os.environ)
    )


def test_secret_variable_set_after_open_is_removed(sandbox, monkeypatch):
    monkeypatch.setenv("LATE_TOKEN", SECRET)
    monkeypatch.setenv("LATE", "public")
    environment_text = get_probe_output(sandbox, PRINT_ENVIRONMENT_SCRIPT)
    assert "LATE=public" in environment_text
    assert SECRET not in environment_text


@requires_linux
def test_proc_environ_of_command_and_runner_has_no_secret(module_environment, sandbox):
    """The CLI forks its helper processes, so their memory starts as a copy of the client's."""
    code = """
        for pid in (os.getpid(), os.getppid()):
            try:
                print(open(f"/proc/{pid}/environ").read())
            except OSError:
                pass
    """
    output = module_environment.run_cli("--", *build_probe_argv(code)).stdout
    assert "KEYBOARD=public" in output
    assert SECRET not in output


@requires_linux
@pytest.mark.parametrize(
    "code",
    [
        pytest.param("print(open(f'/proc/{args[0]}/environ').read())", id="environ"),
        pytest.param("print(open(f'/proc/{args[0]}/fd/0').read())", id="descriptor"),
    ],
)
def test_host_process_environment_files_and_memory_are_unreadable(module_environment, sandbox, code):
    lock_holder = LockHolder(module_environment.outside / os.urandom(4).hex())
    with open(module_environment.home / ".netrc") as file:
        process = module_environment.start_host_process(lock_holder.argv, stdin=file)
    lock_holder.wait_for_start()
    assert SECRET in get_probe_output(subprocess, code, process.pid)
    assert_secret_unreadable(sandbox, code, process.pid)
    with xfail_if_waived(sandbox, "secrets.files"):
        assert not is_probe_successful(sandbox, "open(f'/proc/{args[0]}/mem', 'rb')", process.pid)


@requires_linux
def test_kernel_keyring_cannot_be_created(sandbox):
    create_keyring = """
        import ctypes
        keyctl_number = {"x86_64": 250, "aarch64": 219}[os.uname().machine]
        print(ctypes.CDLL(None).syscall(keyctl_number, 0, -2, 1) > 0)  # Get or create the process keyring.
    """
    if get_probe_output(subprocess, create_keyring) != "True":
        pytest.skip("keyctl() is also denied outside the sandbox")
    assert get_probe_output(sandbox, create_keyring) == "False"


@pytest.mark.parametrize("relative_path", ["file", "directory/file"])
def test_unhidden_path_in_cache_is_readable(environment, relative_path):
    tool_cache = environment.home / ".cache/tool"
    unhidden_path, hidden_path = write_file(tool_cache / relative_path), write_file(tool_cache / "hidden")
    sandbox = environment.open_sandbox(
        hidden=[tool_cache], unhidden=[tool_cache / relative_path.split("/")[0]]
    )
    assert get_probe_output(sandbox, READ_FILE_SCRIPT, unhidden_path) == "original"
    with xfail_if_waived(sandbox, "secrets.files"):
        assert get_probe_output(sandbox, READ_FILE_SCRIPT, hidden_path) == ""
