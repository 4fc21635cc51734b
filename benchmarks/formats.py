"""Rewrites the table of size, perplexity and speed in docs/quantization.md. It needs llama-cpp-python."""

import argparse
import re
import statistics
from pathlib import Path

from benchmarks import engines, files, pages
from pyllama.backends.cpu.host import cpu_name
from pyllama.backends.cpu.isa import choose_isa
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.ggml import GgmlType
from pyllama.ggml.quants import FORMATS

TESTS = ("pp128", "tg32")
CHUNKS = 8


def bits(type: GgmlType) -> float:
    return 8 * type.block_bytes / type.block_size


def importance(model: Path, text: Path) -> Path:
    """From a later part of the text than the perplexity is."""
    path = model.with_suffix(".imatrix.gguf")
    if not path.exists():
        files.run("llama-imatrix", "-m", model, "-f", text, "--chunk", 2 * CHUNKS, "--chunks", CHUNKS, "-o", path)
    return path


def in_one_format(source: Path, type: GgmlType, text: Path, *flags: str) -> Path:
    recipe = next((name for name, each in RECIPES.items() if each.base == type), "Q8_0")
    every_matrix = ("--pure", "--tensor-type", f".={type.name}", "--imatrix", importance(source, text))
    return files.quantized(f"{source.stem}-{type.name}", source, recipe, *every_matrix, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the WikiText-2 test set")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pruning = ("--prune-layers", ",".join(map(str, range(4, 24))))
    four_layers = files.quantized("four-layers", files.REPOSITORIES["1.7B"], "F16", *pruning)
    rows = []
    for type in sorted(FORMATS, key=bits):
        small = in_one_format(files.model("GPT-2", "F32"), type, args.text, "--token-embedding-type", "F16")
        report = files.run("llama-perplexity", "-m", small, "-f", args.text, "--chunks", CHUNKS).stdout
        perplexity = float(re.findall(r"PPL = (\S+)", report)[-1])
        row = [type.name, f"{bits(type):.2f}", f"{perplexity:.2f}" if perplexity < 1000 else f"{perplexity:.0f}"]
        with engines.libraries(in_one_format(four_layers, type, args.text), args.threads, TESTS) as timers:
            for test in TESTS:
                speeds = engines.take_turns(timers, test, args.rounds)
                ratio = engines.median_ratio(speeds["pyllama"], engines.faster_llama_cpp(speeds))
                row += [f"{statistics.median(speeds['pyllama']):.0f}", f"{ratio:.2f}"]
        print(*row, flush=True)
        rows.append(row)
    headings = ["Format", "Bits a weight", "Perplexity", *(h for test in TESTS for h in (test, "× llama.cpp"))]
    setting = f"{cpu_name()}, {choose_isa().name} kernels, {args.threads} threads, medians of {args.rounds} rounds."
    pages.replace_section("quantization.md", "formats", f"{setting}\n\n{pages.table(headings, rows)}")


if __name__ == "__main__":
    main()
