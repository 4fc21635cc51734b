"""Records shapes and logits for the small models: those that are named as arguments, or else all.

They are transformers'. Where it lacks a model, the logits are llama.cpp's, on its own converter's file if there is one.
"""

import json
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open

from tests.conformance import oracles
from tests.conformance.converter import llama_cpp_converter
from tests.support import architectures
from tests.support.architectures import CASES, CHECKPOINTS, EXACT, ROWS, TOKENS


def _model_class(name):
    """A checkpoint that came with its own code may name another class than transformers has for it."""
    config = CASES[name].config
    named = getattr(transformers, config["architectures"][0], None)
    return named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]


def checkpoint_shapes(name):
    """As transformers saves the model."""
    if CASES[name].shapes:
        return CASES[name].shapes
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CASES[name].config))
        _model_class(name)(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            return {tensor: file.get_slice(tensor).get_shape() for tensor in sorted(file.keys())}


def transformers_logits(name, folder, tokens=TOKENS):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if not hasattr(transformers, CASES[name].config["architectures"][0]):  # its class may be another model's
        options["config"] = transformers.AutoConfig.from_pretrained(folder)
    model, loading = _model_class(name).from_pretrained(folder, **options)
    assert not [key for key in loading["missing_keys"] if not key.endswith(architectures.COMPUTED)]
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].numpy()


def llama_cpp_logits(path):
    return oracles.llama_cpp_logits(path, TOKENS, n_threads=1, n_threads_batch=1, **EXACT)


def _expected_logits(name, checkpoint, converter):
    if not CASES[name].shapes:
        return transformers_logits(name, checkpoint)
    ours = architectures.converted(checkpoint)
    return llama_cpp_logits(ours if CASES[name].converter_fails else converter()(checkpoint, ours))


def main(names=CASES):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        converter = cache(lambda: stack.enter_context(llama_cpp_converter()))
        for name in names:
            if name in CHECKPOINTS:
                shapes = checkpoint_shapes(name)
                logits = _expected_logits(name, architectures.write_checkpoint(folder / name, name, shapes), converter)
            else:
                shapes, logits = {}, llama_cpp_logits(architectures.gguf(folder, name))
            text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
            np.savez_compressed(architectures.recording(name), shapes=text, logits=logits[ROWS])


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
