"""Records the logits that llama.cpp computes from files with rotated weights."""

import tempfile
from pathlib import Path

import numpy as np

from tests.conformance import oracles
from tests.support import rotated
from tests.support.architectures import EXACT


def main():
    answers = {}
    for name in rotated.CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = rotated.write(Path(folder), name)
            answers[name] = oracles.llama_cpp_logits(path, rotated.TOKENS, n_threads=1, n_threads_batch=1, **EXACT)[-1]
    np.savez_compressed(rotated.RECORDING, **answers)


if __name__ == "__main__":
    main()
