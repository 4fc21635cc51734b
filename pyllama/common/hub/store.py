"""Puts downloads in their place: huggingface_hub's cache, in its own layout, or a plain folder."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from pyllama.common.hub import file_records as records
from pyllama.common.hub.cache import Copy, find_in, repository_folder
from pyllama.common.hub.transfer import Inspector, RemoteFile, fetch
from pyllama.errors import OutputError, UnsupportedError
from pyllama.files import writing


def _has_size(path: Path, remote: RemoteFile) -> bool:
    return os.path.isfile(path) and remote.size in (None, path.stat().st_size)


def _is_sound(path: Path, remote: RemoteFile) -> bool:
    """Whether a file that was downloaded as `remote` has been neither cut nor, as far as is recorded, changed."""
    if not _has_size(path, remote):
        return False
    record = records.read_record(path)
    return not record or not remote.sha256 or (record.sha256 == remote.sha256 and records.is_intact(path, record))


def _is_same(path: Path, remote: RemoteFile) -> bool:
    """Whether a file of unknown origin is `remote`."""
    if path.resolve().name == remote.etag:
        return _is_sound(path, remote)
    if not _has_size(path, remote):
        return False
    sha256 = records.remembered_checksum(path)
    return sha256 == remote.sha256 or records.is_remembered((remote.etag, sha256))


def paths_in(copy: Copy, remotes: Sequence[RemoteFile], commit: str) -> list[Path] | None:
    """Those of `remotes`, if `copy` has every one as the hub has it now."""
    paths = [path for remote in remotes if (path := find_in(copy, remote.name))]
    matches = _is_sound if copy.revision == commit else _is_same
    with suppress(OSError):
        if len(paths) == len(remotes) and all(map(matches, paths, remotes)):
            return paths
    return None


@contextmanager
def _locked(lock: Path) -> Iterator[None]:
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        yield


def _fetched(remote: RemoteFile, folder: Path, token: str | None, inspect: Inspector | None) -> Path:
    """The whole file, under a temporary name in `folder`. The caller holds a lock on it."""
    folder.mkdir(parents=True, exist_ok=True)
    ending = f"{records.digest(remote.name)}.incomplete"
    partial = folder / f"{remote.etag}.{ending}"
    for stale in {*folder.glob(f"*.{ending}"), *folder.glob(f"{remote.etag}.*incomplete")} - {partial}:
        with suppress(OSError):  # an earlier revision's, or what a killed huggingface_hub left
            stale.unlink()
    try:
        fetch(remote, partial, token, inspect)
    except UnsupportedError:
        partial.unlink()
        raise
    return partial


def _install(partial: Path, target: Path, remote: RemoteFile) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(partial, target)
    if remote.sha256:
        records.seal(target, remote.sha256)


class CachedCommit:
    """One commit in the cache. Its files are links to blobs, which are named by their ETags and shared by commits."""

    def __init__(self, cache: Path, name: str, commit: str) -> None:
        self._root, self._locks = repository_folder(cache, name), repository_folder(cache / ".locks", name)
        self.folder = self._root / "snapshots" / commit

    def _blob(self, remote: RemoteFile) -> Path:
        return self._root / "blobs" / remote.etag

    def _has(self, remote: RemoteFile) -> bool:
        path = self.folder / remote.name
        return _is_sound(path, remote) and (not path.is_symlink() or path.resolve() == self._blob(remote).resolve())

    def needs_transfer(self, remote: RemoteFile) -> bool:
        return not self._has(remote) and not _is_sound(self._blob(remote), remote)

    def add(self, remote: RemoteFile, token: str | None, inspect: Inspector | None) -> Path:
        path, blob = self.folder / remote.name, self._blob(remote)
        if self._has(remote):
            return path
        with _locked(self._locks / f"{remote.etag}.lock"):  # the one that huggingface_hub and llama.cpp take
            if self._has(remote):
                return path
            if not _is_sound(blob, remote):
                _install(_fetched(remote, blob.parent, token, inspect), blob, remote)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            try:
                path.symlink_to(os.path.relpath(blob, path.parent))
            except OSError:  # on Windows, links need a privilege
                _install(blob, path, remote)
        return path

    def make_main(self) -> None:
        """Have other programs take this commit for the cached one."""
        ref, commit = self._root / "refs" / "main", self.folder.name.encode()
        with suppress(OSError, OutputError):
            if not ref.is_file() or ref.read_bytes() != commit:
                ref.parent.mkdir(exist_ok=True)
                with writing(ref) as file:
                    file.write(commit)


def fill_folder(
    folder: Path, remotes: Sequence[RemoteFile], cached: Sequence[Copy], token: str | None, inspect: Inspector | None
) -> list[Path]:
    """Bring files of a plain folder up to date. None is replaced until all have come, so that shards stay a set."""
    staging = folder / ".cache" / "huggingface" / "download"
    outdated = [remote for remote in remotes if not _is_same(folder / remote.name, remote)]
    with ExitStack() as held:
        if outdated:
            held.enter_context(_locked(staging / "pyllama.lock"))
        staged = []
        for remote in outdated:
            if _is_same(folder / remote.name, remote):  # another process fetched it meanwhile
                continue
            if source := next(filter(None, (paths_in(copy, [remote], "") for copy in cached)), None):
                partial = Path(shutil.copyfile(source[0], staging / f"{records.digest(remote.name)}.copy"))
            else:
                partial = _fetched(remote, staging, token, inspect if remote is remotes[0] else None)
            staged.append((partial, remote))
        for partial, remote in staged:
            _install(partial, folder / remote.name, remote)
            if not remote.sha256:
                records.remember((remote.etag, records.remembered_checksum(folder / remote.name)))
    return [folder / remote.name for remote in remotes]
