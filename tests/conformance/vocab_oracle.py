"""A vocabulary in the library of llama.cpp build 9222, which lies beside the programs in LLAMA_CPP_TOOLS.

It runs in a process of its own, because llama-cpp-python loads newer libraries under the same names.
"""

import ctypes
import os
import pickle
import subprocess
import sys
from pathlib import Path

FLAGS = ("add_bos", "add_eos", "add_sep")


class _ModelParams(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int64 * 8), ("vocab_only", ctypes.c_bool), ("after", ctypes.c_bool * 7))


class Library:
    """Runs in the child."""

    def __init__(self, path):
        self.c = c = ctypes.CDLL(str(path))
        self.silence = ctypes.CFUNCTYPE(None)(lambda: None)
        c.llama_log_set(self.silence, None)
        c.llama_model_default_params.restype = _ModelParams
        c.llama_model_load_from_file.restype = c.llama_model_get_vocab.restype = ctypes.c_void_p
        for name in ("is_eog", *(f"get_{flag}" for flag in FLAGS)):
            getattr(c, f"llama_vocab_{name}").restype = ctypes.c_bool
        self.model = None

    def load(self, path):
        self.c.llama_model_free(self.model)
        params = self.c.llama_model_default_params()
        params.vocab_only = True
        self.model = ctypes.c_void_p(self.c.llama_model_load_from_file(os.fsencode(path), params))
        self.vocab = self.model and ctypes.c_void_p(self.c.llama_model_get_vocab(self.model))
        return bool(self.model)

    def tokenize(self, text, add_special, parse_special):
        data = text.encode() if isinstance(text, str) else text
        tokens = (ctypes.c_int32 * (16 * len(data) + 8))()
        count = self.c.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        return tokens[:count]

    def detokenize(self, tokens, *flags):
        array, text = (ctypes.c_int32 * len(tokens))(*tokens), ctypes.create_string_buffer(1024 + 64 * len(tokens))
        size = self.c.llama_detokenize(self.vocab, array, len(tokens), text, len(text), *flags)
        return text.raw[:size]

    def summary(self, names):
        return {name: getattr(self.c, f"llama_vocab_{name}")(self.vocab) for name in names}

    def tokens(self):
        """Each token's piece, attributes, and whether it ends generation."""
        c, vocab, text = self.c, self.vocab, ctypes.create_string_buffer(1024)
        return [
            (
                ctypes.string_at(text, c.llama_token_to_piece(vocab, token, text, len(text), 0, False)),
                c.llama_vocab_get_attr(vocab, token),
                c.llama_vocab_is_eog(vocab, token),
            )
            for token in range(c.llama_vocab_n_tokens(vocab))
        ]


class Oracle:
    """Has the methods of Library."""

    def __init__(self):
        folder = Path(os.environ["LLAMA_CPP_TOOLS"])
        library = next(path for place in (folder, folder.parent / "lib") for path in place.glob("libllama.*"))
        self._child = subprocess.Popen([sys.executable, __file__, library], stdin=-1, stdout=-1)

    def __getattr__(self, name):
        def call(*arguments):
            pickle.dump((name, arguments), self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)

        return call

    def close(self):
        self._child.communicate()


def _serve(library):
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(library, name)(*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(Library(sys.argv[1]))
