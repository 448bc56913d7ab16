"""The expansion of `hidden` patterns. The `glob` module has no limit, and would follow a symlink to `/`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch

from stockade.common.errors import PolicyError
from stockade.policy.base.paths import has_wildcard, list_directory_entries
from stockade.policy.git.discovery import is_inaccessible_directory

# The limits apply to all patterns together, since an untrusted workspace config may list any number of them.
MAX_ENTRY_COUNT = 10_000_000
MAX_MATCH_COUNT = 10_000


def expand_globs(patterns: Sequence[str], workspace: str) -> list[str]:
    """Return the paths that match `patterns`, and the inaccessible directories that could contain a match.

    `*` also matches a leading dot. `**` matches directories at any depth, but follows no symlink.
    Raises `PolicyError` if the search exceeds `MAX_ENTRY_COUNT` or `MAX_MATCH_COUNT`.
    """
    matches: set[str] = set()
    total_entry_count = 0
    for pattern in patterns:
        for match, entry_count in _iter_search_steps(os.path.expanduser(pattern), workspace):
            total_entry_count += entry_count
            if match:
                matches.add(match)
            if total_entry_count > MAX_ENTRY_COUNT or len(matches) > MAX_MATCH_COUNT:
                raise PolicyError(
                    f"with {pattern!r}, the hidden patterns search over {MAX_ENTRY_COUNT:,} entries or "
                    f"match over {MAX_MATCH_COUNT:,} paths; narrow the pattern, or hide a whole directory"
                )
    return sorted(matches)


def _iter_search_steps(pattern: str, workspace: str) -> Iterator[tuple[str | None, int]]:
    """Yield, for each step, the matching path or None, and the number of directory entries that were read."""
    drive, path_pattern = os.path.splitdrive(pattern)
    components = [name for name in path_pattern.replace(os.sep, "/").split("/") if name not in ("", ".")]
    while len(components) > 1 and components[-1] == "**":
        components.pop()  # Hiding a directory already hides its descendants.
    # A state is a path and the index of the next component to match.
    pending_states = [(drive + os.sep if os.path.isabs(pattern) else workspace, 0)]
    visited_states = set()
    while pending_states:
        path, index = state = pending_states.pop()
        if state in visited_states:
            continue
        visited_states.add(state)
        if index == len(components) or is_inaccessible_directory(path):
            yield path, 0
        elif not has_wildcard(component := components[index]):
            if os.path.lexists(child_path := os.path.join(path, component)):
                pending_states.append((child_path, index + 1))
            yield None, 1
        else:
            entries = list_directory_entries(path)
            if component == "**":
                pending_states.append((path, index + 1))
                pending_states += [
                    (entry.path, index) for entry in entries if entry.is_dir(follow_symlinks=False)
                ]
            else:
                pending_states += [
                    (entry.path, index + 1) for entry in entries if fnmatch(entry.name, component)
                ]
            yield None, len(entries)
