"""From what a user names, a file, a folder or a repository, to a GGUF file on disk."""

import fnmatch
import glob
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pyllama.common.hub import conversions
from pyllama.common.hub.file_records import digest, is_undamaged
from pyllama.convert.quantize.recipes import RECIPES, Recipe, find_recipe, parse_recipe
from pyllama.errors import ArgumentError, DownloadError, LlamaError, ModelFileError, OutputError, UnsupportedError
from pyllama.files import StrPath, cache_folder
from pyllama.ggml.gguf.shards import shard_names

if TYPE_CHECKING:
    from pyllama.common.hub.repository import Repository
    from pyllama.convert.source import SourceModel

log = logging.getLogger(__name__)
T = TypeVar("T")

DEFAULT_RECIPE = RECIPES["Q8_0"]
ENCODER_RECIPE = RECIPES["F16"]  # encoders are small, and Q8_0 moves their embeddings by more than a thousandth
PROJECTOR_RECIPE = RECIPES["F16"]
_REPOSITORY = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?", re.ASCII)


class HubOptions(NamedTuple):
    """The options for finding a model on the Hugging Face hub."""

    file: str | None = None  # in place of a quantization's name
    token: str | None = None
    offline: bool = False
    must_run: bool = True  # false if only the vocabulary is read, or the architecture is overridden
    with_projector: bool = True


# What `hub_model` last saw of a repository, so that its side files are of the same revision.
_listings: dict[tuple[str, str | None, HubOptions], tuple["Repository", list[str]]] = {}


def parse_repository(text: str) -> tuple[str, str | None]:
    match = _REPOSITORY.fullmatch(text.strip())
    if not match:
        raise ArgumentError(f"{text!r} is not a repository; write it as user/model or user/model:quant")
    return match[1], None if (match[2] or "").lower() == "latest" else match[2]


def _conversion(key: object, name: str, recipe: Recipe | None, is_encoder: bool) -> tuple[Path, Recipe]:
    """Its path and recipe. An encoder has paths of its own, so a cached file's default is known without reading it."""
    recipe = recipe or (ENCODER_RECIPE if is_encoder else DEFAULT_RECIPE)
    return cache_folder() / "models" / f"{name}-{digest(key)}{'-encoder' * is_encoder}-{recipe.name}.gguf", recipe


def _cached(key: object, name: str, recipe: Recipe | None) -> Path | None:
    paths = (_conversion(key, name, recipe, is_encoder)[0] for is_encoder in (False, True))
    return next((path for path in paths if path.is_file()), None)


def _is_encoder(folder: Path) -> bool:
    from pyllama.convert.hf.converter import folder_architecture

    kind = folder_architecture(folder)
    return kind.has_encoder or not kind.generates


def _convert_projector(folder: Path, target: Path, name: str) -> None:
    from pyllama.convert.hf.projector import convert_projector

    convert_projector(folder, target, PROJECTOR_RECIPE, name)


def _require_projector(folder: Path) -> None:
    from pyllama.convert.hf.projector import folder_projector

    if not folder_projector(folder):
        raise UnsupportedError("the model has no vision encoder that can be converted; docs/images.md lists those")


def _folder_state(folder: Path) -> tuple[object, str]:
    """What changes when its checkpoint does, and a name for its conversions.

    A copy or an archive can give other contents the same size and modification time, but not the inode and its time.
    """
    from pyllama.convert.hf.checkpoint_files import checkpoint_files

    try:
        stats = {name: (folder / name).stat() for name in checkpoint_files(folder)}
    except OSError as error:
        raise ModelFileError(f"cannot read {folder}: {error.strerror}") from error
    state = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns) for name, stat in stats.items()]
    return state, f"{folder.name[:48]}-{digest(folder)}"


def _remove_outdated(target: Path, name: str) -> None:
    for outdated in set(target.parent.glob(f"{glob.escape(name)}-*.gguf")) - {target}:
        conversions.remove(outdated)


