"""Where the installed commands start. Most of a short run is start-up, so this keeps it lean."""

import gc
import importlib
import os
import signal
from functools import partial


def _leave(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def _start(tool: str) -> int:
    for name in ("SIGTERM", "SIGHUP"):  # leaving by an exception removes any half-written file
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _leave)
    # No tool multiplies with NumPy, whose BLAS would otherwise start threads that spin for a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # imports and graphs make many objects, and next to no garbage
    try:
        status: int = importlib.import_module(f".{tool}", __package__).main()
    except KeyboardInterrupt:  # during the imports
        status = 130
    gc.freeze()  # or the interpreter searches them all again as it exits
    return status


bench = partial(_start, "bench")
cli = partial(_start, "cli")
convert = partial(_start, "convert")
gguf_split = partial(_start, "gguf_split")
imatrix = partial(_start, "imatrix")
perplexity = partial(_start, "perplexity")
quantize = partial(_start, "quantize")
tokenize = partial(_start, "tokenizer")
