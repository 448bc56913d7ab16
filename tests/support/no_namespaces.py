"""Run a command that cannot create user namespaces, as in a container with default settings.

    python tests/support/no_namespaces.py COMMAND [ARG...]

`max_user_namespaces` is set to 0 inside a new user namespace, so the host's value does not change.
"""

import ctypes
import os
import sys

CLONE_NEWUSER = 0x10000000
MAX_NAMESPACES_PATH = "/proc/sys/user/max_user_namespaces"


def write_proc_file(path, text):
    with open(path, "w") as file:
        file.write(text)


def main():
    uid, gid = os.geteuid(), os.getegid()
    with open(MAX_NAMESPACES_PATH) as file:
        is_already_disabled = file.read().strip() == "0"
    if not is_already_disabled:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER):
            sys.exit(f"cannot create a user namespace: {os.strerror(ctypes.get_errno())}")
        write_proc_file("/proc/self/setgroups", "deny")
        write_proc_file("/proc/self/uid_map", f"{uid} {uid} 1")
        write_proc_file("/proc/self/gid_map", f"{gid} {gid} 1")
        write_proc_file(MAX_NAMESPACES_PATH, "0")
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
