"""Converts a PEFT LoRA adapter, by following the declarations of its base model's architecture."""

import logging
import math
import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.backends.cpu import CpuBackend
from pyllama.backends.cpu.encoder import encode
from pyllama.convert.hf.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pyllama.convert.hf.converter import architecture_keys, folder_architecture
from pyllama.convert.hf.tensor_files import Safetensors
from pyllama.convert.hf.tensors import declared_names
from pyllama.convert.json_files import read_config
from pyllama.convert.output import write_files
from pyllama.convert.quantize import quantization_mix
from pyllama.core.architecture import Architecture
from pyllama.core.layers.standard import require_setting
from pyllama.core.loading.adapter_files import INVOCATION_KEY
from pyllama.core.weights import EXPERT, ByColumns, TensorSpec, transposed
from pyllama.errors import PATTERN_FAULTS, ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType, GgufFile, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.reader import MAX_STRINGS
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor
from pyllama.ggml.types import Floats
from pyllama.models import find_architecture

log = logging.getLogger(__name__)


_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_MORE_THAN_LORA = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "replacing embeddings",
    "lora_bias": "a bias in the adapter",
    "layer_replication": "repeating layers",
    "target_parameters": "adapting bare parameters",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "kasa_config": "KaSA",
    "arrow_config": "routing among adapters",
    "invocation_string": "an invocation that is not given as tokens",
}
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA, OLoRA, LoftQ and others rewrite its weights


def base_architecture(base: Path) -> Architecture:
    """From a GGUF model, or from a folder with a config.json. No weights are read."""
    if not os.path.isdir(base):
        metadata = GgufFile(base).metadata
    else:
        config = read_config(base / "config.json", folder_architecture(base).hf_defaults)
        blanks = [""] * config.count("vocab_size", limit=MAX_STRINGS)
        metadata = Metadata(architecture_keys(base, config) | {"tokenizer.ggml.tokens": blanks})
    return find_architecture(metadata.string("general.architecture"))(metadata)


