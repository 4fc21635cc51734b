"""Time encoding an image with SmolVLM-256M's projector, in turns with llama.cpp's libmtmd."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

import pyllama
from benchmarks import engines, files, pages
from benchmarks.mtmd import LlamaCppVision
from pyllama.backends.cpu.host import default_threads
from pyllama.common.hub.locate import HubOptions, hub_model

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEADINGS = ("Projector", "Tiles", "pyllama, s", "llama.cpp, s", "Speed ratio")


def tiles_per_second(encode: Callable[[], int], _test: str) -> float:
    started = time.perf_counter()
    return encode() / (time.perf_counter() - started)


def measure(type: str, pixels: np.ndarray, threads: int, rounds: int) -> list[object]:
    """Each engine scales and cuts the image too."""
    path, projector = hub_model(REPOSITORY, HubOptions()), files.FOLDER / f"mmproj-SmolVLM-{type}.gguf"
    if not projector.exists():
        files.FOLDER.mkdir(parents=True, exist_ok=True)
        files.run("llama-convert", REPOSITORY, "--mmproj", "--outtype", type.lower(), "--outfile", projector)
    model = pyllama.llama_model_load_from_file(path, pyllama.llama_model_default_params())
    context = pyllama.mtmd_init_from_file(projector, model, pyllama.mtmd_context_params(n_threads=threads))

    def ours() -> int:
        chunks, text = (
            pyllama.mtmd_input_chunks_init(),
            pyllama.mtmd_input_text(pyllama.mtmd_default_marker(), False, True),
        )
        bitmap = pyllama.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], pixels.tobytes())
        pyllama.mtmd_tokenize(context, chunks, text, [bitmap])
        parts = [pyllama.mtmd_input_chunks_get(chunks, at) for at in range(pyllama.mtmd_input_chunks_size(chunks))]
        return len([pyllama.mtmd_encode_chunk(context, one) for one in parts if pyllama.mtmd_input_chunk_get_type(one)])

    def theirs(peer: LlamaCppVision) -> int:
        return len(peer.embeddings(pixels)) // 64

    peers = {
        name: LlamaCppVision(path, projector, threads, flash)
        for name, flash in (("llama.cpp", 0), ("llama.cpp -fa", 1))
    }
    encoders = {"pyllama": ours} | {name: partial(theirs, peer) for name, peer in peers.items()}
    [n_tiles] = {encode() for encode in encoders.values()}  # which also warms each up
    speeds = engines.take_turns({name: partial(tiles_per_second, one) for name, one in encoders.items()}, "", rounds)
    both = speeds["pyllama"], engines.faster_llama_cpp(speeds)
    seconds = [f"{n_tiles / statistics.median(one):.2f}" for one in both]
    return [type, n_tiles, *seconds, f"{engines.median_ratio(*both):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=["F16", "Q8_0"], help="with others, the docs are left alone")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pixels = np.asarray(Image.effect_mandelbrot((1024, 256), (-2, -0.4, 1, 0.4), 100).convert("RGB"))
    print(table := pages.table(HEADINGS, [measure(type, pixels, args.threads, args.rounds) for type in args.types]))
    if args.types == parser.get_default("types"):
        pages.replace_section("images.md", "speed", f"{pages.setting(args)}\n\n{table}")


if __name__ == "__main__":
    main()
