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
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.core.vision.chunk import ImageChunk
from pyllama.runtime.projector import open_projector
from tests.support import architectures, engine, probes, tiny

TEXT = {key: value for key, value in architectures.USUAL.items() if key != "tie_word_embeddings"}
FIRST_ADDED = len(tiny.tokenizer_json()["model"]["vocab"])  # the id of the first of a case's tokens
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
    layout: Callable | None = None  # from a folder, and transformers' tensors and config, to those that are published
    own_projector: str = ""  # the mm_projector_type of one that transformers lacks


def image(width, height):
    """Coloured patches with noise on them, so that a wrong order, scaling or channel shows."""
    rng = np.random.default_rng(width * 1000 + height)
    patches = Image.fromarray(rng.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height), Image.NEAREST)
    return Image.fromarray(np.asarray(patches) + rng.integers(0, 56, (height, width, 3), np.uint8))


def write_checkpoint(folder, name, shapes, *, for_transformers=False):
    case, config = CASES[name], CASES[name].config
    # A convolution's fan-in is all but its first axis.
    flat = {
        tensor: [shape[0], int(np.prod(shape[1:]))] if len(shape) > 3 else shape for tensor, shape in shapes.items()
    }
    tensors = {key: np.float32(architectures.drawn(key, flat[key])).reshape(shapes[key]) for key in shapes}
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


def converted(checkpoint, recipe="F32"):
    """The model's file and the projector's."""
    model, projector = (checkpoint.with_name(f"{start}{checkpoint.name}-{recipe}.gguf") for start in ("", "mmproj-"))
    convert(checkpoint, model, RECIPES[recipe], checkpoint.name)
    convert_projector(checkpoint, projector, RECIPES[recipe], checkpoint.name)
    return model, projector


def files(folder, name, recipe="F32"):
    return converted(write_checkpoint(folder / name, name, recorded(name)[0]), recipe)


def load(model, projector, **params):
    return open_projector(projector, core_model(engine.load(model, **params)))


def embeddings(vision, image):
    return np.concatenate([vision.encode(part) for part in vision.parts(image) if isinstance(part, ImageChunk)])


CASES = {}
for _module in pkgutil.iter_modules(__path__):
    CASES |= importlib.import_module(f"{__name__}.{_module.name}").CASES