def local_model(path: StrPath) -> Path:
    """The GGUF file for a path. A Hugging Face folder is converted, and again if it or its conversion is stale."""
    if not Path(path).is_dir():
        return Path(path)
    folder = Path(path).resolve()
    state, name = _folder_state(folder)
    if (cached := _cached(state, name, None)) and conversions.is_current(cached):
        return cached
    from pyllama.convert.hf.converter import convert  # slow to import, and a cached model does not need it

    target, recipe = _conversion(state, name, None, _is_encoder(folder))
    converted = conversions.write(target, lambda path: convert(folder, path, recipe, folder.name))
    _remove_outdated(target, name)
    return converted


def _has_vision(folder: Path) -> bool:
    try:
        config = (folder / "config.json").read_bytes()
    except OSError:
        return False
    return b'"vision_config"' in config or b'"embd_layer"' in config  # the second is in Phi's authors' layout


def _projector_conversion(key: object, name: str) -> Path:
    return _conversion(key, f"mmproj-{name}", PROJECTOR_RECIPE, False)[0]


def local_projector(folder: StrPath) -> Path | None:
    """The projector of a Hugging Face folder, converted as its model is. None for a file, or a text-only model."""
    if not _has_vision(folder := Path(folder).resolve()):
        return None
    state, name = _folder_state(folder)
    if conversions.is_current(target := _projector_conversion(state, name)):
        return target
    converted = conversions.write(target, lambda path: _convert_projector(folder, path, folder.name))
    _remove_outdated(target, f"mmproj-{name}")
    return converted


@contextmanager
def optional_projector(is_required: bool = False) -> Iterator[None]:
    """Turn a failure to find or load a projector into a warning, unless one is required. The model still reads text."""
    try:
        yield
    except LlamaError as error:
        if is_required:
            raise
        log.warning("the model will not see images: %s", error)


def named_projector(path: StrPath) -> Path:
    """The GGUF file for a projector that a user named: a file, or a Hugging Face folder."""
    if not (found := local_projector(path) if Path(path).is_dir() else Path(path)):
        raise ArgumentError(f"the projector's folder {path} has no checkpoint of a vision model")
    return found


def _hub_conversion(name: str, quant: str | None, options: HubOptions) -> Path | None:
    recipe = find_recipe(quant) if quant else None
    return _cached(name, name.rpartition("/")[2], recipe) if (recipe or not quant) and not options.file else None


def _repository(name: str, options: HubOptions, commit: str = "") -> "Repository":
    from pyllama.common.hub.repository import Repository  # slow to import

    return Repository(name, options.token, options.offline, preferred=commit)


def _listing(name: str, options: HubOptions, commit: str = "") -> tuple["Repository", list[str]]:
    repository = _repository(name, options, commit)
    return repository, repository.files()


def _hub_projector_conversion(name: str, commit: str = "") -> Path:
    return _projector_conversion((name, commit) if commit else name, name.rpartition("/")[2])


def _projector_mark(name: str) -> Path:
    """A file whose presence says that the repository's converted model has vision."""
    return _hub_projector_conversion(name).with_suffix(".due")


def _from_checkpoint(repository: "Repository", folder: Path, target: Path, convert: Callable[[Path], None]) -> Path:
    is_provisional = not repository.is_complete(folder)
    if is_provisional and conversions.is_current(target, allow_provisional=True):
        return target
    return conversions.write(target, convert, folder.name, is_provisional)


def _renewed(old: Path | None, renew: Callable[[], T]) -> T | Path:
    """A new conversion or, if its checkpoint cannot be had or it cannot be written, the old one if that is whole."""
    try:
        return renew()
    except (DownloadError, ModelFileError, OutputError) as error:
        if not old:
            raise
        if not is_undamaged(old):
            raise type(error)(f"{old} is damaged, and cannot be converted again: {error}") from error
        log.warning("%s is out of date, and will be converted again when that is possible: %s", old.name, error)
        return old


def _convert_repository(repository: "Repository", files: list[str], recipe: Recipe | None) -> Path:
    from pyllama.convert.hf.converter import convert, require_convertible

    name, short_name = repository.name, repository.name.rpartition("/")[2]
    folder = repository.download_checkpoint(files, require_convertible)
    target, chosen = _conversion(name, short_name, recipe, _is_encoder(folder))
    path = _from_checkpoint(repository, folder, target, lambda path: convert(folder, path, chosen, short_name))
    repository.preferred = folder.name
    if _has_vision(folder):
        with suppress(OSError):
            _projector_mark(name).touch()
    return path


