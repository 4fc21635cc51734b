"""From what a user names, a file, a folder or a repository, to a GGUF file on disk."""

import atexit
import glob
import hashlib
import logging
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pyllama.convert.file_types import FILE_TYPES, parse_file_type
from pyllama.errors import ArgumentError, DownloadError, ModelFileError
from pyllama.files import StrPath, cache_folder
from pyllama.ggml import GgmlType

log = logging.getLogger(__name__)

DEFAULT_TYPE = GgmlType.Q8_0
_REPOSITORY = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class HubOptions:
    file: str | None = None  # in place of a quantization's name
    token: str | None = None
    offline: bool = False


def parse_repository(text: str) -> tuple[str, str | None]:
    match = _REPOSITORY.fullmatch(text.strip())
    if not match:
        raise ArgumentError(f"{text!r} is not a repository; write it as user/model or user/model:quant")
    return match[1], None if (match[2] or "").lower() == "latest" else match[2]


def _digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:12]


def _converted_path(key: object, name: str, type: GgmlType) -> Path:
    return cache_folder() / "models" / f"{name}-{_digest(key)}-{type.name}.gguf"


def _convert_once(folder: Path, target: Path, type: GgmlType, name: str) -> Path:
    from pyllama.convert.huggingface import convert  # slow to import, and a cached model does not need it

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError:
        log.warning("cannot write to %s, so the model is converted at every start; set PYLLAMA_CACHE", target.parent)
        target = Path(tempfile.mkdtemp(prefix="pyllama-")) / target.name
        atexit.register(shutil.rmtree, target.parent, ignore_errors=True)
    convert(folder, target, type, name)
    return target


def local_model(path: StrPath) -> Path:
    """A file as it is. A Hugging Face folder is converted, and again only if its files change."""
    if not Path(path).is_dir():
        return Path(path)
    folder = Path(path).resolve()
    try:
        files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from error
    state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files if not name.endswith(".gguf")]
    name = f"{folder.name[:48]}-{_digest(folder)}"
    target = _converted_path(state, name, DEFAULT_TYPE)
    if target.is_file():
        return target
    converted = _convert_once(folder, target, DEFAULT_TYPE, folder.name)
    for outdated in set(target.parent.glob(f"{glob.escape(name)}-*.gguf")) - {target}:
        with suppress(OSError):
            outdated.unlink()
    return converted


def hub_model(text: str, options: HubOptions) -> Path:
    """A GGUF repository's file, or a safetensors repository's conversion, which is then used without asking the hub."""
    name, quant = parse_repository(text)
    short_name = name.rpartition("/")[2]
    for type in FILE_TYPES:
        converted = _converted_path(name, short_name, type)
        if not options.file and type.name == (quant or DEFAULT_TYPE.name).upper() and converted.is_file():
            return converted

    from pyllama.common import hub  # slow to import

    repository = hub.Repository(name, options.token, options.offline)
    files = repository.files()
    if (chosen := options.file or hub.choose_gguf(files, quant)) in files and chosen:
        return repository.download(chosen)
    if options.file or (hub.choose_gguf(files, None) and not hub.checkpoint_files(files)):
        present = ", ".join(file for file in files if file.endswith(".gguf")) or "none"
        where = "in the cache" if repository.offline else "on the hub"
        raise DownloadError(f"{name} has no {options.file or quant} {where}; its GGUF files are: {present}")
    type = parse_file_type(quant) if quant else DEFAULT_TYPE
    folder = repository.download_checkpoint(files)
    return _convert_once(folder, _converted_path(name, short_name, type), type, short_name)
