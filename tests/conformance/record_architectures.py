"""Records transformers' shapes and logits for the small models: those that are named as arguments, or else all."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open

from tests.support import architectures
from tests.support.architectures import CASES, ROWS, TOKENS


def _model_class(name):
    return getattr(transformers, CASES[name].config["architectures"][0])


def checkpoint_shapes(name):
    """As transformers saves the model."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CASES[name].config))
        _model_class(name)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            return {tensor: file.get_slice(tensor).get_shape() for tensor in sorted(file.keys())}


def transformers_logits(name, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = _model_class(name).from_pretrained(folder, **options)
    assert not loading["missing_keys"]
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def main(names=CASES):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            shapes = checkpoint_shapes(name)
            logits = transformers_logits(name, architectures.write_checkpoint(Path(folder), name, shapes))
        text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
        np.savez_compressed(architectures.recording(name), shapes=text, logits=logits[ROWS])


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
