"""Discovery of git repositories, and of the paths from which git loads config and hooks.

discovery        finds enclosing, nested and bare repositories
protected_paths  collects the config and hook paths to protect
config_parser    parses git's config syntax
"""
