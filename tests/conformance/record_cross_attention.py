"""Records transformers' logits for Llama 3.2 Vision, from pixels and with its processor's masks."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers.models.mllama import processing_mllama

from tests.conformance.record_projectors import image_processor, transformers_model
from tests.support import projectors
from tests.support.cross_attention import COLUMNS, PROMPTS, RECORDING


def _logits(folder, prompt):
    model = transformers_model("mllama", folder)
    mark = model.config.image_token_index
    tokens = [token for part in prompt for token in (part if isinstance(part, list) else [mark])]
    inputs = image_processor(folder)([[part for part in prompt if not isinstance(part, list)]], return_tensors="pt")
    spans, tiles = processing_mllama.get_cross_attention_token_mask(tokens, mark), inputs.pop("num_tiles")
    mask = torch.tensor(processing_mllama.convert_sparse_cross_attention_mask_to_dense([spans], tiles, 4, len(tokens)))
    # The model lets a token that its processor masks wholly attend to every image, even to those that come later.
    has_image = mask.flatten(2).any(2, keepdim=True)
    for layer in model.config.text_config.cross_attention_layers:
        attention = model.model.language_model.layers[layer].cross_attn
        attention.o_proj.register_forward_hook(lambda _module, _inputs, result: result * has_image)
    return model(input_ids=torch.tensor([tokens]), cross_attention_mask=mask, **inputs).logits[0, :, :COLUMNS].numpy()


def main():
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = projectors.write_checkpoint(Path(scratch, "mllama"), "mllama", projectors.recorded("mllama")[0])
        np.savez_compressed(RECORDING, **{name: _logits(folder, prompt) for name, prompt in PROMPTS.items()})


if __name__ == "__main__":
    main()
