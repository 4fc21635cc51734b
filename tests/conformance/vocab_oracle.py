"""A vocabulary in the llama.cpp of llama-cpp-python."""

import ctypes
import os

import llama_cpp as c


class Oracle:
    model = None

    def load(self, path):
        self.close()
        params = c.llama_model_default_params()
        params.vocab_only = True
        self.model = c.llama_model_load_from_file(os.fsencode(path), params)
        self.vocab = self.model and c.llama_model_get_vocab(self.model)
        return bool(self.model)

    def close(self):
        if self.model:
            c.llama_model_free(self.model)
        self.model = None

    def tokenize(self, text, add_special, parse_special):
        data = text.encode() if isinstance(text, str) else text
        tokens = (c.llama_token * (16 * len(data) + 8))()
        count = c.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        return tokens[:count]

    def detokenize(self, tokens, *flags):
        array, text = (c.llama_token * len(tokens))(*tokens), ctypes.create_string_buffer(1024 + 64 * len(tokens))
        size = c.llama_detokenize(self.vocab, array, len(tokens), text, len(text), *flags)
        return text.raw[:size]

    def summary(self, names):
        return {name: getattr(c, f"llama_vocab_{name}")(self.vocab) for name in names}

    def tokens(self):
        """Each token's piece, attributes, and whether it ends generation."""
        vocab, text = self.vocab, ctypes.create_string_buffer(1024)
        return [
            (
                ctypes.string_at(text, c.llama_token_to_piece(vocab, token, text, len(text), 0, False)),
                c.llama_vocab_get_attr(vocab, token),
                c.llama_vocab_is_eog(vocab, token),
            )
            for token in range(c.llama_vocab_n_tokens(vocab))
        ]
