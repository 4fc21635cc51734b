"""Gives a language model that was trained to rank by its answer a head for those answers alone."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.core.architecture import Architecture
from pyllama.core.pooling import Pooling
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant
from pyllama.ggml.quants import dequantize


def is_reranker(kind: type[Architecture], checkpoint: Checkpoint, name: str) -> bool:
    """Its config.json is a language model's, so only its names and the headings of its model card tell."""
    if not kind.hf_reranker:
        return False
    card = checkpoint.folder / "README.md"
    titles = [name, str(checkpoint.config.get("_name_or_path"))]
    if card.is_file():
        titles += re.findall(r"^# (\S+)", card.read_text("utf-8", "replace"), re.MULTILINE)
    return any(kind.hf_reranker.title in title.lower() for title in titles)


def reranker_keys(kind: type[Architecture]) -> dict[str, Any]:
    assert kind.hf_reranker
    return {
        f"{kind.name}.pooling_type": int(Pooling.RANK),
        f"{kind.name}.classifier.output_labels": list(kind.hf_reranker.answers),
        "tokenizer.chat_template.rerank": kind.hf_reranker.prompt,
    }


def answer_head(answers: Sequence[str], texts: list[str], tensors: Sequence[Tensor]) -> Tensor:
    """The answers' rows of the output."""
    named = {tensor.name: tensor for tensor in tensors}
    output = named.get("output.weight") or named["token_embd.weight"]
    step, rows = output.type.nbytes(output.shape[1]), []
    for answer in answers:
        if answer not in texts:
            raise ModelFileError(f"this reranker answers {answer!r}, for which its tokenizer has no token")
        start = texts.index(answer) * step
        rows.append(dequantize(output.storage.read(start, start + step), output.type).reshape(-1))
    return constant(np.stack(rows), name="cls.output.weight")
