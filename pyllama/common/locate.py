"""From what a user names, a file, a folder or a repository, to a GGUF file on disk."""

import atexit
import glob
import hashlib
import logging
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pyllama.convert.recipes import RECIPES, Recipe, find_recipe, parse_recipe
from pyllama.convert.source import Source
from pyllama.errors import ArgumentError, DownloadError, ModelFileError, UnsupportedError
from pyllama.files import StrPath, cache_folder
from pyllama.ggml.shards import shard_names

if TYPE_CHECKING:
    from pyllama.common.hub import Repository

log = logging.getLogger(__name__)

DEFAULT_RECIPE = RECIPES["Q8_0"]
ENCODER_RECIPE = RECIPES["F16"]  # encoders are small, and Q8_0 moves their embeddings by more than a thousandth
PROJECTOR_RECIPE = RECIPES["F16"]
_REPOSITORY = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?", re.ASCII)


class HubOptions(NamedTuple):
    file: str | None = None  # in place of a quantization's name
    token: str | None = None
    offline: bool = False


# What `hub_model` last saw of a repository, so that finding the projector does not ask the hub again.
_listings: dict[tuple[str, HubOptions], tuple["Repository", list[str]]] = {}


def parse_repository(text: str) -> tuple[str, str | None]:
    match = _REPOSITORY.fullmatch(text.strip())
    if not match:
        raise ArgumentError(f"{text!r} is not a repository; write it as user/model or user/model:quant")
    return match[1], None if (match[2] or "").lower() == "latest" else match[2]


def _digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:12]


def _conversion(key: object, name: str, recipe: Recipe | None, is_encoder: bool) -> tuple[Path, Recipe]:
    """Its path and recipe. An encoder has paths of its own, so a cached file's default is known without reading it."""
    recipe = recipe or (ENCODER_RECIPE if is_encoder else DEFAULT_RECIPE)
    return cache_folder() / "models" / f"{name}-{_digest(key)}{'-encoder' * is_encoder}-{recipe.name}.gguf", recipe


def _cached(key: object, name: str, recipe: Recipe | None) -> Path | None:
    paths = (_conversion(key, name, recipe, is_encoder)[0] for is_encoder in (False, True))
    return next((path for path in paths if path.is_file()), None)


def _is_encoder(folder: Path) -> bool:
    from pyllama.convert.huggingface import folder_architecture

    kind = folder_architecture(folder)
    return kind.has_encoder or not kind.generates


def _convert_model(folder: Path, target: Path, recipe: Recipe, name: str) -> Path:
    from pyllama.convert.huggingface import convert  # slow to import, and a cached model does not need it

    return _convert_once(target, lambda path: convert(folder, path, recipe, name))


def _convert_projector(folder: Path, target: Path, name: str) -> Path:
    from pyllama.convert.projector import convert_projector

    return _convert_once(target, lambda path: convert_projector(folder, path, PROJECTOR_RECIPE, name))


def _convert_once(target: Path, convert: Callable[[Path], object]) -> Path:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError:
        log.warning("cannot write to %s, so the model is converted at every start; set PYLLAMA_CACHE", target.parent)
        target = Path(tempfile.mkdtemp(prefix="pyllama-")) / target.name
        atexit.register(shutil.rmtree, target.parent, ignore_errors=True)
    convert(target)
    return target


def _folder_state(folder: Path) -> tuple[object, str]:
    """What changes when its checkpoint does, and a name for its conversions."""
    try:
        files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
        files += [(file.parent.name, file.stat()) for file in sorted(folder.glob("*Pooling*/config.json"))]
    except OSError as error:
        raise ModelFileError(f"cannot read {folder}: {error.strerror}") from error
    state = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files if not name.endswith(".gguf")]
    return state, f"{folder.name[:48]}-{_digest(folder)}"


def _remove_outdated(target: Path, name: str) -> None:
    for outdated in set(target.parent.glob(f"{glob.escape(name)}-*.gguf")) - {target}:
        with suppress(OSError):
            outdated.unlink()


def local_model(path: StrPath) -> Path:
    """A file as it is. A Hugging Face folder is converted, and again only if its files change."""
    if not Path(path).is_dir():
        return Path(path)
    folder = Path(path).resolve()
    state, name = _folder_state(folder)
    if cached := _cached(state, name, None):
        return cached
    target, recipe = _conversion(state, name, None, _is_encoder(folder))
    converted = _convert_model(folder, target, recipe, folder.name)
    _remove_outdated(target, name)
    return converted


def _sees(folder: Path) -> bool:
    try:
        return b'"vision_config"' in (folder / "config.json").read_bytes()
    except OSError:
        return False


def _projector_conversion(key: object, name: str) -> Path:
    return _conversion(key, f"mmproj-{name}", PROJECTOR_RECIPE, False)[0]


def local_projector(folder: StrPath) -> Path | None:
    """That of a Hugging Face folder, converted as its model is. None for a file, or a model that does not see."""
    if not _sees(folder := Path(folder).resolve()):
        return None
    state, name = _folder_state(folder)
    if (target := _projector_conversion(state, name)).is_file():
        return target
    converted = _convert_projector(folder, target, folder.name)
    _remove_outdated(target, f"mmproj-{name}")
    return converted


