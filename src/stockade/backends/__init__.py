"""One backend for each operating system. `interface` defines them, and `posix` serves Linux and macOS."""
