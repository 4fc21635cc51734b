"""Time llama-server: eight clients against llama.cpp's batch of eight, and the first token after a cached prefix."""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import llama_cpp as peer

from benchmarks import engines, files, pages
from tests.support.server import Server, serving

CLIENTS, PROMPT, REPLY, PREFIX = 8, 16, 128, 2000


def _tokens(count: int) -> list[int]:
    return random.choices(range(100, 20_000), k=count)


def served(server: Server) -> float:
    """Streamed, with default sampling, from the first request to the last byte. Prompts count as time only."""

    def ask(_: int) -> int:
        asked = {"prompt": _tokens(PROMPT), "max_tokens": REPLY, "ignore_eos": True}
        return server.events("/v1/completions", **asked)[-1]["timings"]["predicted_n"]

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        return sum(clients.map(ask, range(CLIENTS))) / (time.perf_counter() - started)


@contextmanager
def batched(path: Path, threads: int) -> Iterator[dict[str, engines.Timer]]:
    """llama.cpp, with each attention path. Only the batches of eight are timed: no prompt, no sampling, no HTTP."""
    model, batch = (
        peer.llama_model_load_from_file(bytes(path), peer.llama_model_default_params()),
        peer.llama_batch_init(512, 0, 1),
    )

    def decode(ctx: object, positions: range) -> None:
        entries = [(sequence, position) for sequence in range(CLIENTS) for position in positions]
        batch.n_tokens = len(entries)
        for at, ((sequence, position), token) in enumerate(zip(entries, _tokens(len(entries)), strict=True)):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, position == positions[-1]
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        if peer.llama_decode(ctx, batch):
            raise SystemExit("a decode failed")
        peer.llama_get_logits_ith(ctx, -1)

    def timer(flash: int) -> engines.Timer:
        params = peer.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.flash_attn_type = CLIENTS * 256, CLIENTS, flash
        params.n_threads = params.n_threads_batch = threads
        contexts.append(ctx := peer.llama_init_from_model(model, params))

        def tokens_per_second(_: str) -> float:
            peer.llama_memory_clear(peer.llama_get_memory(ctx), False)
            decode(ctx, range(PROMPT))
            started = time.perf_counter()
            for position in range(PROMPT, PROMPT + REPLY):
                decode(ctx, range(position, position + 1))
            return CLIENTS * REPLY / (time.perf_counter() - started)

        return tokens_per_second

    contexts: list[object] = []
    yield {"llama.cpp": timer(0), "llama.cpp -fa": timer(1)}
    for ctx in contexts:
        peer.llama_free(ctx)
    peer.llama_batch_free(batch)
    peer.llama_model_free(model)


def first_token_seconds(server: Server, prefix: list[int]) -> float:
    started = time.perf_counter()
    server.events("/v1/completions", prompt=prefix + _tokens(PROMPT), max_tokens=1)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    path = files.model("360M", "Q8_0")
    with serving("-m", path, "-t", args.threads, "-np", CLIENTS) as server, batched(path, args.threads) as timers:
        speeds = engines.take_turns({"pyllama": lambda _: served(server), **timers}, "", args.rounds)
        pairs = [
            [first_token_seconds(server, prefix) for _ in range(2)] for prefix in map(_tokens, [PREFIX] * args.rounds)
        ]
    ours, theirs, (cold, warm) = speeds["pyllama"], engines.faster_llama_cpp(speeds), zip(*pairs, strict=True)
    median = statistics.median
    rows = [
        [
            f"{CLIENTS} clients, against llama.cpp's batch",
            f"{median(ours):.0f} tokens/s",
            f"{median(theirs):.0f} tokens/s",
            f"{engines.median_ratio(ours, theirs):.2f}",
        ],
        [
            f"First token after {PREFIX:,} cached tokens, against none cached",
            f"{median(warm):.2f} s",
            f"{median(cold):.2f} s",
            f"{engines.median_ratio(cold, warm):.0f}",
        ],
    ]
    text = f"{pages.setting(args)}\n\n" + pages.table(["Measure", "Result", "Against", "Gain"], rows)
    print(text)
    pages.replace_section("server.md", "serving", text)


if __name__ == "__main__":
    main()
