"""Records transformers' logits for prompts with two pictures."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.conformance.record_projectors import image_processor, transformers_model
from tests.support import projectors, sight


def _wanted(logits, is_picture):
    """The rows of the texts, and each picture's last."""
    return logits[0].numpy()[~(is_picture & np.roll(is_picture, -1))]


def qwen_logits(name, folder):
    checkpoint = projectors.write_checkpoint(folder / name, name, projectors.recorded(name)[0])
    model, inputs = (
        transformers_model(name, checkpoint),
        image_processor(checkpoint)(sight.pictures(name), return_tensors="pt"),
    )
    config, tokens = model.config, list(sight.TEXTS[0])
    for grid, text in zip(inputs["image_grid_thw"], sight.TEXTS[1:], strict=True):
        pads = [config.image_token_id] * (int(grid.prod()) // 4)
        tokens += [config.vision_start_token_id, *pads, config.vision_end_token_id, *text]
    ids = torch.tensor([tokens])
    is_picture = ids == config.image_token_id
    return _wanted(model(input_ids=ids, mm_token_type_ids=is_picture.int(), **inputs).logits, is_picture[0].numpy())


def gemma_logits(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.Gemma3ForConditionalGeneration.from_pretrained(sight.gemma_checkpoint(folder), **options)
    rows, kinds = [], []
    for part in sight.gemma_prompt():
        is_picture = isinstance(part, sight.Seen)
        rows.append(torch.tensor(part.embeddings) if is_picture else model.get_input_embeddings()(torch.tensor(part)))
        kinds += [is_picture] * len(rows[-1])
    logits = model(inputs_embeds=torch.cat(rows)[None], token_type_ids=torch.tensor([kinds]).int()).logits
    return _wanted(logits, np.array(kinds))


def main():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        found = {name: qwen_logits(name, Path(folder)) for name in sight.QWEN}
        found[sight.GEMMA] = gemma_logits(Path(folder))
    np.savez_compressed(sight.RECORDING, **{name: logits[:, : sight.COLUMNS] for name, logits in found.items()})


if __name__ == "__main__":
    main()
