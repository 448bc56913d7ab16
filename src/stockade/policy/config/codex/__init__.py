"""The translation of Codex's config.toml into `Policy` fields, which runs in the client.

Each sandbox setting is applied, made stricter, or rejected with an error that names its key.

translator   the entry points, `sandbox_mode` and the selection of profiles
filesystem   a permission profile's path entries
network      a permission profile's network settings
environment  `[shell_environment_policy]`
table        typed access to a TOML table
"""
