"""Chains, and the rounds of logits and accepted tokens that both pyllama and llama.cpp put them through."""

import math
import random
from typing import NamedTuple

import numpy as np

import include_api as api
from pyllama.ggml import GgufFile
from tests.support import engine
from tests.support.probes import digest

VOCAB = "<vocab>"  # stands for the engine's own handle
SEED, ROUNDS = 1234, 40
DIST = ("dist", SEED)
_BIASES = ((5, 4.5), (9, -math.inf), (700, 6.0), (5, 1.25))
_BREAKERS = ("\n", ":", '"', "*")

CHAINS = {
    "greedy": [("greedy",)],
    "dist": [DIST],
    "top-k": [("top_k", 30), DIST],
    "top-k-wide": [("top_k", 700), DIST],
    "top-p": [("top_p", 0.8, 3), DIST],
    "min-p": [("min_p", 0.1, 3), DIST],
    "temp": [("temp", 0.6), DIST],
    "logit-bias": [("logit_bias", 1000, _BIASES), DIST],
    "penalties": [("penalties", 12, 1.3, 0.25, 0.5), DIST],
    "typical": [("typical", 0.5, 0), DIST],
    "typical-min-keep": [("top_k", 200), ("typical", 0.01, 7), DIST],
    "typical-then-top-p": [("top_k", 100), ("typical", 0.95, 1), ("top_p", 0.7, 0), DIST],
    "temp-ext": [("temp_ext", 0.9, 0.5, 1.0), DIST],
    "temp-ext-from-zero": [("top_k", 50), ("temp_ext", 0.5, 1.5, 2.0), DIST],
    "temp-ext-fixed": [("temp_ext", 1.5, 0.0, 1.0), DIST],
    "temp-ext-cold": [("temp_ext", 0.0, 0.0, 1.0), DIST],
    "top-n-sigma": [("top_n_sigma", 1.0), DIST],
    "top-n-sigma-banned": [("logit_bias", 1000, _BIASES), ("top_n_sigma", 2.5), DIST],
    "xtc": [("xtc", 0.5, 0.05, 0, 7), DIST],
    "xtc-min-keep": [("top_k", 6), ("xtc", 1.0, 0.1, 4, 7), DIST],
    "xtc-one-left": [("min_p", 0.5, 0), ("xtc", 0.6, 0.0, 0, 7), DIST],
    "mirostat": [("mirostat", 49152, SEED, 5.0, 0.1, 100)],
    "mirostat-quick": [("temp", 1.3), ("mirostat", 3000, SEED, 2.5, 0.6, 10)],
    "mirostat-v2": [("mirostat_v2", SEED, 5.0, 0.1)],
    "mirostat-v2-low": [("logit_bias", 1000, _BIASES), ("mirostat_v2", SEED, 0.5, 0.9)],
    "adaptive-p": [("min_p", 0.02, 0), ("adaptive_p", 0.3, 0.9, SEED)],
    "adaptive-p-clamped": [("top_n_sigma", 1.0), ("adaptive_p", 1.5, 2.0, SEED)],
    "adaptive-p-off": [("adaptive_p", -1.0, 0.9, SEED)],
    "dry": [("dry", VOCAB, 8192, 0.8, 1.75, 2, -1, _BREAKERS), DIST],
    "dry-window": [("dry", VOCAB, 8192, 1.5, 1.1, 1, 25, ()), DIST],
    "dry-short-context": [("dry", VOCAB, 40, 0.5, 1.0, 3, 500, ()), DIST],
    "dry-long-breakers": [("dry", VOCAB, 8192, 2.0, 2.0, 1, -1, ("at on the m", "d: ")), DIST],
    "dry-nothing-allowed": [("top_k", 100), ("dry", VOCAB, 8192, 0.3, 1.2, 0, 64, _BREAKERS), DIST],
    "dry-overflowing": [("dry", VOCAB, 8192, 0.01, 1e6, 2, -1, ()), DIST],
    "infill": [("top_k", 12), ("infill", VOCAB), DIST],
    "infill-wide": [("temp", 2.0), ("top_k", 150), ("infill", VOCAB), DIST],
    "idle": [
        *(("top_k", 0), ("top_p", 1.0, 0), ("min_p", 0.0, 0), ("typical", 1.0, 0), ("top_n_sigma", 0.0)),
        *(("temp", 1.0), ("temp_ext", 1.0, 0.0, 1.0), ("xtc", 0.0, 0.1, 0, 7), ("xtc", 1.0, 0.6, 0, 7)),
        *(("penalties", 0, 1.5, 0.0, 0.0), ("penalties", 64, 1.0, 0.0, 0.0), ("logit_bias", 1000, ())),
        *(("dry", VOCAB, 8192, *settings, ()) for settings in ((0.0, 1.75, 2, -1), (1.0, 0.5, 2, -1), (1.0, 2, 2, 0))),
        DIST,
    ],
    "all": [
        *(("penalties", 64, 1.1, 0.1, 0.1), ("dry", VOCAB, 8192, 0.8, 1.75, 2, -1, _BREAKERS), ("top_n_sigma", 3.0)),
        *(("top_k", 40), ("top_p", 0.98, 0), ("min_p", 0.01, 0), ("xtc", 0.5, 0.1, 0, SEED)),
        *(("temp_ext", 0.8, 0.3, 1.0), DIST),
    ],
}

