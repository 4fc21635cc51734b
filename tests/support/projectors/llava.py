"""LLaVA and its kin. Those with `own_projector` have one that transformers lacks, after its CLIP."""

import json
import re
from functools import partial

from tests.support.projectors import COLOURS, FIRST_ADDED, TEXT, Case
from tests.support.projectors.idefics3 import SIGLIP

_TEXT = TEXT | {"model_type": "llama", "vocab_size": TEXT["vocab_size"] + 1}
_CLIP = SIGLIP | {"model_type": "clip_vision_model", "num_hidden_layers": 3, "hidden_act": "quick_gelu"}
_CANVASES = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
_NEXT = {"architectures": ["LlavaNextForConditionalGeneration"], "model_type": "llava_next"}


def _case(eye=(), outer=(), preprocessor=(), size=(131, 60), **more):
    eye = _CLIP | dict(eye)
    side = eye["image_size"]
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    config |= {"image_token_index": FIRST_ADDED, "text_config": _TEXT, "vision_config": eye}
    usual = {"image_processor_type": "LlavaImageProcessor", "size": {"shortest_edge": side}, "crop_size": side}
    usual = {"plain_size": (side, side), "preprocessor": COLOURS | usual | dict(preprocessor)}
    fails = "LLaVA has an older converter of its own"
    return Case(config | dict(outer), size=size, tokens=("<image>",), converter_fails=fails, **usual | more)


def _next(canvases, outer=(), preprocessor=(), **more):
    grids = {"image_grid_pinpoints": canvases}
    preprocessor = grids | {"image_processor_type": "LlavaNextImageProcessor"} | dict(preprocessor)
    return _case(outer=_NEXT | grids | dict(outer), preprocessor=preprocessor, plain_size=(64, 32), **more)


def _as_the_authors(folder, tensors, config, model_class="LlavaLlamaForCausalLM", model_type="llava", **keys):
    """The language model, with more tensors and keys. The encoder's settings are in a folder, as Yi-VL has them."""
    if any("mm_projector" in name for name in tensors):
        tensors = {name: values for name, values in tensors.items() if "multi_modal" not in name}
    for pattern, own in {
        r"^language_model\.": "",
        r"^vision_tower\.(vision_model\.)?": "model.vision_tower.vision_tower.vision_model.",
        r"^image_newline": "model.image_newline",
        r"^multi_modal_projector\.linear_1": "model.mm_projector.0",
        r"^multi_modal_projector\.linear_2": "model.mm_projector.2",
    }.items():
        tensors = {re.sub(pattern, own, name): values for name, values in tensors.items()}
    (folder / "vit").mkdir(exist_ok=True)
    (folder / "vit" / "config.json").write_text(json.dumps(config["vision_config"]))
    (folder / "preprocessor_config.json").replace(folder / "vit" / "preprocessor_config.json")
    own = {"architectures": [model_class], "model_type": model_type, "mm_vision_tower": "./vit"}
    return tensors, config["text_config"] | own | {"mm_vision_select_layer": -2, "image_aspect_ratio": "pad"} | keys


def _with_own(projector, eye, **names):
    layout = partial(_as_the_authors, mm_projector_type=projector, **names)
    return _case(eye, preprocessor={"do_pad": True}, own_projector=projector, layout=layout)


_MOBILE = {"model_class": "MobileLlamaForCausalLM", "model_type": "mobilevlm"}
_24_PATCHES = {"image_size": 48, "patch_size": 2, "layer_norm_eps": 1e-5}  # llama.cpp takes no other number
_ANYRES = {"image_aspect_ratio": "anyres", "mm_patch_merge_type": "spatial_unpad", "image_grid_pinpoints": _CANVASES}
_SIGLIP = {"model_type": "siglip_vision_model", "hidden_act": "gelu_pytorch_tanh"}
_STRETCHED = {"size": {"height": 32, "width": 32}}

CASES = {
    "llava": _case(),
    "llava-padded": _case(preprocessor={"do_pad": True}, layout=_as_the_authors),
    "llava-siglip": _case(
        _SIGLIP | {"image_size": 34},  # as with 384 and 14, patches do not fill it
        {"vision_feature_select_strategy": "full", "vision_feature_layer": -1},
        {"image_processor_type": "SiglipImageProcessor", "size": {"height": 34, "width": 34}},
        unlike_llama_cpp="it takes only whole patches",
    ),
    "llava-next": _next(_CANVASES, size=(100, 70)),
    "llava-next-authors": _next([pair[::-1] for pair in _CANVASES], layout=partial(_as_the_authors, **_ANYRES)),
    "llava-next-layers": _next(  # as Granite Vision
        _CANVASES,
        {"vision_feature_select_strategy": "full", "vision_feature_layer": [0, -3, -1]},
        _STRETCHED,
        eye=_SIGLIP,
    ),
    "yi-vl": _with_own("mlp2x_gelu_Norm", {"hidden_act": "gelu", "layer_norm_eps": 1e-5}),
    "mobilevlm": _with_own("ldpnet", _24_PATCHES, **_MOBILE),
    "mobilevlm2": _with_own("ldpnetv2", _24_PATCHES, **_MOBILE),
}
