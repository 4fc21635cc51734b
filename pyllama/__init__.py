"""pyllama runs GGUF language models. The flat `llama_*` API and the `Llama` class are here, and load on first use.

Imports are much of a warm start. Python 3.11 takes 0.7 ms to define a frozen dataclass, so plain records on that
path are `NamedTuple`s.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

PREFIXES = ("llama_", "mtmd_", "ggml_")  # of the flat API's names, in either case


def _public_names() -> dict[str, Any]:
    names: dict[str, Any] = importlib.import_module("pyllama.api").public_names()
    return names


def _classes() -> dict[str, Any]:
    module = importlib.import_module("pyllama.common.llama")
    return {name: value for name, value in vars(module).items() if name[0].isupper()}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_public_names(), *_classes()]
    if name.lower().startswith(PREFIXES) or name.endswith("Error"):
        globals().update(_public_names())
    elif name[:1].isupper():
        globals().update(_classes())
    if name in globals():
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_public_names(), *_classes()})
