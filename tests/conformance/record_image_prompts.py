"""Records transformers' logits for prompts with two images."""

import importlib
import inspect
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

from tests.conformance.record_projectors import image_processor, phi4_token_counts, transformers_model
from tests.support import image_prompts, projectors

_MINICPM = {"image_start_token": "<image>", "image_end_token": "</image>", "slice_mode": True}
_MINICPM |= {"slice_start_token": "<slice>", "slice_end_token": "</slice>"}
_LFM2 = {"image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
# What a processor takes from its tokenizer, and what it or the chat template puts around an image, which has a number.
_SPELLINGS = {
    "gemma4": ({"boi_token": "<|image>", "eoi_token": "<image|>"}, "{0}"),
    "lfm2_vl": (_LFM2 | {"image_thumbnail_token": "<|img_thumbnail|>"}, "{0}"),
    "glm4v": ({}, "<|begin_of_image|>{0}<|end_of_image|>"),
    "minicpmv": (_MINICPM, "<image_id>{1}</image_id>{0}"),
    "llama4": ({"patch_size": 4, "downsample_ratio": 4}, "{0}"),
}


def _wanted(logits, is_image):
    """The rows of the texts, and each image's last."""
    return logits[0].numpy()[~(is_image & np.roll(is_image, -1))]


def qwen_logits(name, folder):
    checkpoint = projectors.write_checkpoint(folder / name, name, projectors.recorded(name)[0])
    model, inputs = (
        transformers_model(name, checkpoint),
        image_processor(checkpoint)(image_prompts.images(name), return_tensors="pt"),
    )
    config, tokens = model.config, list(image_prompts.TEXTS[0])
    for grid, text in zip(inputs["image_grid_thw"], image_prompts.TEXTS[1:], strict=True):
        pads = [config.image_token_id] * (int(grid.prod()) // 4)
        tokens += [config.vision_start_token_id, *pads, config.vision_end_token_id, *text]
    ids = torch.tensor([tokens])
    is_image = ids == config.image_token_id
    return _wanted(model(input_ids=ids, mm_token_type_ids=is_image.int(), **inputs).logits, is_image[0].numpy())


def gemma_logits(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.Gemma3ForConditionalGeneration.from_pretrained(
        image_prompts.gemma_checkpoint(folder), **options
    )
    rows, kinds = [], []
    for part in image_prompts.gemma_prompt():
        is_image = isinstance(part, image_prompts.EncodedImage)
        rows.append(torch.tensor(part.embeddings) if is_image else model.get_input_embeddings()(torch.tensor(part)))
        kinds += [is_image] * len(rows[-1])
    logits = model(inputs_embeds=torch.cat(rows)[None], token_type_ids=torch.tensor([kinds]).int()).logits
    return _wanted(logits, np.array(kinds))


def _processor(name, folder):
    config, tokens = projectors.CASES[name].config, projectors.CASES[name].tokens
    kind = config["architectures"][0].removesuffix("ForConditionalGeneration")
    roles, options = {}, {"patch_size": config["vision_config"]["patch_size"]}
    if kind == "Gemma3":
        roles, options = (
            dict(zip(("boi_token", "eoi_token", "image_token"), tokens, strict=True)),
            {"image_seq_length": 16},
        )
    elif kind == "InternVL":
        names = "start_image_token", "end_image_token", "context_image_token"
        roles, options = dict(zip(names, tokens, strict=True)) | {"video_token": "<video>"}, {"image_seq_length": 16}
    else:
        options |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=roles)
    # InternVL's would insist on a processor for films, which needs torchvision.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(transformers, f"{kind}Processor")(image_processor(folder), tokenizer, **options)


def _pixtral_inputs(name, folder):
    """Its processor cannot be imported without torchvision."""
    side = projectors.CASES[name].preprocessor["patch_size"]
    inputs, text = image_processor(folder)(image_prompts.images(name), return_tensors="pt"), image_prompts.QUESTION
    for rows, columns in (inputs["image_sizes"] // side).tolist():
        text = text.replace("{0}", "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]", 1)
    return {**inputs, **transformers.PreTrainedTokenizerFast.from_pretrained(folder)(text, return_tensors="pt")}


def _spelled_inputs(name, folder, model):
    """With the text that the model's own processor puts in place of each image."""
    config, own, tokens = model.config, image_processor(folder), projectors.CASES[name].tokens
    family = {"glm4v_moe": "glm4v", "glm_ocr": "glm4v"}.get(config.model_type, config.model_type)
    module = importlib.import_module(f"transformers.models.{family}.processing_{family}")
    processor = object.__new__(getattr(module, module.__all__[0]))
    placeholder = tokens[config.image_token_id - projectors.FIRST_ADDED]
    attributes, around = _SPELLINGS[family.partition("4_")[0]]
    vars(processor).update(attributes, image_processor=own, image_token=placeholder)
    inputs = own(
        image_prompts.images(name), return_tensors="pt", **{"return_row_col_info": True} if family == "lfm2_vl" else {}
    )
    options = {"use_image_special_tokens": True} if family == "lfm2_vl" else {}
    options |= {"image_token_divisor": 4 if config.downsample_mode == "4x" else 16} if "grids" in inputs else {}
    text = image_prompts.QUESTION
    for at in (0, 1):
        text = text.replace("{0}", around.format(processor.replace_image_token(inputs, at, **options), at), 1)
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(text, return_tensors="pt").input_ids
    inputs |= {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int()}
    return {key: inputs[key] for key in inputs if key in inspect.signature(model.forward).parameters}


def _phi4_inputs(name, folder):
    inputs, text = image_processor(folder)(image_prompts.images(name), return_tensors="pt"), image_prompts.QUESTION
    for count in phi4_token_counts(inputs):
        text = text.replace("{0}", "<|image|>" * count, 1)
    return {**inputs, **transformers.PreTrainedTokenizerFast.from_pretrained(folder)(text, return_tensors="pt")}


def whole_prompt(name, folder):
    """Its length, and then the logits that follow it."""
    checkpoint = projectors.write_checkpoint(folder / name, name, projectors.recorded(name)[0], for_transformers=True)
    model = transformers_model(name, checkpoint)
    if name == "phi4mm":
        inputs = _phi4_inputs(name, checkpoint)
    elif name in image_prompts.SPELLED:
        inputs = _spelled_inputs(name, checkpoint, model)
    elif "[IMG]" in projectors.CASES[name].tokens:
        inputs = _pixtral_inputs(name, checkpoint)
    else:
        processor = _processor(name, checkpoint)
        text = image_prompts.QUESTION.format(processor.image_token)
        inputs = processor(images=[image_prompts.images(name)], text=[text], return_tensors="pt")
    logits = model(**inputs).logits[0].numpy()
    return {f"{name}-length": np.array(len(logits)), f"{name}-last": logits[-1, : image_prompts.COLUMNS]}


def main():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        found = {name: qwen_logits(name, Path(folder)) for name in image_prompts.QWEN}
        found[image_prompts.GEMMA] = gemma_logits(Path(folder))
        found = {name: logits[:, : image_prompts.COLUMNS] for name, logits in found.items()}
        for name in image_prompts.WHOLE + image_prompts.SPELLED:
            found |= whole_prompt(name, Path(folder))
    np.savez_compressed(image_prompts.RECORDING, **found)


if __name__ == "__main__":
    main()
