"""pyllama runs GGUF language models. The flat `llama_*` API is available here, and loads on first use."""

import importlib
from typing import Any

__version__ = "0.1.0"


def _public_names() -> dict[str, Any]:
    names: dict[str, Any] = importlib.import_module("pyllama.api").public_names()
    return names


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_public_names())
    if name.lower().startswith(("llama_", "ggml_")) or name.endswith("Error"):
        globals().update(_public_names())
        if name in globals():
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_public_names()})
