"""The inputs that the oracles were given (by tests/conformance/record.py), and what they answered."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from tests.support.digests import RECORDED, Digest

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"

TINY_ROWS = slice(None, None, 37)  # of the logits for tiny.TOKENS
TOP = 24  # logits a position, of a real model
PROSE = (
    "A lighthouse keeper wrote down the weather twice a day for 41 years. When the lamp was automated in 1987, "
    "his notebooks went to the harbour museum, where nobody opened them until a student needed old tide tables."
)
TEXTS = [
    "",
    " ",
    PROSE,
    "  two  spaces,\ttab\r\nCRLF\n\n\nend  ",
    "I'LL say it's 1234567.89 , isn ' t it ? We 're sure !",
    "🦙歪é é \u00a0\u2003 Ω≈ç ﬁ \u200d",
    "def f(x):\n        return x**2  # <tag> $5 `q`",
    "<|im_start|>user\nhi<|im_end|> </s><s> <|endoftext|>x",
    "nul\0byte",
]
CHATS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "\n  café {{ 1 + 1 }}"},
        {"role": "assistant", "content": "Yes. "},
        {"role": "user", "content": "Go on"},
    ],
]
DIALECT_TEMPLATE = """{{ bos_token }}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ {'z': m.content, 'a': '<&>'} | tojson }}{% endgeneration %}

    {% if loop.index == 3 %}{{ m | tojson(indent=2) }}{% break %}{% endif %}
{% endfor %}
{{ strftime_now('%Y') | length }}{{ eos_token }}
"""

HISTORY = [5, 9, 5, 1200, 77, 5, 9, 3]
CHAINS = {
    "top-k": [("top_k", 7)],
    "top-k-wide": [("top_k", 300)],
    "top-p": [("top_p", 0.6, 0)],
    "top-p-wide": [("temp", 2.0), ("top_p", 0.7, 0)],
    "top-p-min-keep": [("top_p", 0.01, 5)],
    "min-p": [("min_p", 0.1, 0)],
    "min-p-min-keep": [("min_p", 0.99, 4)],
    "penalties": [("penalties", 6, 1.3, 0.25, 0.5), ("top_k", 20)],
    "penalties-late": [("top_k", 20), ("penalties", 64, 2.0, 0.0, 0.0)],
    "usual": [("top_k", 40), ("top_p", 0.95, 0), ("min_p", 0.05, 0), ("temp", 0.8)],
}
DRAW_SEED, DRAWS = 1234, 40


def sampler_logits():
    logits = np.random.RandomState(2).standard_normal(3000).astype(np.float32) * 2.5
    logits[[5, 9, 77, 3]] = 9.0, 7.5, -1.0, 8.0
    return logits


def public_cases(vocab_path):
    """The inputs of one of llama.cpp's tokenizer test files, and the ids that each should give."""
    inputs = Path(f"{vocab_path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    outputs = Path(f"{vocab_path}.out").read_text().split("\n")[:-1]
    return [(text, list(map(int, ids.split()))) for text, ids in zip(inputs, outputs, strict=True)]


def digest(value, brief=False):
    """A hash that stands for a long answer. `brief` is for one that is huge, or would repeat public test data."""
    return Digest(value, brief)


@cache
def recorded(name):
    if (RECORDED / f"{name}.npz").exists():
        return dict(np.load(RECORDED / f"{name}.npz"))
    return json.loads((RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def weights_and_importance():
    """Rows with heavy tails and unequal sizes, as F16 holds them; and columns of very unequal importance."""
    rng = np.random.RandomState(2)
    values = rng.standard_t(5, (45, 1024)) * np.exp(rng.normal(-3, 0.3, (45, 1)))
    return values.astype(np.float16).astype(np.float32), np.exp(rng.normal(0, 1.5, 1024)).astype(np.float32)


def importances():
    """By label. In real models a few columns outweigh the rest by far."""
    usual = weights_and_importance()[1]
    skewed = np.where(np.arange(1024) % 300 == 7, 1e5, usual).astype(np.float32)
    return {"": None, " with importance": usual, " with skewed importance": skewed}


def squared_error(decoded, values, importance):
    return float((np.square(decoded - values, dtype=np.float64) * (1 if importance is None else importance)).sum())
