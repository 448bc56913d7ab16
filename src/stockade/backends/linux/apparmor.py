"""`stockade setup` for hosts where AppArmor restricts user namespaces: a profile for bubblewrap only."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

assert sys.platform == "linux"

from stockade.common.errors import SetupRequired, StockadeError

BWRAP_PATH = "/usr/bin/bwrap"
PROFILE_FILE = Path("/etc/apparmor.d/stockade-bwrap")
PARSER_PATH = "/sbin/apparmor_parser"
SUDO_PATH = "/usr/bin/sudo"
_RULE_CLASSES = "network unix ptrace signal mqueue io_uring userns mount umount pivot_root dbus"
_COMMON_RULES = "".join(f"  allow {rule},\n" for rule in ("file rwlkm /{**,}", *_RULE_CLASSES.split()))
# Bubblewrap's children run under a stacked profile that denies every capability. Otherwise any program
# could bypass the host's restriction by starting itself through bubblewrap.
PROFILE_TEXT = f"""\
# Written by `stockade setup` (format 1). `stockade uninstall` removes it.
abi <abi/4.0>,
include <tunables/global>

profile stockade-bwrap {BWRAP_PATH} flags=(attach_disconnected,mediate_deleted) {{
{_COMMON_RULES}  allow capability,
  allow px /** -> stockade-bwrap//&stockade-bwrap-child,
}}

profile stockade-bwrap-child flags=(attach_disconnected,mediate_deleted) {{
{_COMMON_RULES}  allow pix /** -> &stockade-bwrap-child,
  deny capability,
}}
"""


def install_profile(report_progress: Callable[[str], None], *, is_restricted: bool, dry_run: bool) -> None:
    if not is_restricted:
        report_progress("Nothing to set up: AppArmor does not restrict user namespaces here.")
        return
    if not os.path.exists(BWRAP_PATH):
        raise SetupRequired(
            f"this host allows only bubblewrap to create user namespaces, and {BWRAP_PATH} does not exist: "
            "sudo apt install bubblewrap"
        )
    if existing_profile := _find_existing_profile():
        report_progress(
            f"Nothing to set up: {existing_profile} applies to bubblewrap. Check with `stockade doctor`."
        )
        return
    report_progress(
        f"{'Would write and load' if dry_run else 'Writing and loading'} {PROFILE_FILE}:\n\n{PROFILE_TEXT}"
    )
    if not dry_run:
        _run_as_root("/usr/bin/tee", PROFILE_FILE, stdin_text=PROFILE_TEXT)
        try:
            _run_as_root(PARSER_PATH, "--replace", PROFILE_FILE)
        except StockadeError:
            # An invalid profile would make the loading of AppArmor's profiles fail at every boot.
            _run_as_root("/bin/rm", "-f", PROFILE_FILE)
            raise


def remove_profile(report_progress: Callable[[str], None], *, dry_run: bool) -> None:
    if not PROFILE_FILE.exists():
        report_progress("Nothing to remove: setup has changed nothing on this host.")
        return
    report_progress(f"{'Would unload and remove' if dry_run else 'Unloading and removing'} {PROFILE_FILE}")
    if not dry_run:
        _run_as_root(PARSER_PATH, "--replace", PROFILE_FILE)  # --remove fails unless the profile is loaded.
        _run_as_root(PARSER_PATH, "--remove", PROFILE_FILE)
        _run_as_root("/bin/rm", "-f", PROFILE_FILE)


def _find_existing_profile() -> Path | None:
    """Return another enabled profile for bubblewrap. If two profiles match a program, neither attaches."""
    for path in sorted(PROFILE_FILE.parent.glob("*")):
        if path != PROFILE_FILE and path.is_file() and not (path.parent / "disable" / path.name).exists():
            lines = path.read_text(errors="replace").splitlines() if os.access(path, os.R_OK) else []
            if any(BWRAP_PATH in line.split()[:3] and line.rstrip().endswith("{") for line in lines):
                return path
    return None


def _run_as_root(*command: str | Path, stdin_text: str = "") -> None:
    """Run a system program as root. Never pass this Python interpreter, which the user can modify."""
    argv = [*([SUDO_PATH] if os.geteuid() else []), *map(str, command)]
    try:
        subprocess.run(argv, input=stdin_text, text=True, stdout=subprocess.DEVNULL, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise StockadeError(f"`{shlex.join(argv)}` failed ({error}); run the command again as root") from None