def _convert_again(name: str, quant: str | None, options: HubOptions, old: Path) -> Path:
    """From the same commit, or else from the cached one: neither the weights nor a download should come unasked."""
    repository = _repository(name, options, conversions.source_commit(old))
    with suppress(DownloadError):
        repository.preferred = repository.preferred or repository.cached_checkpoint().name
    files = repository.files()
    path = _convert_repository(repository, files, parse_recipe(quant) if quant else None)
    _listings[name, quant, options] = repository, files
    if path != old and path.parent == old.parent:
        conversions.remove(old)
    return path


def _lacks(repository: "Repository", files: list[str], missing: str) -> DownloadError:
    present = [file for file in files if file.endswith(".gguf") and shard_names(file)[0] == file]
    where = "in the cache" if repository.offline else "on the hub"
    return DownloadError(
        f"{repository.name} has no {missing} {where}; its GGUF files are: {', '.join(present) or 'none'}"
    )


def _named_file(repository: "Repository", files: list[str], quant: str | None, options: HubOptions) -> str | None:
    """The GGUF file that the options name, if the repository has it."""
    from pyllama.common.hub.choice import choose_gguf

    if not options.file:
        return choose_gguf(files, quant, repository.sizes)
    is_flattened = repository.offline and options.file.replace("/", "_") in files  # in llama.cpp's older cache
    return options.file if options.file in files or is_flattened else None


def hub_model(text: str, options: HubOptions) -> Path:
    """Fetch a repository's GGUF file, or convert its safetensors. A conversion is then used without asking the hub."""
    name, quant = parse_repository(text)
    _listings.pop((name, quant, options), None)
    if old := _hub_conversion(name, quant, options):
        if conversions.is_current(old, allow_provisional=options.offline):
            return old
        return _renewed(old, lambda: _convert_again(name, quant, options, old))

    from pyllama.convert.hf.checkpoint_files import has_checkpoint

    repository, files = _listings[name, quant, options] = _listing(name, options)
    if chosen := _named_file(repository, files, quant, options):
        return repository.download(chosen, options.must_run, options.with_projector)
    if options.file or (any(file.endswith(".gguf") for file in files) and not has_checkpoint(files)):
        raise _lacks(repository, files, options.file or quant or "model")
    return _convert_repository(repository, files, parse_recipe(quant) if quant else None)


def _convert_hub_projector(repository: "Repository", files: list[str]) -> Path | None:
    from pyllama.convert.hf.checkpoint_files import CONFIG, has_checkpoint

    name, commit = repository.name, repository.preferred
    if not has_checkpoint(files) or not _has_vision(repository.download(CONFIG).parent):
        return None
    try:
        folder = repository.download_checkpoint(files, _require_projector)
        if commit not in ("", folder.name):
            raise DownloadError(f"the commit of {name} that its model was converted from cannot be had any more")
        target, short_name = _hub_projector_conversion(name, commit), name.rpartition("/")[2]
        if conversions.is_current(target):
            return target
        path = _from_checkpoint(repository, folder, target, lambda path: _convert_projector(folder, path, short_name))
    except UnsupportedError:
        with suppress(OSError):
            _projector_mark(name).unlink()  # so that later starts are quick, and quiet
        raise
    if commit:
        conversions.remove(_hub_projector_conversion(name))
    return path


def hub_projector(text: str, options: HubOptions, insist: bool = False) -> Path | None:
    """The mmproj file beside a repository's GGUF model, or else the conversion of its checkpoint's.

    Converting a vision model leaves a mark. For a converted model without one, only `insist` asks the hub.
    """
    name, quant = parse_repository(text)
    listing = _listings.get((name, quant, options))
    if converted := _hub_conversion(name, quant, options):
        commit = conversions.source_commit(converted)
        if conversions.is_current(target := _hub_projector_conversion(name, commit), options.offline):
            return target
        if not (insist or target.is_file() or _projector_mark(name).exists()):
            return None
        old = target if target.is_file() else None
        return _renewed(old, lambda: _convert_hub_projector(*listing or _listing(name, options, commit)) or old)

    from pyllama.common.hub.choice import choose_projector

    repository, files = listing or _listing(name, options)
    if model := _named_file(repository, files, quant, options):
        chosen = choose_projector(repository.files_beside(model, options.with_projector), model)
        return repository.download(chosen) if chosen else None
    return _convert_hub_projector(repository, files)


