"""The encoder of LLaVA and MobileVLM: CLIP or SigLIP, read out before its last layer."""

from collections.abc import Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from PIL.Image import Image

from pyllama.core.hparams import layer_count
from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import Pixels
from pyllama.core.vision.projector import HfConfigs, Projector
from pyllama.core.vision.scaling import centre_of, padded_to_square, pixels_of, scaled
from pyllama.core.weights import Values, Vector, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape

_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_BASE |= {"image_size": 224}
_DEFAULTS = {
    "clip_vision_model": {**_BASE, "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip_vision_model": {**_BASE, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
_USUAL = "openai/clip-vit-large-patch14-336"
_USUAL_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_USUAL_SIZES |= {"image_size": 336, "patch_size": 14}


def _feature_layers(whole: Metadata, depth: int) -> list[int]:
    """How many layers each state that is used has been through."""
    key = "mm_vision_select_layer" if "mm_vision_select_layer" in whole else "vision_feature_layer"
    given = whole.get(key, -2)
    listed = given if isinstance(given, list) else [given]
    layers = [at % (depth + 1) for at in listed if type(at) is int and -depth - 1 <= at <= depth]
    if len(layers) < max(len(listed), 1) or not layers[-1] or any(a >= b for a, b in pairwise(layers)):
        raise UnsupportedError(f"{key} is {given!r:.60}, but must name some of the {depth} layers, in order")
    return layers


def _squaring(hf: HfConfigs) -> str:
    if "mm_vision_tower" in hf.whole:
        return hf.whole.string("image_aspect_ratio", "square")
    if hf.preprocessor.get("do_pad"):
        return "pad"
    size = hf.preprocessor.get("size")
    return "stretch" if isinstance(size, dict) and size.get("height") else "square"


class ClipProjector(Projector):
    hf_parts = ("vision_model.", "multi_modal_projector.", "mm_projector.", "image_newline")

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.is_clip = "v.class_embd" in shapes if shapes else metadata.flag("clip.vision.has_class_embedding")
        if not self.is_clip:
            self.activation = "gelu"  # SigLIP's, whatever llama.cpp's older converter wrote
        elif self.activation == "gelu":
            self.activation = "gelu_erf"
        # That converter leaves out the last layer and the norm after it. A file with that norm was made for llama.cpp,
        # which always leaves out a layer.
        usual = self.n_layer - ("v.post_ln.weight" in shapes)
        layers = metadata.numbers("clip.vision.feature_layer", np.array([usual])).tolist() or [usual]
        if not all(type(at) is int and 0 <= at <= self.n_layer for at in layers):
            raise ModelFileError(f"clip.vision.feature_layer is {layers!r:.60}, but there are {self.n_layer} layers")
        self.feature_layers = sorted(set(layers))
        self.n_layer, self.n_features = self.feature_layers[-1], self.n_embd * len(self.feature_layers)
        self.squaring = metadata.string("clip.vision.image_aspect_ratio", "pad")

    def squared(self, image: Image) -> Pixels:
        size = self.image_size
        if self.squaring == "square":
            return pixels_of(centre_of(image, size))
        if self.squaring != "stretch":
            image = padded_to_square(
                image, tuple(int(255 * min(max(part, 0), 1) + 1e-4) for part in self.mean.tolist())
            )
        return pixels_of(scaled(image, size, size))

    def encoded(self, g: VisionBuilder) -> Tensor:
        x = self.embedded(g)
        states = [self.norm(x, first) if (first := g.weights.get("v.pre_ln")) else x]
        for w in g.layers(self.n_layer):
            states.append(self.block(g, w, states[-1]))
        if last := g.weights.get("v.post_ln"):
            states[-1] = self.norm(states[-1], last)
        return g.of_patches(reduce(ops.concat, (states[at] for at in self.feature_layers)))

    def tower_weights(self) -> Weights:
        width, hf = self.n_embd, "vision_model.embeddings"
        return super().tower_weights() | {
            "v.class_embd": Values((width,), hf=f"{hf}.class_embedding", hf_suffix="", optional=not self.is_clip),
            "v.position_embd.weight": Values((self.side**2 + self.is_clip, width), hf=f"{hf}.position_embedding"),
            "v.pre_ln": Vector(width, hf="vision_model.pre_layrnorm", bias=True, optional=True),  # CLIP's spelling
            "v.post_ln": Vector(width, bias=True, optional=True),
        }

    def skips(self, tensor: str) -> bool:
        return self.is_past_the_layers(tensor) or super().skips(tensor)

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        return None if not name or self.is_past_the_layers(name) or "post_layernorm" in name else name

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        if not hf.vision and not (tower := hf.whole.string("mm_vision_tower", _USUAL)).endswith(_USUAL.split("/")[1]):
            raise UnsupportedError(f"mm_vision_tower is {tower!r}, whose sizes are not known; add a vision_config")
        require_setting(hf.vision, "model_type", *_DEFAULTS)
        kind = hf.vision.string("model_type", "clip_vision_model")
        is_clip, vision = kind == "clip_vision_model", {**_DEFAULTS[kind], **(hf.vision or _USUAL_SIZES)}
        require_setting(hf.whole, "vision_feature_select_strategy", "default" if is_clip else "full")
        require_setting(hf.whole, "mm_vision_select_feature", "patch")
        layers = _feature_layers(hf.whole, layer_count(Metadata(vision), "num_hidden_layers"))
        colours = {**(_COLOURS if is_clip else {}), **hf.preprocessor}
        return super().keys_from_hf(HfConfigs(hf.whole, Metadata(vision), Metadata(colours))) | {
            "has_llava_projector": True,
            "vision.block_count": layers[-1],
            "vision.feature_layer": np.array(layers, np.int32),
            "vision.has_class_embedding": is_clip,
            "vision.image_aspect_ratio": _squaring(hf),
        }
