"""Finds a repository's files on disk: in huggingface_hub's cache, and in each layout that llama.cpp has used."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyllama.files import system_cache_folder
from pyllama.ggml.gguf.shards import shard_names


class Copy(NamedTuple):
    """The files that one place has of one revision."""

    folder: Path
    files: dict[str, Path]  # by their names in the repository
    is_ours: bool = True  # llama.cpp's are only read

    @property
    def revision(self) -> str:
        """The commit, if it is known; and otherwise something that is no commit."""
        return self.folder.name


def repository_folder(cache: Path, name: str) -> Path:
    return cache / f"models--{name.replace('/', '--')}"


def folder_copy(folder: Path, is_ours: bool = True) -> Copy:
    paths = sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return Copy(folder, {path.relative_to(folder).as_posix(): path for path in paths if os.path.isfile(path)}, is_ours)


def snapshots(cache: Path, name: str, is_ours: bool = True) -> list[Copy]:
    """The cached snapshots of the main branch, the newest first. Some may be incomplete."""
    root = repository_folder(cache, name)
    try:
        refs = {
            ref: path.read_text("ascii", "replace").strip() for ref, path in folder_copy(root / "refs").files.items()
        }
        main = refs.get("main")
        others = {commit for ref, commit in refs.items() if commit != main and not ref.startswith("main.")}
        folders = [folder for folder in (root / "snapshots").iterdir() if not main or folder.name not in others]
        folders.sort(key=lambda folder: (folder.name != main, -folder.stat().st_mtime_ns))
    except OSError:
        return []
    return [folder_copy(folder, is_ours) for folder in folders]


def _json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def _flat_name(repository: str, file: str) -> str:
    return f"{repository}/{file}".replace("/", "_")


def _flat_origins(folder: Path, names: list[str]) -> Iterator[tuple[str, tuple[str, str]]]:
    """For each flat file that llama.cpp kept a note about: its repository, and its name there."""
    for name in names:
        if manifest := re.fullmatch(r"manifest=([^=]+)=([^=]+)=.*\.json", name):
            repository, entries = f"{manifest[1]}/{manifest[2]}", _json_object(folder / name).values()
            for file in (str(entry.get("rfilename")) for entry in entries if isinstance(entry, dict)):
                for shard in shard_names(file):
                    yield _flat_name(repository, shard), (repository, shard)
        elif name.endswith(".gguf.json"):
            url = str(_json_object(folder / name).get("url"))
            if source := re.search(r"/([^/]+/[^/]+)/resolve/main/([^?#]+)", url):
                yield name.removesuffix(".json"), (source[1], unquote(source[2]))


def _flat_copy(folder: Path, repository: str) -> Copy:
    """Older builds kept all files in one folder, as USER_MODEL_FILE or, before that, under their own names."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        names = []
    origins, prefix, files = dict(_flat_origins(folder, names)), _flat_name(repository, ""), {}
    for name in names:
        owner, file = origins.get(name) or (repository if name.startswith(prefix) else "", name.removeprefix(prefix))
        if owner == repository and name.endswith(".gguf") and os.path.isfile(folder / name):
            files[file] = folder / name
    return Copy(folder, files, is_ours=False)


def llama_cpp_copies(name: str) -> list[Copy]:
    """The copies in llama.cpp's own cache. Without LLAMA_CACHE, only older builds have one."""
    if not (chosen := os.environ.get("LLAMA_CACHE")):
        return [_flat_copy(system_cache_folder() / "llama.cpp", name)]
    folder = Path(os.path.expanduser(chosen))
    return [*snapshots(folder, name, is_ours=False), _flat_copy(folder, name)]


def find_in(copy: Copy, file: str) -> Path | None:
    """A flat name without a note does not say which of its underscores were slashes."""
    return copy.files.get(file) or copy.files.get(file.replace("/", "_"))
