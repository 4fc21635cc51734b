"""What a sentence-transformers folder adds to its model: the pooling, and the length of text that it was trained on."""

import os
from pathlib import Path
from typing import Any

from pyllama.convert.json_files import parse_json, read_json
from pyllama.core.pooling import Pooling
from pyllama.errors import ModelFileError, UnsupportedError, file_errors
from pyllama.ggml import Tensor, constant
from pyllama.ggml.gguf.metadata import Metadata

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


def apply_text_settings(folder: Path, keys: dict[str, Any], tensors: list[Tensor]) -> None:
    """Make `max_seq_length` the model's context. Beyond it, a text's vector is far from its authors'."""
    path = min(folder.glob("sentence_*_config.json"), default=None)  # older releases put the model's family in the name
    tokenizer = folder / "tokenizer_config.json"
    settings = read_json(path) if path else {}
    if settings.get("do_lower_case") and not keys.get("tokenizer.ggml.normalizer.lowercase"):
        raise UnsupportedError(f"{path} has do_lower_case, which is not supported for a tokenizer that keeps case")
    name = "max_seq_length"
    if settings.get(name) is None and tokenizer.is_file():  # where newer releases keep it
        path, name, settings = tokenizer, "model_max_length", read_json(tokenizer)
    own, stated = keys["general.architecture"], settings.get(name)
    if stated is None or (isinstance(stated, int | float) and stated >= keys[f"{own}.context_length"]):
        return
    with file_errors(path):
        length = Metadata(settings).count(name)
    # llama.cpp reads the first. The second holds even where a larger n_ctx would find positions.
    keys[f"{own}.context_length"] = keys[f"{own}.max_seq_length"] = length
    for at, tensor in enumerate(tensors):
        if tensor.name == "position_embd.weight":
            tensors[at] = constant(tensor.numpy()[:length], name=tensor.name)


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