def _hub_conversion(name: str, quant: str | None, options: HubOptions) -> Path | None:
    recipe = find_recipe(quant) if quant else None
    return _cached(name, name.rpartition("/")[2], recipe) if (recipe or not quant) and not options.file else None


def _listing(name: str, options: HubOptions) -> tuple["Repository", list[str]]:
    from pyllama.common.hub import Repository

    repository = Repository(name, options.token, options.offline)
    return repository, repository.files()


def hub_model(text: str, options: HubOptions) -> Path:
    """A GGUF repository's file, or a safetensors repository's conversion, which is then used without asking the hub."""
    name, quant = parse_repository(text)
    short_name = name.rpartition("/")[2]
    if converted := _hub_conversion(name, quant, options):
        return converted

    from pyllama.common import hub  # slow to import

    repository, files = _listings[name, options] = _listing(name, options)
    if (chosen := options.file or hub.choose_gguf(files, quant)) in files and chosen:
        parts = {part: repository.download(part) for part in shard_names(chosen) if part in files}
        return parts[chosen]
    if options.file or (hub.choose_gguf(files, None) and not hub.checkpoint_files(files)):
        present = ", ".join(file for file in files if file.endswith(".gguf")) or "none"
        where = "in the cache" if repository.offline else "on the hub"
        raise DownloadError(f"{name} has no {options.file or quant} {where}; its GGUF files are: {present}")
    recipe = parse_recipe(quant) if quant else None
    folder = repository.download_checkpoint(files)
    converted = _convert_model(folder, *_conversion(name, short_name, recipe, _is_encoder(folder)), short_name)
    if _sees(folder):
        with suppress(OSError):
            _projector_conversion(name, short_name).with_suffix(".due").touch()
    return converted


def hub_projector(text: str, options: HubOptions, insist: bool = False) -> Path | None:
    """The mmproj file beside a repository's GGUF model, or else the conversion of its checkpoint's.

    Converting a model that sees leaves a mark. For a converted model without one, only `insist` asks the hub.
    """
    name, quant = parse_repository(text)
    short_name = name.rpartition("/")[2]
    target, listing = _projector_conversion(name, short_name), _listings.pop((name, options), None)
    mark = target.with_suffix(".due")
    if _hub_conversion(name, quant, options):
        if target.is_file():
            return target
        if not (insist or listing or mark.exists()):
            return None

    from pyllama.common import hub

    repository, files = listing or _listing(name, options)
    if (model := options.file or hub.choose_gguf(files, quant)) and model in files:
        chosen = hub.choose_projector(files, model)
        return repository.download(chosen) if chosen else None
    if not hub.checkpoint_files(files) or not _sees(repository.download("config.json").parent):
        return None
    if target.is_file():
        return target
    try:
        return _convert_projector(repository.download_checkpoint(files), target, short_name)
    except UnsupportedError:
        with suppress(OSError):
            mark.unlink()  # so that later starts are quick, and quiet
        raise


def hub_prediction_layer(text: str, options: HubOptions) -> Path | None:
    """The file that holds a prediction layer apart from the repository's model, if there is one."""
    from pyllama.common import hub

    name, quant = parse_repository(text)
    repository, files = _listing(name, options)
    chosen = hub.choose_prediction_layer(files, options.file or hub.choose_gguf(files, quant), quant)
    return repository.download(chosen) if chosen else None


def checkpoint_folder(text: str, options: HubOptions, remote: bool = False) -> tuple[Path, str]:
    """A folder, or a repository's download; and the model's name."""
    path = Path(text)
    if not remote and path.is_dir():
        return path, path.resolve().name
    if not remote and (path.exists() or path.is_absolute() or text.startswith(".")):
        raise ArgumentError(f"{path} is not a folder")
    from pyllama.common.hub import Repository

    name, quant = parse_repository(text)
    if quant:
        raise ArgumentError(f"name the repository without :{quant}, and give the type by itself")
    repository = Repository(name, options.token, options.offline)
    return repository.download_checkpoint(repository.files()), name.rpartition("/")[2]


def base_model(text: str, options: HubOptions) -> Path:
    """What an adapter was made for: a GGUF file or a folder as it is, or the folder of a repository's config.json."""
    path = Path(text)
    if path.exists():
        return path
    if path.is_absolute() or text.startswith(".") or text.lower().endswith(".gguf"):
        raise ArgumentError(f"the base model {path} does not exist; name it with --base")
    from pyllama.common.hub import Repository

    return Repository(parse_repository(text)[0], options.token, options.offline).download("config.json").parent


def model_source(text: str, options: HubOptions) -> Source:
    """What a file, a folder or a repository of safetensors holds."""
    from pyllama.convert.huggingface import checkpoint_source, open_source

    is_repository = "/" in text and _REPOSITORY.fullmatch(text) and not text.lower().endswith(".gguf")
    if is_repository and not Path(text).exists():
        return checkpoint_source(*checkpoint_folder(text, options))
    return open_source(Path(text))
