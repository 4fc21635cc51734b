"""Short ways to drive the flat API, and to make files for it."""

import os
from pathlib import Path

import numpy as np
import pytest

import include_api as api
from pyllama.convert.hf.converter import convert
from pyllama.convert.output import SplitOptions, plan_split, write_files
from pyllama.convert.quantize.recipes import RECIPES
from pyllama.convert.source import SourceModel
from pyllama.ggml import GgmlType, GgufFile
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from tests.support import tiny


def public_data(name):
    if not os.environ.get("PYLLAMA_TEST_DATA"):
        pytest.skip("PYLLAMA_TEST_DATA is not set")
    return Path(os.environ["PYLLAMA_TEST_DATA"], name)


def tiny_gguf(folder, name="llama", type=GgmlType.F32, **changes):
    target = folder / f"{name}-{type.name}.gguf"
    convert(tiny.write_checkpoint(folder / name, name, **changes), target, RECIPES[type.name], name)
    return target


def rewrite(source, target, keys=(), tensors=()):
    """A copy of a file with some keys and tensors replaced. None removes one."""
    file = GgufFile(source)
    kept = {name: tensor for name, tensor in (file.tensors | dict(tensors)).items() if tensor is not None}
    planned = [PlannedTensor.copy_of(t, name) for name, t in kept.items()]
    write_gguf(target, {k: v for k, v in {**file.metadata, **dict(keys)}.items() if v is not None}, planned)
    return target


def split(source, prefix, max_tensors):
    files = plan_split(SourceModel.from_gguf(source), prefix, SplitOptions(max_tensors))
    write_files(files, [source])
    return list(files)


def load(path, **params):
    return api.llama_model_load_from_file(path, api.llama_model_params(**params))


def load_vocab(path):
    return api.llama_model_get_vocab(load(path, vocab_only=True))


def context(model, **params):
    return api.llama_init_from_model(model, api.llama_context_params(**params))


def batch_of(entries):
    """From (token, position, sequences, wants logits)."""
    entries = list(entries)
    batch = api.llama_batch_init(len(entries), 0, max(len(entry[2]) for entry in entries))
    for entry in entries:
        api.llama_batch_add(batch, *entry)
    return batch


def decode_all(ctx, tokens, sequence=0):
    """Continue a sequence, and return the logits of every token."""
    start = api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), sequence) + 1
    assert api.llama_decode(ctx, batch_of((t, start + i, [sequence], True) for i, t in enumerate(tokens))) == 0
    return api.llama_get_logits(ctx)


def logits_of(path, tokens, **params):
    return decode_all(context(load(path), **params), tokens)


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, logits):
    truth = log_softmax(reference)
    return float((np.exp(truth) * (truth - log_softmax(logits))).sum(-1).mean())


def relative_error(logits, reference):
    return float(np.linalg.norm(logits - reference) / np.linalg.norm(reference))
