"""A sandbox enforces the settings of Codex's config.toml."""

from support.marks import requires_posix
from support.probes import write_file

from stockade import PIPE, Policy

pytestmark = requires_posix
PROFILE_TOML = 'default_permissions = "p"\n[permissions.p]\nextends = ":workspace"\n'


def open_codex_sandbox(environment, filesystem_entries):
    """Open a sandbox for a permission profile whose `filesystem` table starts with `filesystem_entries`."""
    text = f"{PROFILE_TOML}[permissions.p.filesystem]\n{filesystem_entries}"
    policy = Policy.load(
        write_file(environment.home / ".codex/config.toml", text), workspace=environment.workspace
    )
    return environment.open_sandbox(
        **{name: value for name, value in policy.as_dict().items() if name not in ("workspace", "waive")}
    )


def test_realistic_config_applies_to_command(environment):
    text = f"""\ufeffmodel = "gpt-5"
approval_policy = "on-request"
sandbox_mode = "workspace-write"
[sandbox_workspace_write]
writable_roots = ["{environment.outside}", "~/missing"]
exclude_slash_tmp = true
[shell_environment_policy]
exclude = ["my_*"]
set = {{ GREETING = "héllo" }}
[mcp_servers.docs]
command = "npx"
[projects."/somewhere"]
trust_level = "trusted"
[windows]
sandbox = "elevated"
"""
    write_file(environment.home / ".codex/config.toml", text.replace("\n", "\r\n"))
    environment.monkeypatch.setenv("MY_NAME", "removed")
    environment.monkeypatch.setenv("API_TOKEN", "removed")
    script = f'echo "$GREETING$MY_NAME$API_TOKEN" > {environment.outside}/created; touch ~/created'
    environment.run_cli("--config", "~/.codex/config.toml", "sh", "-c", script)
    assert (environment.outside / "created").read_text() == "héllo\n"
    assert not (environment.home / "created").exists()


def test_permission_profile_is_enforced(environment):
    for path in ("src/.env", "docs/page", "src/code"):
        write_file(environment.workspace / path, "content")
    for path in ("notes/private", "notes/shared/page", ".config/tool", ".config/gh/hosts.yml"):
        write_file(environment.home / path, "content")
    sandbox = open_codex_sandbox(
        environment,
        f'"~/notes" = "deny"\n"~/notes/shared" = "read"\n"{environment.outside}/**" = "write"\n"~" = "read"\n'
        '":workspace_roots" = { "docs" = "read", "**/.env" = "deny" }',
    )

    def filter_allowed_paths(command, paths):
        return [path for path in paths if not sandbox.run(f"{command} {path}", shell=True).returncode]

    readable_paths = ["src/code", "docs/page", "~/notes/shared/page", "~/.config/tool"]
    hidden_paths = ["src/.env", "~/notes/private", "~/.config/gh/hosts.yml"]
    assert filter_allowed_paths("grep -qs content", readable_paths + hidden_paths) == readable_paths
    writable_paths = ["src/code", "../outside/new"]
    assert (
        filter_allowed_paths("touch", [*writable_paths, "docs/page", "~/notes/shared/page"]) == writable_paths
    )


def test_unhidden_directory_keeps_credential_stores_hidden(environment):
    for path in (".config/tool", ".config/gh/hosts.yml", ".kube/config", "other"):
        write_file(environment.home / path, path + "\n")
    sandbox = open_codex_sandbox(environment, '"~" = "deny"\n"~/.config" = "read"\n"~/.kube" = "read"')
    script = "cat ~/.config/tool ~/.config/gh/hosts.yml ~/.kube/config ~/other"
    assert sandbox.run(script, shell=True, stdout=PIPE).stdout == b".config/tool\n.kube/config\n"


def test_workspace_roots_entries_apply_to_each_root(environment):
    write_file((extra_root := environment.outside / "[id]") / "a.pem", "content")
    sandbox = open_codex_sandbox(
        environment,
        f'":workspace_roots"."*.pem" = "deny"\n[permissions.p.workspace_roots]\n"{extra_root}" = true',
    )
    result = sandbox.run("cat a.pem; touch created", cwd=extra_root, shell=True, stdout=PIPE)
    assert result.stdout == b"" and (extra_root / "created").exists()
