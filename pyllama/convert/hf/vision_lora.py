"""Merges the LoRA adapter that a checkpoint has for prompts with images, as Phi-4-multimodal does, into its weights."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pyllama.convert.hf.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, VISION_ADAPTER
from pyllama.convert.hf.tensor_files import Safetensors
from pyllama.convert.json_files import read_json
from pyllama.core.layers.classic import section
from pyllama.errors import ModelFileError
from pyllama.ggml import GgmlType
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape

log = logging.getLogger(__name__)

_FIRST_FACTOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_A(?:\.vision)?\.weight")


@dataclass(frozen=True)
class Merged:
    """A matrix with its change, computed a few rows at a time."""

    shape: Shape
    weights: Safetensors
    base: str
    factors: Safetensors
    first: str
    scale: float
    type = GgmlType.F32
    native = None

    def read(self, rows: slice) -> Array:
        a, b = self.factors.read(self.first), self.factors.read(self.first.replace("lora_A", "lora_B"), rows)
        change = self.scale * b.astype(np.float32) @ a.astype(np.float32)
        return np.asarray(self.weights.read(self.base, rows).astype(np.float32) + change)


def merged_weights(folder: Path, config: Metadata, files: list[Path]) -> dict[str, Merged]:
    """By name, the matrices that the adapter changes."""
    weights = factors = Safetensors(files)
    settings = section(config, "vision_lora")
    if not settings and not (folder / VISION_ADAPTER).is_dir():
        log.warning(
            "%s has no folder %s, so its weights must already have that adapter to read images", folder, VISION_ADAPTER
        )
    elif not settings:
        factors = Safetensors([folder / VISION_ADAPTER / ADAPTER_WEIGHTS])
        settings = Metadata(read_json(folder / VISION_ADAPTER / ADAPTER_CONFIG))
    merged = {}
    for found in filter(None, map(_FIRST_FACTOR.fullmatch, factors.shapes)):
        name, first = f"{found[1]}.weight", found[0]
        base = name if name in weights.shapes else f"{found[1]}.base_layer.weight"
        shape, a = weights.shapes.get(base, ()), factors.shapes[first]
        b = factors.shapes.get(first.replace("lora_A", "lora_B"), ())
        if not len(shape) == len(a) == len(b) == 2 or (b[0], a[1], b[1]) != (*shape, a[0]):
            raise ModelFileError(f"the vision adapter's {first} does not fit its other factor and its matrix")
        merged[name] = Merged(shape, weights, base, factors, first, settings.number("lora_alpha") / a[0])
    return merged
