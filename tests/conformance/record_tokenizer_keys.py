"""Records the tokens of llama-cpp-python's llama.cpp, and of Hugging Face's tokenizers, for the newer keys."""

import json
import tempfile
from pathlib import Path

import tokenizers

from tests.conformance import oracles
from tests.support import vocabs
from tests.support.tokenizer_keys import FILES, RECORDING, TEXTS, metaspace


def main():
    original = tokenizers.Tokenizer.from_str(json.dumps(metaspace()))
    answers = {"converted": [original.encode(text).ids for text in TEXTS]}
    with tempfile.TemporaryDirectory() as folder:
        for at, (name, keys) in enumerate(FILES.items()):
            vocab = oracles.LlamaCppVocab(vocabs.write(Path(folder, f"{at}.gguf"), keys()))
            found = [vocab.tokenize(text, False, True) for text in TEXTS]
            answers[name] = [[tokens, vocab.detokenize(tokens, False, False).decode()] for tokens in found]
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    RECORDING.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
