"""SmolVLM-256M's own weights, beside transformers. Run with -s to see the figures."""

import numpy as np
import pytest
import torch
import transformers

from pyllama import Llama
from pyllama.common.hub.locate import HubOptions, hub_model, hub_projector
from tests.conformance import oracles
from tests.support import projectors
from tests.support.drawings import QUESTIONS, SMOLVLM
from tests.support.image_chats import user

N_TOKENS = 24


@pytest.fixture(scope="module")
def oracle():
    folder = oracles.checkpoint_folder(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return transformers.AutoProcessor.from_pretrained(folder), model


@pytest.fixture(scope="module")
def llm():
    """F16 holds the checkpoint's values. Q8_0 may choose another of two tokens that are nearly as likely."""
    projector = hub_projector(SMOLVLM, HubOptions(), insist=True)
    with Llama(hub_model(f"{SMOLVLM}:F16", HubOptions()), mmproj_path=projector, n_ctx=2048) as llm:
        yield llm


@pytest.mark.parametrize("draw", QUESTIONS)
def test_embeddings_and_greedy_answers_are_transformers(oracle, llm, draw):
    (processor, model), image = oracle, draw()
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTIONS[draw]}]}]
    text = processor.apply_chat_template(asked, add_generation_prompt=True)
    inputs, seen = processor(text=text, images=[image], return_tensors="pt"), []
    with torch.no_grad(), model.model.connector.register_forward_hook(lambda *call: seen.append(call[-1])):
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=N_TOKENS)[0, inputs["input_ids"].shape[1] :]
    reply = llm.create_chat_completion([user(image, QUESTIONS[draw])], temperature=0, max_tokens=N_TOKENS)
    ours, theirs = projectors.embeddings(llm.engine.vision, image), seen[0].flatten(0, 1).numpy()
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    answer = reply["choices"][0]["message"]["content"]
    print(f"\n{draw.__name__}: {len(ours)} tokens, least cosine {cosines.min():.6f}, {answer!r}")
    assert cosines.min() >= 0.999
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert answer.strip() == processor.decode(tokens, skip_special_tokens=True).strip()
