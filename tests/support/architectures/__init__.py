"""Small seeded models of every architecture, with each feature switched on. Each module here lists some in CASES."""

import importlib
import json
import pkgutil
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from pyllama.convert.hf.converter import convert
from pyllama.convert.quantize.choice import QuantizeOptions
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import Entry, SourceModel
from pyllama.ggml import GgmlType, GgufFile, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models import find_architecture
from tests.support import probes, tiny

TOKENS = tiny.TOKENS[:100]
ROWS = [0, 1, 30, 64, 99]  # of the logits, which are recorded
# So that no rounding sends a token to another expert.
EXACT = {"type_k": GgmlType.F32, "type_v": GgmlType.F32, "n_ctx": 256}
COMPUTED = (".slope_rate", "_decay")  # ends of the names of constants, which a checkpoint may lack
USUAL = {
    "vocab_size": tiny.N_VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
USUAL_KEYS = {
    "vocab_size": tiny.N_VOCAB,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "block_count": 2,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "context_length": 1024,
    "attention.layer_norm_rms_epsilon": 1e-2,
    "rope.freq_base": 500.0,
}


@dataclass(frozen=True)
class Case:
    """`config` is config.json, as published checkpoints have it. A reason turns a check off."""

    config: dict
    edit: Callable[[dict], None] | None = None  # changes the drawn weights
    unlike_llama_cpp: str = ""  # it computes another function, so only its loading of the file is checked
    unlike_converter: dict[str, str] = field(default_factory=dict)  # keys and tensors, by a regular expression
    converter_fails: str = ""  # llama.cpp's cannot write it
    llama_cpp_aborts: str = ""  # on so small a model
    raw_config: bool = False  # it can if it is given config.json as it is, and not as transformers rewrites it
    shapes: dict[str, list[int]] | None = None  # the checkpoint's, if transformers lacks the model

    @property
    def tolerance(self):
        """From the recorded logits. Given `shapes`, they are llama.cpp's, which rounds more than transformers."""
        return 2e-3 if self.shapes else 1e-4


@dataclass(frozen=True)
class FileCase:
    """A model that has no conversion, as transformers lacks it. Its recorded logits are llama.cpp's.

    Its tensors are those that its module declares, so llama.cpp's loader also checks their names and shapes.
    """

    architecture: str
    keys: dict  # without the architecture's prefix, and added to USUAL_KEYS; None removes one
    optional: str = r"output\.weight"  # a regular expression for the optional tensors that it has
    edit: Callable[[dict], None] | None = None  # changes the drawn weights

    tolerance = 2e-3
    unlike_llama_cpp = llama_cpp_aborts = ""


def usual(model_class, model_type, **changes):
    return USUAL | {"architectures": [model_class], "model_type": model_type} | changes


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def layered(prefix, n_layer, shapes):
    """The shapes of a checkpoint's layers, if they are all alike."""
    return {f"{prefix}.{layer}.{name}": shape for layer in range(n_layer) for name, shape in shapes.items()}


def drawn(name, shape):
    """From the name alone. The deviation is near 1/√fan-in, so that every term shows in the logits."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1 and not name.endswith("bias"):
        return values / np.sqrt(shape[-1])
    return values * 0.3 + name.endswith(("weight", "scale", "scalar"))


def write_checkpoint(folder, name, shapes):
    case = CASES[name]
    tensors = {tensor: np.asarray(drawn(tensor, shape), np.float32) for tensor, shape in shapes.items()}
    if case.edit:
        case.edit(tensors)
    tiny.write_checkpoint(folder)  # for its tokenizer
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(case.config))
    return folder


def recording(name):
    return probes.RECORDED / "architectures" / f"{name}.npz"


def recorded(name):
    """What the oracle has: the shapes of a checkpoint's tensors, and some rows of logits."""
    with np.load(recording(name)) as arrays:
        return json.loads(arrays["shapes"].tobytes()), arrays["logits"]


def converted(checkpoint, recipe="F32"):
    target = checkpoint.with_name(f"{checkpoint.name}-{recipe}.gguf")
    convert(checkpoint, target, RECIPES[recipe], checkpoint.name)
    return target


def write_file(folder, name, case, recipe):
    plain = GgufFile(converted(tiny.write_checkpoint(folder / f"{name}-tokenizer")))
    keys = {"general.architecture": case.architecture}
    keys |= {
        key if key.startswith("tokenizer.") else f"{case.architecture}.{key}": value
        for key, value in (USUAL_KEYS | case.keys).items()
        if value is not None
    }
    keys |= {key: value for key, value in plain.typed_keys.items() if key.startswith("tokenizer.")}
    specs = list(find_architecture(case.architecture)(Metadata(keys)).tensor_specs())
    kept = {spec.name: spec for spec in specs if spec.required or re.fullmatch(case.optional, spec.name)}
    tensors = {tensor: drawn(tensor, spec.shape) for tensor, spec in kept.items() if spec.replaced_by not in kept}
    if case.edit:
        case.edit(tensors)
    entries = [Entry(constant(values.astype(np.float32), name=tensor), tensor) for tensor, values in tensors.items()]
    target = folder / f"{name}-{recipe}.gguf"
    Quantization(SourceModel(keys, entries, []), QuantizeOptions(RECIPES[recipe])).write(target)
    return target


def gguf(folder, name, recipe="F32"):
    """Writes a case's file."""
    if isinstance(CASES[name], FileCase):
        return write_file(folder, name, CASES[name], recipe)
    return converted(write_checkpoint(folder / name, name, recorded(name)[0]), recipe)


CASES = {}
for _module in pkgutil.iter_modules(__path__):
    CASES |= importlib.import_module(f"{__name__}.{_module.name}").CASES
CHECKPOINTS = {name: case for name, case in CASES.items() if isinstance(case, Case)}
