"""One module for each architecture. A module's name, which is its GGUF name, is its only registration."""

import importlib
import pkgutil

from pyllama.core.architecture import Architecture
from pyllama.errors import UnsupportedError


def _module_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]


def _defined_in(module_name: str) -> type[Architecture]:
    module = importlib.import_module(f"{__name__}.{module_name}")
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Architecture))
    return next(found for found in classes if found.__module__ == module.__name__)


def all_architectures() -> list[type[Architecture]]:
    return [_defined_in(name) for name in _module_names()]


def find_architecture(name: str) -> type[Architecture]:
    module_name = name.replace("-", "_")
    if module_name in _module_names() and (found := _defined_in(module_name)).name == name:
        return found
    known = ", ".join(architecture.name for architecture in all_architectures())
    raise UnsupportedError(f"the architecture {name!r} is not supported; those that are: {known}")


def find_hf_architecture(class_name: str) -> type[Architecture]:
    by_class = {hf_class: found for found in all_architectures() for hf_class in found.hf_classes}
    if class_name not in by_class:
        raise UnsupportedError(
            f"the model class {class_name!r} is not supported; those that are: {', '.join(by_class)}"
        )
    return by_class[class_name]