def _stacked(spec: TensorSpec, factors: dict[int, tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """Experts that the adapter leaves alone get zeros."""
    if len(spec.shape) == 2:
        return factors[0]
    if len({len(a) for a, _ in factors.values()}) > 1:
        raise UnsupportedError(f"the experts of {spec.name} have different ranks; merge the adapter with peft")
    zeros = tuple(map(np.zeros_like, next(iter(factors.values()))))
    a, b = zip(*(factors.get(expert, zeros) for expert in range(spec.shape[0])), strict=True)
    return np.stack(a), np.stack(b)


class PeftAdapter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, read_config(folder / ADAPTER_CONFIG)
        require_setting(self._config, "peft_type", "LORA")
        require_setting(self._config, "bias", "none")
        for key, meaning in _MORE_THAN_LORA.items():
            if self._config.get(key):
                raise UnsupportedError(f"{key} is set, but {meaning} is not supported; merge the adapter with peft")
        require_setting(self._config, "init_lora_weights", *_KEEPS_THE_BASE)
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise ModelFileError(f"{folder} has no {ADAPTER_WEIGHTS}; PyTorch .bin files cannot be read")
        self._tensors = Safetensors([folder / ADAPTER_WEIGHTS])
        self._alpha = self._config.number("lora_alpha", 8.0) or 1.0  # in a GGUF file, 0 would mean no scaling
        self.base_name = self._config.string("base_model_name_or_path", "")

    def own_type(self) -> GgmlType:
        """The type that loses nothing of the weights."""
        types = {self._tensors.stored_type(name) for name in self._tensors.shapes if _FACTOR.fullmatch(name)}
        return types.pop() if len(types) == 1 else GgmlType.F32

    def convert(self, base: Architecture, target: Path, type: GgmlType, name: str) -> None:
        keys: dict[str, Any] = {
            "general.architecture": base.name,
            "general.type": "adapter",
            "general.name": name,
            "adapter.type": "lora",
            "adapter.lora.alpha": self._alpha,
        }
        if tokens := self._config.get("alora_invocation_tokens"):
            if not isinstance(tokens, list) or any(token not in range(base.hparams.n_vocab) for token in tokens):
                raise ModelFileError(f"alora_invocation_tokens must be tokens of the model, but is {tokens!r:.60}")
            keys[INVOCATION_KEY] = np.array(tokens, np.uint32)
        backend, planned = CpuBackend(), []
        for spec, factors in self._changes(base).items():
            for letter, values in zip("ab", _stacked(spec, factors), strict=True):
                tensor = constant(values, name=f"{spec.name}.lora_{letter}")
                own = quantization_mix.fitted(type, values.shape[-1])
                planned.append(
                    PlannedTensor(tensor.name, values.shape, own, partial(encode, backend, tensor, own, None))
                )
        if not planned:
            raise ModelFileError(f"the adapter changes no weight that {base.name} uses")
        write_files(
            {target: PlannedFile(keys, planned)}, [self._folder / ADAPTER_CONFIG, self._folder / ADAPTER_WEIGHTS]
        )

    def _changes(self, base: Architecture) -> dict[TensorSpec, dict[int, tuple[Floats, Floats]]]:
        """The factors for each tensor, by expert. Any other weight counts as expert 0."""
        # A checkpoint's matrix may be split into several.
        places: dict[str, list[tuple[TensorSpec, int]]] = defaultdict(list)
        for spec in base.tensor_specs():
            if spec.origins and spec.role != "vector" and not spec.origins[0].more:
                for expert, name in enumerate(declared_names(spec, spec.origins[0])):
                    places[name].append((spec, expert))
        changes: dict[TensorSpec, dict[int, tuple[Floats, Floats]]] = defaultdict(dict)
        for module, pair in self._modules().items():
            if (declared := base.declared_name(f"{module}.weight")) is None:
                self._require_no_other_sense(base, module, pair)
                log.info("%s is left out, as it is when the model is converted", module)
                continue
            if declared not in places:
                raise UnsupportedError(f"the adapter changes {module}, but {base.name} has no such matrix")
            for spec, expert in places[declared]:
                if len(spec.shape) == 3 and EXPERT not in spec.origins[0].name:
                    raise UnsupportedError(
                        f"the adapter changes {module}, which {base.name} holds as a stack of matrices; "
                        "merge the adapter with peft"
                    )
                changes[spec][expert] = self._factors(module, pair, spec)
        return changes

    def _require_no_other_sense(self, base: Architecture, module: str, pair: dict[str, str]) -> None:
        """No adapter applies to a projector. Training on text alone leaves one factor of each of its layers at zero."""
        if Architecture.declared_name(base, module) is None and all(self._tensors.read(t).any() for t in pair.values()):
            raise UnsupportedError(
                f"the adapter changes {module}, but a GGUF adapter cannot change an image or audio encoder; "
                "merge the adapter with peft"
            )

    def _modules(self) -> dict[str, dict[str, str]]:
        """The names of each module's tensors A and B."""
        modules: dict[str, dict[str, str]] = {}
        for name in self._tensors.shapes:
            if match := _FACTOR.fullmatch(name):
                modules.setdefault(match[1], {})[match[2]] = name
            elif ".base_layer." not in name:  # peft saves a copy of an embedding that it adapts
                raise UnsupportedError(f"the adapter has {name}, which is no LoRA factor; merge the adapter with peft")
        for module, pair in modules.items():
            if len(pair) != 2:
                raise ModelFileError(f"the adapter has only one of the two factors for {module}")
        if not modules:
            raise ModelFileError(f"{self._folder / ADAPTER_WEIGHTS} holds no LoRA factors")
        return modules

    def _factors(self, module: str, pair: dict[str, str], spec: TensorSpec) -> tuple[Floats, Floats]:
        """As a GGUF adapter holds them. That has one alpha, so B takes up any other scaling."""
        a, b = (self._tensors.read(pair[letter]).astype(np.float32) for letter in "AB")
        shape, arrange = spec.origins[0].shape, spec.origins[0].arrange
        outputs, inputs = shape[::-1] if spec.role == "table" or arrange is transposed else shape[-2:]
        rank = a.size // inputs
        if not rank or (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            raise ModelFileError(
                f"the factors of {module} have shapes {a.shape} and {b.shape}, but the base model's maps "
                f"{inputs} to {outputs}: the adapter is another model's"
            )
        divisor = math.sqrt(rank) if self._config.flag("use_rslora", False) else rank
        try:
            with np.errstate(over="raise"):
                b = b * (self._module_alpha(module) / divisor * rank / self._alpha)
        except FloatingPointError:
            raise ModelFileError(f"the factor B of {module}, scaled by its alpha, is not finite in float32") from None
        if isinstance(arrange, ByColumns):
            return arrange(a), b
        return a.T if spec.role == "table" else a, arrange(b) if arrange and arrange is not transposed else b

    def _module_alpha(self, module: str) -> float:
        """A pattern is a regular expression for the last parts of the name."""
        patterns = self._config.get("alpha_pattern", {})
        if not isinstance(patterns, dict):
            raise ModelFileError(f"alpha_pattern must be an object, but is {patterns!r:.60}")
        for pattern in patterns:
            try:
                matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
            except PATTERN_FAULTS as error:
                raise ModelFileError(f"{pattern!r} in alpha_pattern is no regular expression: {error}") from None
            if matches:
                return Metadata(patterns).number(pattern)
        return self._config.number("lora_alpha", 8.0)
