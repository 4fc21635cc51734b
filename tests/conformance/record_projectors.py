"""Records shapes and transformers' embeddings for the small models that see: those named as arguments, or else all."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from tests.conformance import torch_projectors
from tests.support import projectors
from tests.support.projectors import CASES

_OWN = "model.mm_projector."


def model_class(name):
    return getattr(transformers, CASES[name].config["architectures"][0])


def own_projector(name):
    config = CASES[name].config
    widths = (config[part]["hidden_size"] for part in ("vision_config", "text_config"))
    return torch_projectors.projector(CASES[name].own_projector, *widths)


def checkpoint_shapes(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CASES[name].config))
        model_class(name)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            shapes = {tensor: file.get_slice(tensor).get_shape() for tensor in sorted(file.keys())}
    own = own_projector(name).state_dict() if CASES[name].own_projector else {}
    return shapes | {_OWN + tensor: list(values.shape) for tensor, values in own.items()}


def transformers_model(name, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = model_class(name).from_pretrained(folder, **options)
    assert not loading["missing_keys"]
    if CASES[name].own_projector:
        model.model.multi_modal_projector = own = own_projector(name)
        tensors = load_file(Path(folder, "model.safetensors"))
        own.load_state_dict({key.removeprefix(_OWN): tensors[key] for key in tensors if key.startswith(_OWN)})
    return model


def image_processor(folder):
    """The one that scales with Pillow."""
    kind = json.loads(Path(folder, "preprocessor_config.json").read_text())["image_processor_type"]
    return getattr(transformers, f"{kind.removesuffix('Fast')}Pil").from_pretrained(folder)


def _with_breaks(model, rows, size):
    """Pixtral's, which transformers has as tokens."""
    side = model.config.vision_config.patch_size * getattr(model.config, "spatial_merge_size", 1)
    end = model.get_input_embeddings().weight[projectors.FIRST_ADDED + 1][None].detach().numpy()
    return np.concatenate([part for row in np.split(rows, int(size[0]) // side) for part in (row, end)][:-1])


def transformers_embeddings(name, folder, image):
    """From the image itself, so that scaling and cutting are compared too."""
    inputs = image_processor(folder)([image], return_tensors="pt")
    model, given = transformers_model(name, folder), {key: inputs[key] for key in inputs if not key.startswith("num_")}
    with torch.no_grad():
        found = model.model.get_image_features(**given)
    columns = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
    rows = np.hstack([torch.cat([part.reshape(-1, part.shape[-1]) for part in own]).numpy() for own in columns])
    return _with_breaks(model, rows, inputs["image_sizes"][0]) if "[IMG_BREAK]" in CASES[name].tokens else rows


def main(names=CASES):
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            shapes = checkpoint_shapes(name)
            folder = projectors.write_checkpoint(Path(scratch, name), name, shapes, for_transformers=True)
            embeddings = transformers_embeddings(name, folder, projectors.image(*CASES[name].size))
            text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
            np.savez_compressed(projectors.recording(name), shapes=text, embeddings=embeddings)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
