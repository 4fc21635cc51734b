"""A repository on the Hugging Face hub, or else what the caches hold of it. Revisions are never mixed."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.hf_api import RepoSibling

from pyllama.common.hub import file_records as records
from pyllama.common.hub import store
from pyllama.common.hub.cache import Copy, find_in, folder_copy, llama_cpp_copies, snapshots
from pyllama.common.hub.choice import choose_gguf, choose_projector
from pyllama.common.hub.transfer import Inspector, RemoteFile, describe
from pyllama.convert.hf import checkpoint_files as checkpoints
from pyllama.errors import DownloadError, LlamaError, UnsupportedError
from pyllama.files import StrPath
from pyllama.ggml.gguf.shards import shard_names
from pyllama.models import find_architecture

log = logging.getLogger(__name__)
T = TypeVar("T")

# A GGUF key and its string value, each after a length of 8 bytes.
_ARCHITECTURE = re.compile(rb"\x14\0{7}general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)
_UNSAFE_NAME = re.compile(r"(^|/)\.{0,2}(/|$)|[\\\0]|(^|/)\w:")
_ADAPTER = (checkpoints.ADAPTER_CONFIG, checkpoints.ADAPTER_WEIGHTS)


def named_architecture(start: bytes) -> str | None:
    """The architecture of a GGUF file, if its first bytes reach that far."""
    if (key := _ARCHITECTURE.search(start)) and key.end() + key[1][0] <= len(start):
        return start[key.end() : key.end() + key[1][0]].decode(errors="replace")
    return None


@dataclass
class Repository:
    """A Hugging Face repository, whose files come from the cache or are downloaded to it."""

    name: str
    token: str | None = None
    offline: bool = False
    cache_dir: StrPath | None = None  # in place of the hub's usual cache, and of llama.cpp's
    local_dir: StrPath | None = None  # a plain folder to put the files in
    preferred: str = ""  # a commit to take in place of the latest, if the hub or the cache has it
    sizes: dict[str, int] = field(default_factory=dict, init=False)  # of the files last listed, where they are known
    _listed: dict[str, RepoSibling] = field(default_factory=dict, init=False)
    _commit: str = field(default="", init=False)
    _model: Copy | None = field(default=None, init=False)  # where the first GGUF file came from
    _paths: dict[str, Path] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.offline = self.offline or hf.constants.HF_HUB_OFFLINE
        self._cache = Path(self.cache_dir or hf.constants.HF_HUB_CACHE).expanduser().absolute()
        self._folder = Path(self.local_dir).expanduser().absolute() if self.local_dir else None

    def files(self) -> list[str]:
        """List the hub's files or, if that is out of reach, the cached ones that lack no shard."""
        return self._from_hub_or_cache(self._hub_files, self._cached_files)

    def download(self, file: str, must_run: bool = False, with_projector: bool = True) -> Path:
        """Fetch a file and its other shards. Later files are of the first GGUF file's revision.

        `must_run` refuses an architecture that pyllama lacks, as soon as the file names it. From the cache,
        `with_projector` prefers a revision that has its projector too.
        """
        if file not in self._paths:
            names, inspect = shard_names(file), self._require_architecture if must_run else None
            self._from_hub_or_cache(
                lambda: self._download_shards(names, inspect), lambda: self._find_shards(names, with_projector)
            )
        return self._paths[file]

    def files_beside(self, model: str, with_projector: bool = True) -> list[str]:
        """List the files of the revision that `model` is taken from."""
        self.download(model, with_projector=with_projector)
        return self._cached_files() if self.offline else list(self.sizes)

    def download_checkpoint(self, files: Sequence[str], check: Callable[[Path], object] = lambda folder: None) -> Path:
        """Fetch what conversion reads, and return its folder. `check` may refuse that before it has weights."""
        return self._from_hub_or_cache(lambda: self._download_checkpoint(files, check), self.cached_checkpoint)

    def cached_checkpoint(self) -> Path:
        """The folder of the best revision whose weights are all there."""
        copies = sorted(
            self._copies(), key=lambda copy: (copy.revision != self.preferred, not self.is_complete(copy.folder))
        )
        for copy in copies:
            needed: Sequence[str] = _ADAPTER
            if checkpoints.has_checkpoint(copy.files):
                needed = checkpoints.weight_files(copy.folder, copy.files)
                if checkpoints.INDEX not in copy.files and re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.", needed[0]):
                    continue
            if all(file in copy.files and records.is_undamaged(copy.files[file]) for file in needed):
                return copy.folder
        raise DownloadError(f"no whole copy of {self.name} is in the cache, and it cannot be downloaded now")

    def is_complete(self, folder: Path) -> bool:
        """Whether a checkpoint is known to lack nothing that conversion reads. Other programs fetch only some files."""
        with suppress(OSError):
            return records.is_remembered(self._completeness(folder))
        return False

    def _completeness(self, folder: Path) -> object:
        return self.name, folder.name, checkpoints.SETTINGS, checkpoints.checkpoint_files(folder)

    def _from_hub_or_cache(self, from_hub: Callable[[], T], from_cache: Callable[[], T]) -> T:
        if self.offline:
            return from_cache()
        try:
            with self._explained():
                return from_hub()
        except DownloadError as failure:
            with suppress(DownloadError):
                found, self.offline = from_cache(), True
                log.warning("%s; using the cached copy", failure)
                return found
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LlamaError:
            raise
        except hf_errors.GatedRepoError as error:
            raise DownloadError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        except hf_errors.RepositoryNotFoundError as error:
            raise DownloadError(
                f"the hub has no repository {self.name}, or it is private and needs HF_TOKEN"
            ) from error
        except Exception as error:  # the library passes on those of its HTTP client, which changes between versions
            raise DownloadError(f"cannot fetch {self.name}: {' '.join(str(error).split())}") from error

    def _hub_files(self) -> list[str]:
        api = hf.HfApi(token=self.token)
        info = api.model_info(self.name, timeout=30, files_metadata=True)
        if self.preferred not in ("", info.sha):
            with suppress(hf_errors.HfHubHTTPError):  # the history was squashed
                info = api.model_info(self.name, revision=self.preferred, timeout=30, files_metadata=True)
        self._listed, commit = {file.rfilename: file for file in info.siblings or ()}, info.sha
        if not commit and self._listed:  # a mirror may name it only in each file's headers
            url = hf.hf_hub_url(self.name, next(iter(self._listed)))
            commit = hf.get_hf_file_metadata(url, token=self.token, timeout=30).commit_hash
        if not re.fullmatch(r"\w{1,64}", commit or "", re.ASCII):
            raise DownloadError(f"the hub named no commit of {self.name}; check HF_ENDPOINT")
        self._commit = str(commit)
        self.sizes = {name: file.size or 0 for name, file in self._listed.items()}
        return list(self.sizes)

    def _snapshot(self) -> store.CachedCommit:
        if not self._commit:
            self._hub_files()
        return store.CachedCommit(self._cache, self.name, self._commit)

    def _describe(self, names: Sequence[str]) -> list[RemoteFile]:
        for name in names:
            if name not in self._listed:
                raise DownloadError(f"{self.name} lacks {name!r:.200}")
            if _UNSAFE_NAME.search(name):
                raise DownloadError(f"{self.name} has a file whose name leads out of its folder: {name!r:.200}")
        return [describe(self.name, self._commit, self._listed[name], self.token) for name in names]

    def _require_architecture(self, start: bytes) -> bool:
        if (architecture := named_architecture(start)) is not None:
            try:
                find_architecture(architecture)
            except UnsupportedError as error:
                raise UnsupportedError(f"{self.name}: {error}") from None
        return architecture is not None

    def _download_shards(self, names: Sequence[str], inspect: Inspector | None) -> None:
        snapshot = self._snapshot()
        remotes, paths = self._describe(names), None
        if self._folder:
            paths = store.fill_folder(self._folder, remotes, self._cache_copies(), self.token, inspect)
        elif any(map(snapshot.needs_transfer, remotes)) and names[0].endswith(".gguf"):
            held = (store.paths_in(copy, remotes, self._commit) for copy in self._cache_copies())
            paths = next(filter(None, held), None)
        if not paths:
            paths = [snapshot.add(one, self.token, inspect if one is remotes[0] else None) for one in remotes]
            snapshot.make_main()
        self._took(Copy(self._folder or snapshot.folder, dict(zip(names, paths, strict=True))))

    def _download_checkpoint(self, files: Sequence[str], check: Callable[[Path], object]) -> Path:
        snapshot = self._snapshot()

        def add(names: Sequence[str]) -> None:
            for remote in self._describe(names):
                snapshot.add(remote, self.token, None)

        if checkpoints.has_checkpoint(files):
            first = [name for name in (checkpoints.CONFIG, checkpoints.MODULES) if name in files]
            add(first)
            check(snapshot.folder)
            add([name for name in checkpoints.setting_files(snapshot.folder, files) if name not in first])
            check(snapshot.folder)
            add(checkpoints.weight_files(snapshot.folder, files))  # last, so that whole weights imply a whole tokenizer
            records.remember(self._completeness(snapshot.folder))
        elif checkpoints.ADAPTER_CONFIG in files:
            add(_ADAPTER)
        else:
            raise DownloadError(f"{self.name} has neither a GGUF model nor a config.json with safetensors weights")
        snapshot.make_main()
        return snapshot.folder

    def _took(self, copy: Copy) -> None:
        self._paths |= copy.files
        if not self._model and any(name.endswith(".gguf") for name in copy.files):
            self._model = copy

    def _cache_copies(self) -> list[Copy]:
        return snapshots(self._cache, self.name) + ([] if self.cache_dir else llama_cpp_copies(self.name))

    def _copies(self) -> list[Copy]:
        """Those that the next file may come from."""
        copies = [folder_copy(self._folder)] if self._folder else self._cache_copies()
        if not (model := self._model):
            return copies
        # For a model in llama.cpp's cache, the side files that it lacked were put in a snapshot of their own.
        return [
            copy
            for copy in copies
            if copy.revision == model.revision or not (model.is_ours or choose_gguf(list(copy.files), None))
        ]

    def _cached_files(self) -> list[str]:
        self.sizes = {}
        for copy in self._copies():
            for name, path in copy.files.items():
                if not name.startswith(".cache/") and all(shard in copy.files for shard in shard_names(name)):
                    self.sizes.setdefault(name, path.stat().st_size)
        if not self.sizes:
            raise DownloadError(f"{self.name} is not in the cache, and downloads are switched off")
        return list(self.sizes)

    def _find_shards(self, names: Sequence[str], with_projector: bool) -> None:
        copies = self._copies()
        if with_projector:
            copies.sort(key=lambda copy: not choose_projector(list(copy.files), names[0]))
        found = [
            copy._replace(files={name: path for name in names if (path := find_in(copy, name))}) for copy in copies
        ]
        whole = [copy for copy in found if len(copy.files) == len(names)]
        if not whole:
            raise DownloadError(f"{self.name} has no {names[0]} in the cache")
        sound = (copy for copy in whole if all(map(records.is_undamaged, copy.files.values())))
        self._took(next(sound, whole[0]) if whole[1:] else whole[0])  # the loader says what is wrong with an only copy