def hub_mtp_layer(text: str, options: HubOptions) -> Path | None:
    """The file that holds an MTP layer apart from the repository's model, if there is one."""
    from pyllama.common.hub.choice import choose_mtp_layer

    name, quant = parse_repository(text)
    repository, files = (listing := _listings.get((name, quant, options))) or _listing(name, options)
    if (model := _named_file(repository, files, quant, options)) and listing:
        files = repository.files_beside(model, options.with_projector)
    chosen = choose_mtp_layer(files, model, quant)
    return repository.download(chosen) if chosen else None


def hub_files(
    repo_id: str, patterns: Sequence[str], local_dir: StrPath | None, cache_dir: StrPath | None, hub: HubOptions
) -> Path:
    """The file that the first pattern matches, with its shards and the other patterns' files beside it."""
    if not patterns:
        if local_dir or cache_dir:
            raise ArgumentError("local_dir and cache_dir need a filename")
        return hub_model(repo_id, hub)
    from pyllama.common.hub.repository import Repository  # slow to import

    repository = Repository(repo_id, cache_dir=cache_dir, local_dir=local_dir)
    files = repository.files()
    paths: list[Path] = []
    for pattern in patterns:
        matches = [pattern] if pattern in files else fnmatch.filter(files, pattern)
        if len({shard_names(match)[0] for match in matches}) != 1:
            problem = "Multiple files found" if matches else "No file found"
            raise DownloadError(f"{problem} in {repo_id} for {pattern}; it has: {', '.join(matches or files)}")
        paths.append(repository.download(shard_names(matches[0])[0], hub.must_run and not paths, hub.with_projector))
    return paths[0]


def hub_files_projector(repo_id: str, model: Path, local_dir: StrPath | None, cache_dir: StrPath | None) -> Path | None:
    """The mmproj file beside a model that `hub_files` fetched."""
    from pyllama.common.hub.choice import choose_projector
    from pyllama.common.hub.repository import Repository  # slow to import

    repository = Repository(repo_id, cache_dir=cache_dir, local_dir=local_dir)
    files = repository.files()
    own = max((file for file in files if model.match(file)), key=len, default="")
    name = choose_projector(repository.files_beside(own) if own else files, own)
    return repository.download(name) if name else None


def checkpoint_folder(
    text: str, options: HubOptions, remote: bool = False, for_projector: bool = False
) -> tuple[Path, str]:
    """A folder, or a repository's download; and the model's name."""
    path = Path(text)
    if not remote and path.is_dir():
        return path, path.resolve().name
    if not remote and (path.exists() or path.is_absolute() or text.startswith(".")):
        raise ArgumentError(f"{path} is not a folder")
    name, quant = parse_repository(text)
    if quant:
        raise ArgumentError(f"name the repository without :{quant}, and give the type by itself")
    from pyllama.convert.hf.converter import require_convertible

    repository, files = _listing(name, options)
    folder = repository.download_checkpoint(files, _require_projector if for_projector else require_convertible)
    return folder, name.rpartition("/")[2]


def base_model(text: str, options: HubOptions) -> Path:
    """What an adapter was made for: a GGUF file or a folder as it is, or the folder of a repository's config.json."""
    path = Path(text)
    if path.exists():
        return path
    if path.is_absolute() or text.startswith(".") or text.lower().endswith(".gguf"):
        raise ArgumentError(f"the base model {path} does not exist; name it with --base")
    return _repository(parse_repository(text)[0], options).download("config.json").parent


def model_source(text: str, options: HubOptions) -> "SourceModel":
    """What a file, a folder or a repository of safetensors holds."""
    from pyllama.convert.hf.converter import checkpoint_source, open_source

    is_repository = "/" in text and _REPOSITORY.fullmatch(text) and not text.lower().endswith(".gguf")
    if is_repository and not Path(text).exists():
        return checkpoint_source(*checkpoint_folder(text, options))
    return open_source(Path(text))
