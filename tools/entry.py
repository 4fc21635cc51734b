"""Where the installed commands start. Most of a short run is start-up, so this keeps it lean."""

import gc
import importlib
import os
import signal
import sys
from functools import partial


def _leave(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def _start(tool: str, function: str = "main") -> int:
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):  # leaving by an exception removes any half-written file
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _leave)
    # No tool multiplies with NumPy, whose BLAS would otherwise start threads that spin for a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports and graphs make many objects, and next to no garbage
    try:
        importlib.import_module("numpy")  # from deep in other imports, it can take 10 ms more to grow the stack
        status: int = getattr(importlib.import_module(f".{tool}", __package__), function)()
    except KeyboardInterrupt:  # during the imports
        status = 130
    gc.freeze()  # or the interpreter searches them all again as it exits
    return status


bench = partial(_start, "bench.main")
cli = partial(_start, "cli.main")
completion = partial(_start, "cli.main", "completion_main")
convert = partial(_start, "convert")
embedding = partial(_start, "embedding.main")
gguf_split = partial(_start, "gguf_split")
imatrix = partial(_start, "imatrix")
perplexity = partial(_start, "perplexity")
quantize = partial(_start, "quantize")
server = partial(_start, "server.main")
tokenize = partial(_start, "tokenizer")


def pyllama() -> int:
    """`pyllama NAME` runs `llama-NAME`, even where llama.cpp's program of that name comes first on the PATH."""
    tools = {name.replace("_", "-"): start for name, start in globals().items() if isinstance(start, partial)}
    name = sys.argv.pop(1).removeprefix("llama-") if sys.argv[1:] else ""
    if name in tools:
        return int(tools[name]())
    if name == "--version":
        print("pyllama", importlib.import_module("pyllama").__version__)
        return 0
    usage = f"usage: pyllama {{{','.join(tools)}}} [arguments]"
    if name in ("-h", "--help"):
        print(usage)
        return 0
    print(f"pyllama: error: there is no command {name!r}; {usage}" if name else usage, file=sys.stderr)
    return 2
