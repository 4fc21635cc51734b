"""One module for each architecture. A module's name, which is its GGUF name, is its only registration.

Another package adds one through an entry point of that name, in the group `pyllama.architectures`.
"""

import importlib
import pkgutil
import re
from importlib.util import find_spec
from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.errors import UnsupportedError


def _is_module(name: str) -> bool:
    """Listing them all would add to every start."""
    spec = find_spec(f"{__name__}.{name}") if re.fullmatch("[a-z][a-z0-9_]{0,99}", name) else None
    return spec is not None and spec.submodule_search_locations is None


def _defined_in(module_name: str) -> type[Architecture]:
    module = importlib.import_module(f"{__name__}.{module_name}")
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Architecture))
    return next(found for found in classes if found.__module__ == module.__name__)


def _entry_points() -> Any:
    from importlib.metadata import entry_points  # slow to import, and to search

    return entry_points(group="pyllama.architectures")


def _added_by(entry: Any) -> type[Architecture]:
    try:
        found = entry.load()
    except Exception as error:
        raise UnsupportedError(
            f"the architecture {entry.name!r} cannot be loaded from {entry.value}: {error!r}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Architecture) and getattr(found, "name", None) == entry.name):
        raise UnsupportedError(f"{entry.value} is not an Architecture whose name is {entry.name!r}")
    return found


def _unsupported(kind: str, name: str) -> UnsupportedError:
    added = ", ".join(sorted(_entry_points().names))
    others = f", and other packages add {added}" if added else ""
    return UnsupportedError(f"the {kind} {name!r:.100} is not supported; docs/models.md lists those that are{others}")


def all_architectures() -> list[type[Architecture]]:
    """Those that come with pyllama."""
    return [_defined_in(name) for _, name, is_package in pkgutil.iter_modules(__path__) if not is_package]


def find_architecture(name: str) -> type[Architecture]:
    module_name = name.replace("-", "_")
    if _is_module(module_name) and (found := _defined_in(module_name)).name == name:
        return found
    for entry in _entry_points().select(name=name):
        return _added_by(entry)
    raise _unsupported("architecture", name)


def find_hf_architecture(class_name: str) -> type[Architecture]:
    by_class = {hf_class: found for found in all_architectures() for hf_class in vars(found).get("hf_classes", ())}
    if class_name not in by_class:
        by_class |= {name: found for found in map(_added_by, _entry_points()) for name in found.hf_classes}
    if class_name not in by_class:
        raise _unsupported("model class", class_name)
    return by_class[class_name]
