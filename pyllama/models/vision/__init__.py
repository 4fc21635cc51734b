"""One module for each family of projectors. Defining a subclass of `Projector` with a name is its only registration."""

import importlib
import pkgutil

from pyllama.core.vision.projector import Projector
from pyllama.errors import UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata


def all_projectors() -> list[type[Projector]]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return list(dict.fromkeys(kind for kind in classes if issubclass(kind, Projector) and "name" in vars(kind)))


def find_projector(name: str) -> type[Projector]:
    by_name = {kind.name: kind for kind in all_projectors()}
    if name not in by_name:
        raise UnsupportedError(f"the projector {name!r} is not supported; those that are: {', '.join(by_name)}")
    return by_name[name]


def find_hf_projector(config: Metadata) -> type[Projector] | None:
    """For a checkpoint's config.json."""
    classes = config.get("architectures")
    named = classes[0] if isinstance(classes, list) and classes else None
    return next(
        (kind for kind in all_projectors() if named in vars(kind).get("hf_classes", ()) and kind.takes(config)), None
    )
