"""Tokens a second, in turns with llama.cpp. Run it with a Python that has pyllama and llama-cpp-python.

Machines drift, so each round times every engine, and the ratio is the median over rounds against the
faster of llama.cpp's two attention paths.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import llama_cpp

import pyllama

Timer = Callable[[int, int], float]


def open_engine(api: Any, path: str, threads: int, flash: int) -> Timer:
    api.llama_backend_init()
    model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
    params = api.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch, params.flash_attn_type = 576, threads, threads, flash
    ctx = api.llama_init_from_model(model, params)

    def tokens_per_second(batches: int, size: int) -> float:
        api.llama_memory_clear(api.llama_get_memory(ctx), False)
        time.sleep(0.2)  # until the last engine's threads stop spinning
        started = time.perf_counter()
        for _ in range(batches):
            tokens = random.choices(range(100, 20_000), k=size)
            arguments = (tokens,) if api is pyllama else ((api.llama_token * size)(*tokens), size)
            if api.llama_decode(ctx, api.llama_batch_get_one(*arguments)):
                raise SystemExit("a decode failed")
            api.llama_get_logits_ith(ctx, -1)
        return batches * size / (time.perf_counter() - started)

    tokens_per_second(1, 32)
    tokens_per_second(4, 1)
    return tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    opened = partial(open_engine, path=args.model, threads=args.threads)
    engines = [opened(pyllama, flash=1), opened(llama_cpp, flash=0), opened(llama_cpp, flash=1)]
    for name, shape in {"pp512": (1, 512), "tg64": (64, 1)}.items():
        ours, *peers = zip(*([engine(*shape) for engine in engines] for _ in range(args.rounds)), strict=True)
        peer = max(peers, key=statistics.median)
        ratio = statistics.median(a / b for a, b in zip(ours, peer, strict=True))
        print(
            f"{name}: pyllama {statistics.median(ours):.1f}, llama.cpp {statistics.median(peer):.1f}, ratio {ratio:.2f}"
        )


if __name__ == "__main__":
    main()
