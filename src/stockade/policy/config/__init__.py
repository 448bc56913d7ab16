"""Config files: from TOML to a validated dict of `Policy` fields. This package never imports `Policy`.

loader  reads and validates the user's file and the workspace's file
cache   stores parsed TOML in the state directory
codex   translates Codex's config.toml
"""
