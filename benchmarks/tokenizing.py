"""Time tokenizing a text, in turns with llama.cpp. Each round loads the vocabulary anew, so no word is cached."""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp

import include_api as api
from benchmarks import pages
from pyllama.backends.cpu.host import cpu_name

HEADINGS = ("Vocabulary", "Tokens", "pyllama", "Its words cached", "llama.cpp", "Speed ratio")


def timed(work: Callable[[], object]) -> float:
    gc.collect()  # frees the last round's vocabulary
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def our_seconds(path: Path, text: bytes, expected: list[int]) -> tuple[float, float]:
    """The first time, and the second."""
    model = api.llama_model_load_from_file(path, api.llama_model_params(vocab_only=True))
    vocab, tokens = api.llama_model_get_vocab(model), []
    api.llama_tokenize(vocab, "a zqxj", False, False)  # builds the tables that llama.cpp builds as it loads
    cold = timed(lambda: tokens.extend(api.llama_tokenize(vocab, text, False, False)))
    if tokens != expected:
        print(f"{path.name}: the tokens differ from llama.cpp's")
    return cold, timed(lambda: api.llama_tokenize(vocab, text, False, False))


def measure(path: Path, text: bytes, rounds: int) -> list[object]:
    """A cell for each of HEADINGS."""
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    vocab, buffer = llama_cpp.llama_model_get_vocab(peer.model), (llama_cpp.llama_token * (len(text) + 8))()

    def theirs() -> int:
        return llama_cpp.llama_tokenize(vocab, text, len(text), buffer, len(buffer), False, False)

    expected = buffer[: theirs()]
    times = [(*our_seconds(path, text, expected), timed(theirs)) for _ in range(rounds)]
    medians = [f"{statistics.median(column) * 1e3:.0f} ms" for column in zip(*times, strict=True)]
    ratio = statistics.median(peers / cold for cold, _, peers in times)
    return [path.stem.removeprefix("ggml-vocab-"), f"{len(expected):,}", *medians, f"{ratio:.2f}"]


def main() -> None:
    data = Path(os.environ.get("PYLLAMA_TEST_DATA", "."))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*", default=sorted(data.glob("vocab/*.gguf")))
    parser.add_argument("--text", type=Path, default=data / "wikitext-2-test-head.txt")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if not args.models or not args.text.is_file():
        parser.error("give GGUF files and --text, or set PYLLAMA_TEST_DATA")
    print(table := pages.table(HEADINGS, [measure(path, args.text.read_bytes(), args.rounds) for path in args.models]))
    if (args.models, args.text) == (parser.get_default("models"), parser.get_default("text")):
        pages.replace_section("tokenizers.md", "speed", f"{cpu_name()}, medians of {args.rounds} rounds.\n\n{table}")


if __name__ == "__main__":
    main()