_PHRASES = ["the cat sat on the mat", " and then he said: ", "\n", " a a a a a a", ' "no"', " the cat sat", "🦙 up"]
_WORDS = "t th the then there they a an and any in int into"


class Round(NamedTuple):
    accepted: list[int]  # before it
    ids: np.ndarray
    logits: np.ndarray


class Left(NamedTuple):
    ids: np.ndarray
    logits: np.ndarray
    p: np.ndarray
    token: int

    def possible(self):
        """Without the banned tokens, and by id."""
        order = np.argsort(self.ids)
        order = order[self.logits[order] > -math.inf]
        return Left(self.ids[order], self.logits[order], self.p[order], self.token)


def vocab_file(model_path, folder):
    """The vocabulary alone, with its EOT named: of several likely tokens, llama.cpp takes the first in a hash table."""
    keys = {"tokenizer.ggml.eot_token_id": 0}
    return engine.rewrite(model_path, folder / "vocab.gguf", keys, dict.fromkeys(GgufFile(model_path).tensors))


def rounds(vocab, seed=0):
    """A text full of repeats comes in pieces of every length. Its tokens, like words and EOS are often likely."""
    chance, noise = random.Random(seed), np.random.RandomState(seed)
    text = api.llama_tokenize(vocab, "".join(chance.choices(_PHRASES, k=10 * ROUNDS)), False, False)
    alike = [token for word in _WORDS.split() for token in api.llama_tokenize(vocab, word, False, False)]
    ids, made = np.union1d(np.arange(3000), text + alike).astype(np.int32), []
    for _ in range(ROUNDS):
        logits = noise.standard_normal(len(ids)).astype(np.float32) * chance.choice([1, 2, 3])
        favoured = np.isin(ids, chance.choice([text, alike, alike, [*alike, api.llama_vocab_eos(vocab)]]))
        logits[favoured] += chance.choice([4, 8])
        count = chance.choice([0, 3, 5, 9, 50])
        made.append(Round(text[:count], ids, logits))
        text = text[count:]
    return made


def sampler(step, vocab=None):
    name, *arguments = step
    if name == "logit_bias":
        arguments[1] = [api.llama_logit_bias(*pair) for pair in arguments[1]]
    return getattr(api, f"llama_sampler_init_{name}")(*(vocab if each == VOCAB else each for each in arguments))


def chain_of(steps, vocab=None):
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    for step in steps:
        api.llama_sampler_chain_add(chain, sampler(step, vocab))
    return chain


def names(chain):
    members = (api.llama_sampler_chain_get(chain, i) for i in range(api.llama_sampler_chain_n(chain)))
    return [api.llama_sampler_name(member) for member in members]


def play(chain, rounds):
    """What is left in each round. The token picked is accepted."""
    results = []
    for accepted, ids, logits in rounds:
        for token in accepted:
            api.llama_sampler_accept(chain, token)
        left = api.llama_token_data_array(ids, logits, np.zeros(len(ids), np.float32))
        api.llama_sampler_apply(chain, left)
        assert not left.sorted or (left.logit[:-1] >= left.logit[1:]).all()
        results.append(Left(left.id, left.logit, left.p, int(left.id[left.selected])))
        api.llama_sampler_accept(chain, results[-1].token)
    return results


def summary(results):
    """Short enough to record. The sizes are of the logits, on a scale that a huge penalty does not swamp."""
    results = [left.possible() for left in results]
    sizes = np.array([np.log1p(np.abs(left.logits), dtype=float).sum() for left in results])
    return {
        "left": digest([left.ids.tolist() for left in results]),
        "tokens": " ".join(str(left.token) for left in results),
        "sizes": sizes.reshape(4, -1).sum(1).round(4).tolist(),
    }
