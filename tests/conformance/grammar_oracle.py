"""Random walks under the grammar sampler of llama.cpp build 9222.

They run in a process of their own, because llama-cpp-python loads another build under the same names.
"""

import ctypes
import json
import os
import random
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from tests.support.grammars import unfinished

_TOKEN_DATA = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class _ModelParams(ctypes.Structure):
    _fields_ = [("before", c_int64 * 8), ("vocab_only", c_bool), ("after", c_bool * 7)]


class _Candidates(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool)]


def llama_cpp_walks(model, walks, steps):
    """Each walk has a `grammar` and a `seed`, and may have `patterns`, `triggers` and tokens to take `first`.

    Each result has the `tokens` taken and, in hexadecimal, the `masks` before each. It is None for a refused grammar.
    """
    if not os.environ.get("LLAMA_CPP_TOOLS"):
        pytest.skip("LLAMA_CPP_TOOLS does not name a folder of llama.cpp's programs")
    job = json.dumps({"model": str(model), "walks": walks, "steps": steps})
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, input=job, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


class _Library:
    def __init__(self, model):
        tools = Path(os.environ["LLAMA_CPP_TOOLS"])
        self._library = ctypes.CDLL(str(next(p for f in (tools, tools.parent / "lib") for p in f.glob("libllama.*"))))
        params = self.call("model_default_params", _ModelParams)
        params.vocab_only = True
        loaded = self.call("model_load_from_file", c_void_p, os.fsencode(model), params)
        self.vocab = c_void_p(self.call("model_get_vocab", c_void_p, c_void_p(loaded)))
        self.size = self.call("vocab_n_tokens", c_int32, self.vocab)

    def call(self, name, result, *arguments):
        function = getattr(self._library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    def piece(self, token):
        text = ctypes.create_string_buffer(1024)
        size = self.call("token_to_piece", c_int32, self.vocab, token, text, len(text), 0, False)
        return text.raw[:size]

    def sampler(self, walk):
        grammar = (self.vocab, walk["grammar"].encode(), b"root")
        if "patterns" not in walk:
            return self.call("sampler_init_grammar", c_void_p, *grammar)
        patterns, tokens = [pattern.encode() for pattern in walk["patterns"]], walk.get("triggers", [])
        triggers = ((c_char_p * len(patterns))(*patterns), c_size_t(len(patterns)))
        triggers += ((c_int32 * len(tokens))(*tokens), c_size_t(len(tokens)))
        return self.call("sampler_init_grammar_lazy_patterns", c_void_p, *grammar, *triggers)

    def mask(self, sampler):
        data = np.zeros(self.size, _TOKEN_DATA)
        data["id"] = np.arange(self.size)
        self.call("sampler_apply", None, sampler, ctypes.byref(_Candidates(data.ctypes.data, self.size, -1, False)))
        return data["logit"] == 0


def _walk(library, walk, steps):
    if not (sampler := c_void_p(library.sampler(walk))):
        return None
    rng, first, tokens, masks = random.Random(walk["seed"]), walk.get("first", []), [], []
    while len(tokens) < len(first) + steps:
        masks.append(library.mask(sampler))
        token = first[len(tokens)] if len(tokens) < len(first) else _pick(library, masks[-1], tokens, walk, rng)
        if token is None:
            break
        library.call("sampler_accept", None, sampler, token)
        tokens.append(token)
    return {"tokens": tokens, "masks": [np.packbits(mask).tobytes().hex() for mask in masks]}


def _pick(library, mask, before, walk, rng):
    """Often a single byte, so that the walk splits characters and leaves its loops."""
    text, options = b"".join(map(library.piece, before)), np.flatnonzero(mask).tolist()
    options = rng.sample(options, min(len(options), 3000))
    if rng.random() < 0.6:
        options.sort(key=lambda token: len(library.piece(token)))
    for token in options:
        piece = library.piece(token)
        is_named = token == 1 and "<[1]>" in walk["grammar"] and unfinished(text) == b""
        if is_named or (piece and b"\0" not in piece and unfinished(text + piece) is not None):
            return token
    return None


def main():
    job = json.load(sys.stdin)
    library = _Library(job["model"])
    json.dump([_walk(library, walk, job["steps"]) for walk in job["walks"]], sys.stdout)


if __name__ == "__main__":
    main()
