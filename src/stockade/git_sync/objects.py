"""The quarantine. A view's objects are copied in under their true names, and only wanted ones go further."""

from __future__ import annotations

import os
import sys
import zlib

assert sys.platform == "linux"

from stockade.git_sync.digest import new_digest
from stockade.git_sync.folder import LARGE, Folder
from stockade.git_sync.hostgit import MAX_BYTES, HostGit, revisions
from stockade.git_sync.layout import alternates, quoted
from stockade.git_sync.trouble import Refused, is_host_trouble
from stockade.git_sync.watch import stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator

    from stockade.git_sync.repository import Repository
    from stockade.git_sync.store import Slot

    Identify = Callable[[Iterator[bytes]], tuple[str, str]]  # From a file's content to its id and type.

_MAX_SIZE = {b"blob": 2 << 30, b"tree": 64 << 20, b"commit": 16 << 20, b"tag": 16 << 20}
_UNPACK_LIMIT = 100  # As in `git fetch`: fewer objects than this are stored loose.
_BLOCK = 1 << 18


class Quarantine:
    def __init__(self, repository: Repository, slot: Slot, program: str) -> None:
        self.repository = repository
        self.view = Folder(slot.view, trusted=False)
        self._host = repository.folder()
        self._folder = Folder(slot.quarantine, trusted=True)
        self.git = HostGit(program, slot.quarantine)
        self._stamps: dict[str, object] = {}  # Of the view's object folders, when last listed.
        self._admitted: set[str] = set()  # Paths in the view.
        self._rejected: dict[str, object] = {}  # Likewise, each with the version that was.
        self._loose: dict[str, str] = {}  # The type of each admitted loose object, by its id.
        self._shallow: bytes | None = None
        self._budget = 0  # Bytes that may still be read or inflated for this command.
        self._is_set_up = False

    def admit(self, report: Callable[[str, str], None]) -> None:
        """Take in what the view has gained. Read its refs first, or objects could be missed."""
        self._set_up()
        self._budget = 2 * MAX_BYTES
        self.git.renew_allowance()
        for path in self._new_files():
            if path in self._admitted or (source := self.view.status(path)) is None:
                continue
            if self._rejected.get(path) == (version := (source.st_ino, source.st_size, source.st_ctime_ns)):
                continue
            try:
                if source.st_size > min(MAX_BYTES, self._budget):
                    raise Refused("it is over the limit of 4 GiB a file and 8 GiB a command")
                self._admit_file(path)
                self._admitted.add(path)
            except (Refused, OSError) as error:
                if is_host_trouble(error):
                    raise
                self._rejected[path] = version
                report(path, str(error))

    def has_loose(self, name: str) -> bool:
        return name in self._loose

    def may_have(self, name: str) -> bool:
        """Whether the object could have been made in the view."""
        return self.has_loose(name) or any(path.endswith(".pack") for path in self._admitted)

    def kinds(self, names: Iterable[str]) -> dict[str, str]:
        """The type of each object that exists. Git is asked only about those that were not admitted loose."""
        wanted = set(names)
        kinds = {name: self._loose[name] for name in wanted if name in self._loose}
        return kinds | {name: kind for name, (_, kind) in self.resolve(wanted - kinds.keys()).items()}

    def resolve(self, names: Collection[str]) -> dict[str, tuple[str, str]]:
        """The id and the type of the object that each revision names, if it exists."""
        if not names:
            return {}
        lines = self.git.ask("cat-file", "--batch-check", "--buffer", lines=names).decode().splitlines()
        answers = zip(names, map(str.split, lines), strict=True)
        return {name: (words[0], words[1]) for name, words in answers if len(words) == 3}

    def deliver(self, wanted: Iterable[str], known: Iterable[str]) -> None:
        """Copy to the host what `wanted` needs beyond `known`, provided that it is whole and passes fsck."""
        with open(f"{self._folder.path}/outgoing", "w+b", buffering=0) as pack:
            os.unlink(pack.name)
            self.git.write_pack(revisions(wanted, known), pack.fileno())
            count = int.from_bytes(os.pread(pack.fileno(), 4, 8))  # From the pack's header.
            pack.seek(0)
            # `unpack-objects --strict` wants every blob that a tree names, which a partial clone lacks.
            if count >= _UNPACK_LIMIT or (count and self.repository.partial):
                self._receive(("index-pack", "--stdin", "--fsck-objects"), pack.fileno())
            elif count:
                self._receive(("unpack-objects", "-q", "--strict"), pack.fileno())

    def _receive(self, args: tuple[str, ...], pack: int) -> None:
        """Git stores objects before its last checks, so they wait in a folder apart until it succeeds."""
        host = self._host
        incoming = f"objects/tmp_objdir-incoming-{os.urandom(6).hex()}"  # `git gc` sweeps such names.
        try:
            host.make_folder(incoming)
            self.git.read_pack(
                args,
                pack,
                GIT_OBJECT_DIRECTORY=f"{host.path}/{incoming}",
                GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted(f"{host.path}/objects"),
            )
            for folder in host.list(incoming):
                host.make_folder(f"objects/{folder}")
                # Git finds a pack by its index, so that goes last.
                for name in sorted(host.list(f"{incoming}/{folder}"), key=lambda n: n.endswith(".idx")):
                    if not host.status(path := f"objects/{folder}/{name}"):
                        os.rename(f"{host.path}/{incoming}/{folder}/{name}", f"{host.path}/{path}")
        finally:
            host.remove_tree(incoming)

    def _set_up(self) -> None:
        repository, folder = self.repository, self._folder
        if not self._is_set_up:
            os.makedirs(f"{folder.path}/refs", exist_ok=True)
            config = f"[core]\nbare = true\nsharedRepository = {repository.sharing or 'umask'}\n"
            config += f"repositoryFormatVersion = 1\n[extensions]\nobjectFormat = {repository.algorithm}\n"
            folder.write("config", config.encode())
            folder.write("HEAD", b"ref: refs/heads/none\n")
            folder.write("objects/info/alternates", alternates([f"{repository.common}/objects"]))
            self._is_set_up = True
        if (shallow := self._host.read("shallow", LARGE)) != self._shallow:
            folder.write("shallow", shallow)
            self._shallow = shallow

    def _new_files(self) -> Iterator[str]:
        # Packs after loose objects: a repack writes its pack before it removes them.
        for name in self._changed_folders("objects"):
            for entry in self.view.list(f"objects/{name}"):
                if self.repository.is_id(name + entry):
                    yield f"objects/{name}/{entry}"
        yield from (f"objects/pack/{n}" for n in self.view.list("objects/pack") if _is_finished_pack(n))
        for first in filter(_is_fan_out, self.view.list("lfs/objects")):
            for second in self._changed_folders(f"lfs/objects/{first}"):
                folder = f"lfs/objects/{first}/{second}"
                yield from (f"{folder}/{n}" for n in self.view.list(folder) if n.startswith(first + second))

    def _changed_folders(self, path: str) -> Iterator[str]:
        for name, status in self.view.list(path).items():
            if _is_fan_out(name) and self._stamps.get(f"{path}/{name}") != (now := stamp(status)):
                yield name
                self._stamps[f"{path}/{name}"] = now

    def _admit_file(self, path: str) -> None:
        if (source := self.view.open(path)) is None:
            return
        try:
            if path.endswith(".pack"):
                self._budget -= os.fstat(source).st_size
                # Git names each object from its content. The pack's own index is never read.
                self.git.read_pack(("index-pack", "--stdin", f"--max-input-size={MAX_BYTES}"), source)
            elif path.startswith("objects/"):
                name = path.removeprefix("objects/").replace("/", "")
                self._loose[name] = self._copy(source, self._folder, path, self._identify_loose, name)
            elif not self._host.status(path):
                self._copy(source, self._host, path, _identify_large_file, os.path.basename(path))
        finally:
            os.close(source)

    def _copy(self, source: int, to: Folder, path: str, identify: Identify, name: str) -> str:
        """Returns the type. What is checked is what is copied, whatever happens to the source meanwhile."""
        to.make_folder(os.path.dirname(path))
        draft = f"{to.path}/{os.path.dirname(path)}/tmp_obj_{os.urandom(6).hex()}"
        with open(draft, "xb") as copy:

            def blocks() -> Iterator[bytes]:
                while block := os.read(source, _BLOCK):
                    self._spend(len(block))
                    copy.write(block)
                    yield block

            try:
                true_name, kind = identify(blocks())
                if true_name != name:
                    raise Refused("its content does not match its name")
                copy.flush()
                os.rename(draft, f"{to.path}/{path}")
            except BaseException:
                os.unlink(draft)
                raise
        return kind

    def _identify_loose(self, blocks: Iterator[bytes]) -> tuple[str, str]:
        stream, digest = zlib.decompressobj(), new_digest(self.repository.algorithm)
        kind, left = "", 0
        try:
            for block in blocks:
                while data := stream.decompress(block, _BLOCK):
                    if not kind:
                        kind, left = _read_header(data)
                    left -= len(data)
                    if left < 0:
                        raise Refused("it is longer than its header says")
                    self._spend(len(data))
                    digest.update(data)
                    block = stream.unconsumed_tail
                if stream.unused_data:
                    break
        except zlib.error:
            raise Refused("it is not a git object") from None
        if not kind or left or not stream.eof or stream.unused_data:
            raise Refused("it is not a whole git object")
        return digest.hexdigest(), kind

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise Refused("the command made more than 8 GiB of objects")


def _read_header(data: bytes) -> tuple[str, int]:
    """A loose object's type, and its length with the header."""
    header = data[:32].partition(b"\0")[0]
    kind, _, size = header.partition(b" ")
    if kind not in _MAX_SIZE or not size.isdigit() or size != b"%d" % int(size):
        raise Refused("it is not a git object")
    if int(size) > _MAX_SIZE[kind]:
        raise Refused(f"it is over the limit of {_MAX_SIZE[kind] >> 20} MiB for a {kind.decode()}")
    return kind.decode(), len(header) + 1 + int(size)


def _identify_large_file(blocks: Iterator[bytes]) -> tuple[str, str]:
    """Git LFS keeps content beside the objects. Without it a commit would hold pointers to nothing."""
    digest = new_digest("sha256")
    for block in blocks:
        digest.update(block)
    return digest.hexdigest(), "large file"


def _is_fan_out(name: str) -> bool:
    return len(name) == 2 and not name.strip("0123456789abcdef")


def _is_finished_pack(name: str) -> bool:
    return name.endswith(".pack") and not name.startswith(".")
