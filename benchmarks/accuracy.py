"""Rewrites the docs' tables of accuracy beside llama.cpp's.

It runs in the environment of `make conformance`, and needs PYLLAMA_TEST_DATA and LLAMA_CPP_TOOLS.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import files, pages
from pyllama.backends.cpu.host import cpu_name
from pyllama.backends.cpu.isa import choose_isa
from pyllama.convert.hf.converter import convert
from pyllama.convert.quantize.recipes import RECIPES
from tests.conformance import oracles
from tests.conformance.test_models import divergences
from tests.support.engine import public_data
from tests.support.probes import GPT2, SMOL

FLOATS, QUANTIZED = ("F32", "BF16", "F16"), ("Q8_0", "Q6_K", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0")
CACHE_TYPES = ("bf16", "q8_0", "q4_0")


def our_perplexity(*flags: object) -> str:
    return files.run("llama-perplexity", *flags).stdout


def their_perplexity(*flags: object) -> str:
    done = oracles.llama_cpp_tool("llama-perplexity", *flags)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout + done.stderr


ENGINES = {"pyllama": our_perplexity, "llama.cpp build 9222": their_perplexity}


def wikitext() -> tuple[object, ...]:
    return "-f", public_data("wikitext-2-test-head.txt"), "-c", 512


def figure(label: str, report: str) -> float:
    return float(re.findall(rf"{label} +(\S+)", report)[-1])


def weight_types(folder: Path) -> str:
    """KL divergence from transformers. llama.cpp quantizes the files, so only the engines differ."""
    rows = {type: [type] for type in FLOATS + QUANTIZED}
    for name in (SMOL, GPT2):
        for type, row in rows.items():
            path = folder / f"{Path(name).name}-{type}.gguf"
            if type in FLOATS:
                convert(oracles.checkpoint_folder(name), path, RECIPES[type], name)
            else:
                oracles.llama_cpp_quantize(folder / f"{Path(name).name}-F32.gguf", path, type)
            row += [f"{one:.3g}" for one in divergences(name, path)]
    headings = [f"{model}: {engine}" for model in ("135M", "GPT-2") for engine in ("pyllama", "llama.cpp")]
    return pages.table(["File type", *headings], list(rows.values()))


def perplexities(_folder: Path) -> str:
    rows = []
    for type in ("F16", "Q8_0", "Q4_K_M", "Q4_0"):
        flags = "-m", files.model("135M", type), *wikitext(), "-ub", 16, "--chunks", 8
        rows.append([type, *(f"{figure('PPL =', run(*flags)):.3f}" for run in ENGINES.values())])
    return pages.table(["File type", *ENGINES], rows)


def cache_types(folder: Path) -> str:
    """Each engine's KL divergence from its own F16 cache."""

    def column(run: Callable[..., str], base: Path) -> list[str]:
        flags = "-m", files.model("135M", "F16"), *wikitext(), "--chunks", 3, "--kl-divergence-base", base
        run(*flags)
        reports = (run(*flags, "--kl-divergence", "-ctk", type, "-ctv", type) for type in CACHE_TYPES)
        return [f"{figure('Mean +KLD:', report):.5f}" for report in reports]

    columns = [column(run, folder / f"{at}.kld") for at, run in enumerate(ENGINES.values())]
    return pages.table(["Cache type", *ENGINES], list(zip(CACHE_TYPES, *columns, strict=True)))


SECTIONS = {"weight-types": weight_types, "perplexity": perplexities, "cache-types": cache_types}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, action="append", help="measure only this section")
    for name in parser.parse_args().only or SECTIONS:
        with tempfile.TemporaryDirectory() as folder:
            table = SECTIONS[name](Path(folder))
        pages.replace_section("performance.md", name, f"{cpu_name()}, {choose_isa().name} kernels.\n\n{table}")


if __name__ == "__main__":
    main()
