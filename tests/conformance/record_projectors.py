"""Records shapes and transformers' embeddings for the small models that see: those named as arguments, or else all."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open

from tests.support import projectors
from tests.support.projectors import CASES


def model_class(name):
    return getattr(transformers, CASES[name].config["architectures"][0])


def checkpoint_shapes(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CASES[name].config))
        model_class(name)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            return {tensor: file.get_slice(tensor).get_shape() for tensor in sorted(file.keys())}


def transformers_model(name, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = model_class(name).from_pretrained(folder, **options)
    assert not loading["missing_keys"]
    return model


def image_processor(folder):
    """The one that scales with Pillow."""
    kind = json.loads(Path(folder, "preprocessor_config.json").read_text())["image_processor_type"]
    return getattr(transformers, f"{kind.removesuffix('Fast')}Pil").from_pretrained(folder)


def transformers_embeddings(name, folder, image):
    """From the picture itself, so that scaling and cutting are compared too."""
    inputs = image_processor(folder)([image], return_tensors="pt")
    with torch.no_grad():
        found = transformers_model(name, folder).model.get_image_features(**inputs)
    columns = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
    return np.hstack([torch.cat([part.reshape(-1, part.shape[-1]) for part in own]).numpy() for own in columns])


def main(names=CASES):
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            shapes = checkpoint_shapes(name)
            folder = projectors.write_checkpoint(Path(scratch, name), name, shapes)
            embeddings = transformers_embeddings(name, folder, projectors.picture(*CASES[name].size))
            text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
            np.savez_compressed(projectors.recording(name), shapes=text, embeddings=embeddings)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
