"""llama-bench's results, with llama.cpp's field names, in each output format."""

import csv
import io
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Result = dict[str, Any]

# Fields of llama.cpp's, in its order, with what they say unless a run sets them.
FIXED_FIELDS: Result = {
    "cpu_mask": "0x0",
    "cpu_strict": False,
    "poll": 50,
    "type_k": "f16",
    "type_v": "f16",
    "n_gpu_layers": 0,
    "n_cpu_moe": 0,
    "split_mode": "layer",
    "main_gpu": 0,
    "no_kv_offload": False,
    "flash_attn": True,
    "devices": "auto",
    "tensor_split": "0.00",
    "tensor_buft_overrides": "none",
    "use_mmap": True,
    "use_direct_io": False,
    "embeddings": False,
    "no_op_offload": 0,
    "no_host": False,
    "fit_target": 0,
    "fit_min_ctx": 0,
}
_HEADINGS = {
    "n_gpu_layers": "ngl",
    "split_mode": "sm",
    "no_kv_offload": "nkvo",
    "flash_attn": "fa",
    "devices": "dev",
    "tensor_split": "ts",
    "tensor_buft_overrides": "ot",
    "use_mmap": "mmap",
    "no_op_offload": "nopo",
}
_WIDTHS = {"n_cpu_moe": 9, "devices": 15, "tensor_split": 14, "tensor_buft_overrides": 24}


def statistics_of(samples_ns: Sequence[int], n_tokens: int) -> Result:
    speeds = [1e9 * n_tokens / sample for sample in samples_ns]

    def deviation(values: Sequence[float]) -> float:
        return statistics.stdev(values) if len(values) > 1 else 0.0

    return {
        "avg_ns": round(statistics.mean(samples_ns)),
        "stddev_ns": round(deviation(samples_ns)),
        "avg_ts": round(statistics.mean(speeds), 6),
        "stddev_ts": round(deviation(speeds), 6),
        "samples_ns": list(samples_ns),
        "samples_ts": [round(speed, 4) for speed in speeds],
    }


def test_name(result: Result) -> str:
    name = "+".join(f"{kind}{result[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if result[key])
    name += f" x{result['n_parallel']}" if result.get("n_parallel", 1) > 1 else ""
    return f"{name} @ d{result['n_depth']}" if result["n_depth"] else name


def _markdown(results: Iterable[Result], varied: Sequence[str]) -> Iterator[str]:
    """`varied` are the fields that get a column beyond the usual."""
    widths = {"model": -30, "size": 10, "params": 10, "backend": -10, "threads": 7}

    def row(cells: Iterable[object]) -> str:
        texts = (" ".join(str(cell).replace("|", "\\|").split()) for cell in cells)
        padded = (
            text.rjust(width) if width > 0 else text.ljust(-width)
            for text, width in zip(texts, widths.values(), strict=True)
        )
        return f"| {' | '.join(padded)} |\n"

    for index, result in enumerate(results):
        if index == 0:
            varied = ["n_gpu_layers", *varied] if result["gpu_info"] and "n_gpu_layers" not in varied else varied
            widths |= {_HEADINGS.get(name, name): _WIDTHS.get(name, 8) for name in varied}
            widths |= {"test": 15, "t/s": 20}
            yield row(widths) + row("-" * -width if width < 0 else "-" * (width - 1) + ":" for width in widths.values())
        size, count = result["model_size"], result["model_n_params"]
        yield row(
            [
                result["model_type"],
                f"{size / 2**20:.2f} MiB" if size < 2**30 else f"{size / 2**30:.2f} GiB",
                f"{count / 1e6:.2f} M" if count < 1e9 else f"{count / 1e9:.2f} B",
                result["backends"],
                result["n_threads"],
                *(int(value) if isinstance(value := result[name], bool) else value for name in varied),
                test_name(result),
                f"{result['avg_ts']:.2f} ± {result['stddev_ts']:.2f}",
            ]
        )


def _csv_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a file's name as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return int(value) if isinstance(value, bool) else value


def _csv(results: Iterable[Result]) -> Iterator[str]:
    for index, result in enumerate(results):
        cells = {name: _csv_cell(value) for name, value in result.items() if not isinstance(value, list)}
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells.values())
        yield ("" if index else ",".join(cells) + "\n") + line.getvalue()


def report(results: Iterable[Result], output: str, varied: Sequence[str]) -> Iterator[str]:
    """Text as soon as each result is known, except for JSON, which is valid only when whole."""
    if output == "md":
        yield from _markdown(results, varied)
    elif output == "csv":
        yield from _csv(results)
    elif output == "jsonl":
        yield from (json.dumps(result) + "\n" for result in results)
    else:
        yield json.dumps(list(results), indent=2) + "\n"
