"""The names of the subdirectories in a sandbox's private directory."""

TEMP_DIRECTORY_NAME = "tmp"
CACHE_DIRECTORY_NAME = "cache"
STUB_DIRECTORY_NAME = "denybin"  # Stubs for the programs that ignore proxy variables.
