"""Rewrites tests/recorded/vocabs.json, from llama.cpp and from Hugging Face's tokenizers."""

import json
import tempfile
from pathlib import Path

import tokenizers

from pyllama.core.tokenizer.pretokenizers import PRE_TOKENIZERS
from tests.conformance.vocab_oracle import Oracle
from tests.support import hf_tokenizers, probes, vocabs


def answers(oracle, scratch):
    for name in PRE_TOKENIZERS:
        yield f"pre {name}", vocabs.digests(oracle, vocabs.write(scratch / "vocab.gguf", vocabs.bpe(name)))
        if name not in vocabs.NOT_FOR_GPT2:
            yield f"public {name}", vocabs.public_digest(oracle, scratch, name)
    for name, keys in vocabs.KINDS.items():
        yield f"kind {name}", vocabs.digests(oracle, vocabs.write(scratch / "vocab.gguf", keys()))
    for name in vocabs.OWN_TEXTS:
        yield f"own {name}", vocabs.own_digest(oracle, scratch, name)
    for name, keys in vocabs.QUIRKS.items():
        yield f"quirk {name}", vocabs.digests(oracle, vocabs.write(scratch / "vocab.gguf", *keys))
    for name, content in hf_tokenizers.ALL.items():
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content()))
        texts = hf_tokenizers.texts(40, name == "unigram")
        yield f"converted {name}", probes.digest([tokenizer.encode(text).ids for text in texts])


def main():
    oracle = Oracle()
    with tempfile.TemporaryDirectory() as scratch:
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers(oracle, Path(scratch)))
    oracle.close()
    (probes.RECORDED / "vocabs.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
