"""Recovery refs: where commits go that would otherwise have no name."""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "linux"

from stockade.git_sync import reflog
from stockade.git_sync.hostgit import revisions
from stockade.git_sync.refs import HEAD, STASH, RefStore, is_valid_name
from stockade.git_sync.report import COMMIT
from stockade.git_sync.trouble import Refused, is_host_trouble

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.folder import Folder
    from stockade.git_sync.objects import Quarantine
    from stockade.git_sync.refs import Refs
    from stockade.git_sync.report import Report
    from stockade.git_sync.repository import Repository

KEPT = "refs/stockade/kept"  # A command's work that did not reach its ref.
REPLACED = "refs/stockade/replaced"  # What a ref held before a command deleted it or moved a tag.
AUTOSTASHES = "rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH"
_MAX_SALVAGED = 1000


def keep(host: RefStore, kind: str, name: str, value: str, log: bytes = b"") -> str:
    """Give `value` a recovery ref, and return its name."""
    label = os.fsdecode(os.fsencode(name.removeprefix("refs/").replace("/", "-"))[:150])
    start = f"{kind}/{time.strftime('%Y%m%d-%H%M%S')}-{value[:10]}"
    ref = f"{start}-{label}" if is_valid_name(f"{start}-{label}") and label.isprintable() else start
    if host.current(ref) != value:
        try:
            host.swap(ref, None, value, lambda: host.write_log(ref, log))
        except Refused as error:
            raise OSError(f"{ref} cannot be written: {error}") from None
    return ref


def salvage(quarantine: Quarantine, own: str, report: Report, why: str, rank: int = COMMIT) -> None:
    """Keep each commit that only the view has. It may be damaged or out of date, so no other ref is moved."""
    repository, view = quarantine.repository.replace(own=own), quarantine.view
    os.chmod(view.path, 0o700)
    host_refs = RefStore(repository.folder(), own)
    host = host_refs.snapshot()
    tips = _readable_tips(repository, view, host)
    try:
        quarantine.admit(lambda path, reason: None)
    except OSError as error:
        # If the fault is the view's, what was admitted is all there is.
        if is_host_trouble(error):
            raise
    held = {*host.all().values(), *reflog.values(host_refs.read_log(STASH))}
    known = [value for value in held if repository.is_id(value)]
    unknown = [value for value in tips if value not in held and quarantine.may_have(value)]
    for value in unknown[:_MAX_SALVAGED]:
        name = tips[value]
        try:
            lines = revisions([value], known)
            edge = quarantine.git.ask("rev-list", "--ignore-missing", "--boundary", "--stdin", lines=lines)
            if edge:
                quarantine.deliver([value], [line[1:] for line in edge.decode().split() if line[0] == "-"])
                ref = keep(host_refs, KEPT, name, value)
                report.add(name, f"{why}; its commit is kept as {ref}", rank=rank)
        except Refused as error:
            report.add(name, f"{why}; its commit cannot be kept: {error}", rank=rank)
    if len(unknown) > _MAX_SALVAGED:
        report.add(".", f"{why}; only {_MAX_SALVAGED} of {len(unknown)} commits are kept", rank=rank)


def _readable_tips(repository: Repository, view: Folder, host: Refs) -> dict[str, str]:
    """Object ids, each with what named it, from those parts of the view that can still be read."""
    store = RefStore(view, repository.own)

    def values_in(source: str) -> dict[str, str]:
        if source == HEAD:
            return dict.fromkeys(reflog.values(store.read_log(HEAD))[-1:], HEAD)
        if source == STASH:
            return dict.fromkeys(reflog.values(store.read_log(STASH)), STASH)
        if source in AUTOSTASHES:
            return {os.fsdecode(view.read(repository.own + source) or b"").strip(): "autostash"}
        refs = store.snapshot()
        return {refs.get(name) or "": name for name in refs.differences(host)}

    tips: dict[str, str] = {}
    for source in (HEAD, STASH, "refs", *AUTOSTASHES):
        try:
            tips |= values_in(source)
        except (Refused, OSError) as error:
            if is_host_trouble(error):
                raise
    return {value: name for value, name in tips.items() if repository.is_id(value)}
