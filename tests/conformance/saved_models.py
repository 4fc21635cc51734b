"""The small models that llama.cpp's test-llama-archs writes, with every optional key and tensor, and their logits.

`python -m tests.conformance.saved_models FILE` saves a file's logits beside it.
"""

import os
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np

TOKENS = np.random.RandomState(0).randint(0, 128, 48).tolist()


def write_models(source, folder):
    """Compiles the program against the libraries that llama-cpp-python installed, and runs it."""
    libraries, program = Path(llama_cpp.__file__).with_name("lib"), folder / "test-llama-archs"
    found = [
        next(libraries.parents[1].rglob(f"lib{name}.so")) for name in ("llama-common", "llama", "ggml", "ggml-base")
    ]
    headers = [f"-I{source / part}" for part in ("include", "common", "ggml/include", "vendor")]
    paths = [f"-Wl,-rpath,{library.parent}" for library in found]
    code = source / "tests" / "test-llama-archs.cpp"
    subprocess.run(["g++", "-std=c++17", code, *headers, *found, *paths, "-o", program], check=True)
    subprocess.run([program, "--seed", "1", "--out", folder], check=True, capture_output=True)


def llama_cpp_logits(path):
    """In a process of its own, as llama.cpp aborts on a file that it dislikes."""
    if not path.with_suffix(".npy").exists():
        subprocess.run([sys.executable, "-m", __name__, path], check=True, capture_output=True)
    return np.load(path.with_suffix(".npy"))


def _save_logits(path):
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
    params = llama_cpp.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    ctx, batch = llama_cpp.llama_init_from_model(model, params), llama_cpp.llama_batch_init(len(TOKENS), 0, 1)
    batch.n_tokens = len(TOKENS)
    for at, token in enumerate(TOKENS):
        batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.logits[at] = token, at, 1, True
        batch.seq_id[at][0] = 0
    assert llama_cpp.llama_decode(ctx, batch) == 0
    n_vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    np.save(path.with_suffix(".npy"), np.ctypeslib.as_array(llama_cpp.llama_get_logits(ctx), (len(TOKENS), n_vocab)))


if __name__ == "__main__":
    _save_logits(Path(sys.argv[1]))
