"""The parser of Linux's /proc/self/mountinfo. It finds submounts, and files that are mounted twice."""

from __future__ import annotations

import os

from stockade.common.record import Record
from stockade.policy.base.paths import PATH_STYLES

_contains_path = PATH_STYLES["linux"].contains


class HostMount(Record):
    id: str
    device: str  # "major:minor"
    root: str  # The directory of the file system that is the root of this mount.
    mount_point: str
    filesystem: str
    source: str
    options: str  # The superblock's options.


class MountTable:
    def __init__(self, text: str) -> None:
        self.mounts = []
        for line in text.split("\n")[:-1]:
            mount_fields, _, superblock_fields = line.partition(" - ")
            mount_id, _, device, root, mount_point, _ = mount_fields.split(" ", 5)
            root, mount_point = map(_decode_octal_escapes, (root, mount_point))
            self.mounts.append(
                HostMount(mount_id, device, root, mount_point, *superblock_fields.split(" ", 2))
            )
        self._mounts_by_path = {mount.mount_point.rstrip("/"): mount for mount in self.mounts}
        self._mounts_by_device: dict[str, list[HostMount]] = {}
        for mount in self._mounts_by_path.values():
            self._mounts_by_device.setdefault(mount.device, []).append(mount)
        self._has_repeated_device = len(self._mounts_by_device) < len(self._mounts_by_path)

    @classmethod
    def read(cls) -> MountTable:
        with open("/proc/self/mountinfo", "rb") as file:
            return cls(os.fsdecode(file.read()))

    def has_mounts_beneath(self, directory: str) -> bool:
        prefix = directory + "/"
        return any(mount_point.startswith(prefix) for mount_point in self._mounts_by_path)

    def find_containing_mount(self, path: str) -> HostMount | None:
        while path and path not in self._mounts_by_path:
            path = path.rpartition("/")[0]
        return self._mounts_by_path.get(path)

    def list_windows_drives(self) -> list[str]:
        """Return the mount points of WSL's drvfs mounts."""
        return [
            mount.mount_point
            for mount in self._mounts_by_path.values()
            if "drvfs" in (mount.filesystem, mount.source[:5]) or "aname=drvfs" in mount.options
        ]

    def find_aliases(self, path: str) -> list[str]:
        """Return the paths at which other mounts expose `path` or one of its descendants.

        WSL, for example, mounts the whole distribution twice.
        """
        path_mount = self.find_containing_mount(path) if self._has_repeated_device else None
        if path_mount is None or len(device_mounts := self._mounts_by_device[path_mount.device]) == 1:
            return []
        path_on_device = path_mount.root.rstrip("/") + path[len(path_mount.mount_point.rstrip("/")) :]
        aliases = []
        for mount in device_mounts:
            if _contains_path(mount.root, path_on_device):
                alias = mount.mount_point.rstrip("/") + path_on_device[len(mount.root.rstrip("/")) :]
            elif _contains_path(path_on_device, mount.root):
                alias = mount.mount_point
            else:
                continue
            if not _contains_path(path, alias) and self.find_containing_mount(alias) is mount:
                aliases.append(alias)
        return aliases


def _decode_octal_escapes(text: str) -> str:
    prefix, *escaped_parts = text.split("\\")
    return prefix + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped_parts)
