"""Fetches files from the Hugging Face hub, into its usual cache."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from tqdm import tqdm

from pyllama import progress
from pyllama.errors import DownloadError
from pyllama.files import StrPath

log = logging.getLogger(__name__)

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-|-(?!00001)\d{5}-of-\d{5}\.gguf$")
_PREDICTION_LAYER = re.compile(r"mtp-(?!.*-\d{5}-of-\d{5}\.).*\.gguf")
_PROJECTOR = re.compile(r".*mmproj.*\.gguf")
_CHECKPOINT_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(pre)?processor_config\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(merges|vocab)\.txt|chat_template\.jinja"
    r"|modules\.json|\d+_Pooling/config\.json|model[^/]*\.safetensors(\.index\.json)?"
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_SMALLEST_SHOWN = 4 << 20


def _has_word(file: str, word: str) -> bool:
    return bool(re.search(rf"(^|[-._/]){re.escape(word)}[-.]", file, re.IGNORECASE))


def choose_gguf(files: Sequence[str], quant: str | None) -> str | None:
    """The file with `quant` as a whole word of its name. Without one: Q4_K_M, or Q8_0, or else the first."""
    models = [file for file in files if file.endswith(".gguf") and not _NOT_A_MODEL.search(file.rpartition("/")[2])]
    for tag in [quant] if quant else _PREFERRED_QUANTS:
        for file in models:
            if _has_word(file, tag):
                return file
    return models[0] if models and not quant else None


def _bits(file: str) -> int:
    """About how many a weight has, by the name of the file's type."""
    found = re.findall(r"[-._](?:I?Q|TQ|B?F|MXFP|NVFP)(\d+)", file, re.IGNORECASE)
    return int(found[-1]) if found else 0


def _choose_beside(files: Sequence[str], kind: re.Pattern[str], model: str | None, quant: str | None) -> str | None:
    """A file in the model's folder or else above it: that of `quant`, or else the nearest in bits."""
    folders = PurePosixPath(model).parents if model else None
    paths = [path for path in map(PurePosixPath, files) if kind.fullmatch(path.name)]
    bits = _bits(f"-{quant}" if quant else model or "-Q8_0")

    def distance(path: PurePosixPath) -> tuple[int, bool, int]:
        is_named = bool(quant and _has_word(str(path), quant))
        return -len(path.parts) if folders else 0, not is_named, abs(_bits(path.name) - bits)

    best = min((path for path in paths if not folders or path.parent in folders), key=distance, default=None)
    return str(best) if best else None


def choose_prediction_layer(files: Sequence[str], model: str | None, quant: str | None = None) -> str | None:
    return _choose_beside(files, _PREDICTION_LAYER, model, quant)


def choose_projector(files: Sequence[str], model: str) -> str | None:
    return _choose_beside(files, _PROJECTOR, model, None)


def checkpoint_files(files: Sequence[str]) -> list[str]:
    """Those that conversion reads, or none if there are no weights among them."""
    wanted = [file for file in files if _CHECKPOINT_FILES.fullmatch(file)]
    return wanted if "config.json" in wanted and any(file.endswith(".safetensors") for file in wanted) else []


def _reporter(file: str) -> Any:
    class Reporter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO())

        def display(self, *args: Any, **options: Any) -> bool:
            if self.total and self.total >= _SMALLEST_SHOWN:
                progress.report(f"Downloading {file}", int(self.n), int(self.total))
            return True

    return Reporter


@dataclass
class Repository:
    name: str
    token: str | None = None
    offline: bool = False
    cache_dir: StrPath | None = None  # in place of the hub's usual cache
    local_dir: StrPath | None = None  # a plain folder to put the files in

    def files(self) -> list[str]:
        """From the hub or, if that is out of reach, from what was downloaded before."""
        failure = DownloadError(f"{self.name} is not in the cache, and downloads are switched off")
        if not self.offline:
            try:
                with self._explained():
                    return [
                        file.rfilename for file in hf.model_info(self.name, token=self.token, timeout=30).siblings or ()
                    ]
            except DownloadError as error:
                failure = error
        cached = self._cached_files()
        if not cached:
            raise failure
        if not self.offline:
            log.warning("%s; using the cached copy", failure)
        self.offline = True
        return cached

    def _cached_files(self) -> list[str]:
        if self.local_dir:
            return sorted(file.relative_to(self.local_dir).as_posix() for file in Path(self.local_dir).rglob("*.gguf"))
        try:
            repos = hf.scan_cache_dir(Path(self.cache_dir) if self.cache_dir else None).repos
        except hf_errors.CacheNotFound:
            return []
        ours = (repo for repo in repos if (repo.repo_type, repo.repo_id) == ("model", self.name))
        mains = [revision for repo in ours for revision in repo.revisions if "main" in revision.refs]
        return sorted(
            file.file_path.relative_to(main.snapshot_path).as_posix() for main in mains for file in main.files
        )

    def download(self, file: str) -> Path:
        with self._explained():
            options: dict[str, Any] = {"token": self.token, "local_files_only": self.offline}
            options |= {"cache_dir": self.cache_dir, "local_dir": self.local_dir}
            return Path(hf.hf_hub_download(self.name, file, tqdm_class=_reporter(file), **options))

    def download_checkpoint(self, files: Sequence[str]) -> Path:
        """The folder that holds them."""
        wanted = checkpoint_files(files)
        if not wanted and _ADAPTER_FILES[0] in files:
            wanted = [file for file in _ADAPTER_FILES if file in files]
        if not wanted:
            raise DownloadError(f"{self.name} has neither a GGUF model nor a config.json with safetensors weights")
        wanted.sort(key=lambda file: file.endswith(".safetensors"))  # so that whole weights imply a whole tokenizer
        return [self.download(file) for file in wanted][-1].parent

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except hf_errors.GatedRepoError as error:
            raise DownloadError(f"{self.name} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        except hf_errors.RepositoryNotFoundError as error:
            raise DownloadError(
                f"the hub has no repository {self.name}, or it is private and needs HF_TOKEN"
            ) from error
        except Exception as error:  # the library passes on those of its HTTP client, which changes between versions
            raise DownloadError(f"cannot fetch {self.name}: {' '.join(str(error).split())}") from error
