"""Small seeded models that see, with each feature switched on. Each module here lists some in CASES."""

import importlib
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from pyllama.api.model import core_model
from pyllama.convert.hf.converter import convert
from pyllama.convert.hf.projector import convert_projector
from pyllama.convert.quantize.choice import QuantizeOptions
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import Entry, SourceModel
from pyllama.core.vision.chunk import ImageChunk
from pyllama.ggml import constant
from pyllama.runtime.projector import open_projector
from tests.support import architectures, engine, probes, tiny

TEXT = {key: value for key, value in architectures.USUAL.items() if key != "tie_word_embeddings"}
FIRST_ADDED = len(tiny.tokenizer_json()["model"]["vocab"])  # the id of the first of a case's tokens
LLAMA = architectures.USUAL | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


@dataclass(frozen=True)
class Case:
    config: dict
    preprocessor: dict  # preprocessor_config.json
    size: tuple[int, int]  # of the image that is compared with transformers
    plain_size: tuple[int, int]  # of one that needs no scaling, which is compared with llama.cpp
    tokens: tuple[str, ...] = ()  # special ones that its prompts need, in place of the vocabulary's last
    edit: Callable[[dict], None] | None = None  # changes the drawn weights
    unlike_converter: dict[str, str] = field(default_factory=dict)  # keys and tensors, by a regular expression
    unlike_llama_cpp: str = ""  # why it computes something else, so that only its loading of the file is checked
    converter_fails: str = ""  # why llama.cpp's cannot write it
    llama_cpp_lacks: bool = False  # it cannot even load the files
    layout: Callable | None = None  # from a folder, and transformers' tensors and config, to those that are published
    own_projector: str = ""  # the mm_projector_type of one that transformers lacks
    own_shapes: dict = field(default_factory=dict)  # of an encoder that transformers cannot run, and llama.cpp does
    own_keys: dict = field(default_factory=dict)  # of its file, if it is not converted. The shapes are then a file's.
    marks: tuple[int, ...] = ()  # the rows of the plain image's embeddings that llama.cpp has as tokens

    @property
    def limit(self):
        """On the error from the recording. llama.cpp rounds more than transformers does."""
        return 2e-3 if self.own_shapes else 1e-3


def siglip_keys(kind, **more):
    """Those of a file with a small SigLIP."""
    vision = {"embedding_length": 64, "feed_forward_length": 96, "block_count": 2, "attention.head_count": 4}
    vision |= {"image_size": 32, "patch_size": 4, "projection_dim": 64, "attention.layer_norm_epsilon": 1e-2}
    vision |= {key: np.float32(values) for key, values in COLOURS.items()} | more
    return {"clip.projector_type": kind, "clip.use_gelu": True} | {f"clip.vision.{key}": vision[key] for key in vision}


def siglip_shapes(n_positions):
    layer = {"ln1": (64,), "ln2": (64,), "ffn_up": (96, 64), "ffn_down": (64, 96)}
    layer |= {f"attn_{part}": (64, 64) for part in ("q", "k", "v", "out")}
    weights = {f"v.blk.{at}.{name}": shape for at in (0, 1) for name, shape in layer.items()}
    shapes = {"v.position_embd.weight": (n_positions, 64)}
    for name, shape in (weights | {"v.patch_embd": (64, 3, 4, 4)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def image(width, height):
    """Coloured patches with noise on them, so that a wrong order, scaling or channel shows."""
    rng = np.random.default_rng(width * 1000 + height)
    patches = Image.fromarray(rng.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height), Image.NEAREST)
    return Image.fromarray(np.asarray(patches) + rng.integers(0, 56, (height, width, 3), np.uint8))


def _drawn(shapes):
    # A convolution's fan-in is all but its first axis.
    flat = {
        tensor: [shape[0], int(np.prod(shape[1:]))] if len(shape) > 3 else shape for tensor, shape in shapes.items()
    }
    return {key: np.array(architectures.drawn(key, flat[key]), np.float32).reshape(shapes[key]) for key in shapes}


def write_checkpoint(folder, name, shapes, *, for_transformers=False):
    case, config = CASES[name], CASES[name].config
    tensors = _drawn(shapes if case.own_keys else shapes | case.own_shapes)
    if case.edit:
        case.edit(tensors)
    tiny.write_checkpoint(folder)  # for its tokenizer
    _add_tokens(folder / "tokenizer.json", case.tokens)
    (folder / "preprocessor_config.json").write_text(json.dumps(case.preprocessor))
    if case.layout and not for_transformers:
        tensors, config = case.layout(folder, tensors, config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _add_tokens(path, tokens):
    content = json.loads(path.read_text(encoding="utf-8"))
    first = len(content["model"]["vocab"])
    added = [content["added_tokens"][0] | {"id": first + at, "content": text} for at, text in enumerate(tokens)]
    path.write_text(json.dumps(content | {"added_tokens": content["added_tokens"] + added}), encoding="utf-8")


def recording(name):
    return probes.RECORDED / "projectors" / f"{name}.npz"


def recorded(name):
    """What the oracle has: the shapes of a checkpoint's tensors, and the embeddings of the case's image."""
    with np.load(recording(name)) as arrays:
        return json.loads(arrays["shapes"].tobytes()), arrays["embeddings"]


def _write_projector(target, case, recipe):
    keys = {"general.architecture": "clip", "clip.has_vision_encoder": True} | case.own_keys
    tensors = [constant(values, name=name) for name, values in _drawn(case.own_shapes).items()]
    source = SourceModel(keys, [Entry(tensor, tensor.name, is_original=True) for tensor in tensors], [])
    Quantization(source, QuantizeOptions(RECIPES[recipe], pure=True)).write(target)


def converted(checkpoint, recipe="F32", case=None):
    """The model's file and the projector's."""
    model, projector = (checkpoint.with_name(f"{start}{checkpoint.name}-{recipe}.gguf") for start in ("", "mmproj-"))
    convert(checkpoint, model, RECIPES[recipe], checkpoint.name)
    if case and case.own_keys:
        _write_projector(projector, case, recipe)
    else:
        convert_projector(checkpoint, projector, RECIPES[recipe], checkpoint.name)
    return model, projector


def files(folder, name, recipe="F32"):
    return converted(write_checkpoint(folder / name, name, recorded(name)[0]), recipe, CASES[name])


def load(model, projector, **params):
    return open_projector(projector, core_model(engine.load(model, **params)))


def embeddings(vision, image):
    return np.concatenate([vision.encode(part) for part in vision.parts(image) if isinstance(part, ImageChunk)])


CASES = {}
for _module in pkgutil.iter_modules(__path__):
    CASES |= importlib.import_module(f"{__name__}.{_module.name}").CASES
