"""The pooling that a sentence-transformers folder puts after its model."""

import os
from pathlib import Path

from pyllama.convert.json_files import parse_json, read_json
from pyllama.core.pooling import Pooling
from pyllama.errors import ModelFileError, UnsupportedError

_MODES = {
    "mean": Pooling.MEAN,
    "mean_tokens": Pooling.MEAN,
    "cls": Pooling.CLS,
    "cls_token": Pooling.CLS,
    "lasttoken": Pooling.LAST,
}
_NEEDS_NOTHING = ("Transformer", "Normalize")  # the model itself, and what callers do to its embeddings


def read_pooling(folder: Path) -> Pooling | None:
    listing = folder / "modules.json"
    modules = parse_json(listing) if listing.is_file() else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelFileError(f"{listing} must hold a list of objects")
    pooling = None
    for module in modules:
        kind = str(module.get("type")).rpartition(".")[2]
        if kind == "Pooling":
            pooling = _mode(folder / Path(str(module.get("path"))).name / "config.json")
        elif kind not in _NEEDS_NOTHING:
            raise UnsupportedError(f"{listing} has a {kind} module, but only Pooling and Normalize are supported")
    return pooling


def _mode(path: Path) -> Pooling:
    if not os.path.isfile(path):
        raise ModelFileError(f"{path} is missing, so the model's pooling is unknown")
    settings = read_json(path)
    switched = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    named = settings.get("pooling_mode") or switched
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise UnsupportedError(f"{path} pools by {mode or 'nothing'}, but only mean, cls or lasttoken is supported")
    return _MODES[mode]
