"""What a sentence-transformers folder adds to its model: pooling, Dense modules, and the length of its texts."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.convert.hf.checkpoint_files import MODULE_WEIGHTS
from pyllama.convert.hf.tensor_files import Safetensors
from pyllama.convert.json_files import parse_json, read_json
from pyllama.core.dense_modules import ACTIVATIONS, FIRST_MATRIX, NORMALIZE, STEPS_KEY
from pyllama.core.hparams import require_setting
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
_OF_TOKENS = "token_embeddings"


@dataclass
class Modules:
    """Those that follow the model. `steps` and `tensors` are as `DenseModules` reads them."""

    pooling: Pooling | None = None
    steps: list[str] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)

    @property
    def embeds(self) -> bool:
        return bool(self.pooling or self.tensors)

    @property
    def _matrices(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if len(tensor.shape) == 2]

    def dense_keys(self, arch: str) -> dict[str, Any]:
        """Without a Dense module, callers do the normalizing, as they do for llama.cpp's files."""
        keys: dict[str, Any] = {}
        for matrix in self._matrices:
            name, (rows, columns) = matrix.name.removesuffix(".weight"), matrix.shape
            keys |= {f"{name}_feat_in": columns, f"{name}_feat_out": rows, STEPS_KEY: self.steps}
            keys["embedding_length_out"] = rows  # by which llama.cpp sizes its results
        return {f"{arch}.{key}": value for key, value in keys.items()}

    def require_width(self, width: int) -> None:
        for matrix in self._matrices:
            if matrix.shape[1] != width:
                raise ModelFileError(f"a Dense module takes {matrix.shape[1]} features, but is given {width}")
            width = matrix.shape[0]

    def add_dense(self, folder: Path) -> None:
        config, weights = folder / "config.json", folder / MODULE_WEIGHTS
        for path in (config, weights):
            if not os.path.isfile(path):
                raise ModelFileError(f"{path} is missing, which a Dense module needs; .bin files cannot be read")
        settings, file = Metadata(read_json(config)), Safetensors([weights])
        with file_errors(config):
            require_setting(settings, "use_residual", False)
            activation = settings.string("activation_function", "Tanh").rpartition(".")[2].lower()
            if activation not in ("identity", *ACTIVATIONS):
                raise UnsupportedError(f"a Dense module's activation_function cannot be {activation}")
            shape = settings.count("out_features"), settings.count("in_features")
            expected = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if settings.flag("bias", True) else {})
        if file.shapes != expected:
            raise ModelFileError(f"{weights} holds {file.shapes!r:.200}, but {config.name} means {expected}")
        name = f"dense_{FIRST_MATRIX + len(self._matrices)}"
        for own in expected:
            file.stored_type(own)  # which refuses all but floats
            self.tensors.append(constant(file.read(own).astype(np.float32), name=own.replace("linear", name)))
        self.steps += [name] if activation == "identity" else [name, activation]


def read_modules(folder: Path) -> Modules:
    listing, found = folder / "modules.json", Modules()
    modules = parse_json(listing) if listing.is_file() else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelFileError(f"{listing} must hold a list of objects")
    for module in modules:
        kind, own = str(module.get("type")).rpartition(".")[2], folder / Path(str(module.get("path"))).name
        if kind == "Pooling":
            if not all(step.startswith("dense_") for step in found.steps):  # only matrices can wait until after it
                raise UnsupportedError(f"{listing} has an activation or a Normalize module ahead of its pooling")
            found.pooling = _mode(own / "config.json")
        elif kind in ("Dense", "Normalize"):
            is_of_tokens = own.is_dir() and read_json(own / "config.json").get("module_input_name") == _OF_TOKENS
            if found.pooling and is_of_tokens:
                raise UnsupportedError(f"{listing} has a {kind} module for {_OF_TOKENS} after its pooling")
            if kind == "Dense":
                found.add_dense(own)
            else:
                found.steps.append(NORMALIZE)
        elif kind != "Transformer":
            raise UnsupportedError(
                f"{listing} has a {kind} module, but only Pooling, Dense and Normalize are supported"
            )
    return found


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
