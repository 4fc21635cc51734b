"""llama.cpp's converter, kept running for many small checkpoints."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from pyllama.ggml import GgufFile
from tests.conformance import oracles
from tests.support import engine
from tests.support.architectures import CHECKPOINTS


class ConverterError(Exception):
    pass


@contextmanager
def llama_cpp_converter():
    """Gives a function that converts a checkpoint, and adds the tokenizer's keys of our own file of it."""
    source, script = oracles.llama_cpp_source().resolve(), Path(__file__).with_name("converter_worker.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source / "gguf-py", source)))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script], env=environment, text=True, **pipes) as worker:

        def convert(checkpoint, ours, **options):
            bare, whole = (ours.with_name(f"{checkpoint.name}-{end}-{len(options)}.gguf") for end in ("bare", "theirs"))
            if (case := CHECKPOINTS.get(checkpoint.name)) and case.raw_config:
                options["hparams"] = case.config
            print(json.dumps([str(checkpoint), str(bare), options]), file=worker.stdin, flush=True)
            if failure := json.loads(worker.stdout.readline()):
                raise ConverterError(failure)
            keys = {key: value for key, value in GgufFile(ours).typed_keys.items() if key.startswith("tokenizer.")}
            return engine.rewrite(bare, whole, keys)

        yield convert
