"""The monitor: builds and repairs the sandbox from outside, and cleans up even if the client is killed.

`main.py` is the entry point and the event loop. `repair.py` keeps the sandbox consistent with the host,
using the notifications of `inotify.py`. `cgroups.py` limits memory and processes.

`builder.py` is the base class of the three builders:

- `namespace_builder.py` uses the namespaces of `namespaces.py`. It opens each mount in `mount_sources.py`
  and attaches it in `mount_tree.py`.
- `bubblewrap_builder.py` passes the same mount plan to bubblewrap.
- `landlock_builder.py` uses no namespaces.

The first two create mount points with `placeholders.py`, and use `temp_symlinks.py` if /tmp has no overlay.
"""
