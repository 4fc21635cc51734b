"""Prompts of text with two images among it, for the models whose images are not read as text is."""

from typing import NamedTuple

import numpy as np

import include_api as api
from pyllama.api.context import core_context
from pyllama.core.running.context import Outcome
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.decoding import decode_chunk
from tests.support import architectures, engine, probes, projectors, tiny

QWEN = ("qwen2vl", "qwen25vl", "qwen3vl", "qwen3vlmoe", "qwen35")  # cases of projectors
GEMMA = "gemma3-nested"  # a case of architectures, with a window of 24
TEXTS = tiny.TOKENS[1:6], tiny.TOKENS[6:13], tiny.TOKENS[13:19]
# Cases of projectors that are recorded from the text and the images, with transformers' processors.
WHOLE = ("gemma3", "pixtral", "mistral3", "internvl", "internvl-hf-large", "llava", "llava-next", "llava-next-authors")
# Those whose processors cannot be made without torchvision, but can still spell out an image.
SPELLED = ("gemma4", "lfm2", "glm4v", "glm4v-experts", "glm-ocr", "minicpmv46", "minicpmv47", "llama4", "phi4mm")
QUESTION = "Here is{0}and here{0}What differs?"
RECORDING = probes.RECORDED / "image_prompts.npz"
COLUMNS = 64  # of the logits, which are recorded


class EncodedImage(NamedTuple):
    chunk: ImageChunk
    embeddings: np.ndarray


def images(name):
    """A wide one and a tall one."""
    width, height = projectors.CASES[name].size
    return [projectors.image(width, height), projectors.image(width // 3, height)]


def qwen_prompt(name, vision):
    config, prompt = projectors.CASES[name].config, [TEXTS[0]]
    for image, text in zip(images(name), TEXTS[1:], strict=True):
        _, chunk, _ = vision.parts(image)
        prompt[-1] = [*prompt[-1], config["vision_start_token_id"]]
        prompt += [EncodedImage(chunk, vision.encode(chunk)), [config["vision_end_token_id"], *text]]
    return prompt


def drawn(grid, width=64, **kind):
    chunk = ImageChunk((), grid, **kind)
    return EncodedImage(
        chunk, np.random.RandomState(grid[0]).standard_normal((chunk.n_tokens, width)).astype(np.float32)
    )


def gemma_prompt():
    """The first image is longer than the window."""
    return [TEXTS[0], drawn((6, 6), causal=False), TEXTS[1], drawn((3, 3), causal=False), TEXTS[2]]


def gemma_checkpoint(folder):
    return architectures.write_checkpoint(folder / GEMMA, GEMMA, architectures.recorded(GEMMA)[0])


def model_and_prompt(folder, name):
    if name == GEMMA:
        return engine.load(architectures.converted(gemma_checkpoint(folder))), gemma_prompt()
    files = projectors.files(folder, name)
    return engine.load(files[0]), qwen_prompt(name, projectors.load(*files))


def n_positions(prompt):
    return sum(part.chunk.n_positions if isinstance(part, EncodedImage) else len(part) for part in prompt)


def read(ctx, prompt, position=0, sequence=0):
    """The logits of each token of the texts, and of each image's last."""
    rows = []
    for part in prompt:
        if isinstance(part, EncodedImage):
            assert decode_chunk(core_context(ctx), *part, sequence, position, wants_logits=True) == Outcome.DONE
        else:
            batch = engine.batch_of((token, position + at, [sequence], True) for at, token in enumerate(part))
            assert api.llama_decode(ctx, batch) == 0
        rows += list(np.array(api.llama_get_logits(ctx)))
        position += n_positions([part])
    return np.array(rows)


def four_runs(chunk, position):
    """An image's `pos` in a batch, as llama.cpp's mtmd lays it out."""
    at, columns = np.arange(chunk.n_tokens), chunk.grid[1]
    return np.concatenate([0 * at + position, at // columns + position, at % columns + position, 0 * at]).astype(
        np.int32
    )
