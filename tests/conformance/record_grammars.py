"""Rewrites tests/recorded/grammars.json: llama.cpp's masks along walks in the tiny vocabulary."""

import json
import tempfile
from pathlib import Path

from tests.conformance.grammar_oracle import llama_cpp_walks
from tests.support import engine
from tests.support.grammars import GRAMMARS, lazy_walks, vocab_of, walks_of


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = engine.tiny_gguf(Path(folder))
        walks = walks_of(GRAMMARS.values(), 2) + lazy_walks(vocab_of(path))
        pairs = zip(walks, llama_cpp_walks(path, walks, 10), strict=True)
    target = Path(__file__).parents[1] / "recorded" / "grammars.json"
    target.write_text("[\n" + ",\n".join(map(json.dumps, pairs)) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
