"""SmolLM2-135M on 200 tokens of WikiText, for the checks of devices."""

import include_api as api
from tests.support import engine
from tests.support.probes import SMOL

TYPES = ("F16", "Q8_0", "Q4_K_M")


def tokens(path):
    text = engine.public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8")[:3000]
    return api.llama_tokenize(engine.load_vocab(path), text, False, False)[:200]


def name(type):
    return f"{SMOL}:{type}"
