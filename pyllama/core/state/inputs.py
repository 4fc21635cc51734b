"""The part of saved state that holds the sequences' encoded inputs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from pyllama.core.running.context import Context
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.core.state.container import Section, UnpackedState, count, require
from pyllama.errors import ContextFullError, StateError
from pyllama.ggml.types import Floats

_FLOAT = np.dtype("<f4")


def saved_inputs(context: Context, sequence: int | None) -> tuple[dict[str, Any], dict[str, Section]]:
    """What they add to the header, and their sections. An input that sequences share is saved once."""
    if not isinstance(context, EncoderDecoderContext):
        return {}, {}
    readers: dict[int, list[int]] = {}
    sections: dict[str, Section] = {}
    for member, states in sorted(context.inputs.items()):
        if sequence in (None, member):
            if id(states) not in readers:
                sections[f"input.{len(readers)}"] = Section(states.nbytes, partial(np.asarray, states, _FLOAT))
            readers.setdefault(id(states), []).append(member if sequence is None else 0)
    return {"inputs": list(readers.values())}, sections


def read_inputs(context: Context, state: UnpackedState, sequence: int | None) -> dict[int, Floats]:
    """By the sequence that each goes to."""
    if not isinstance(context, EncoderDecoderContext):
        return {}
    inputs: dict[int, Floats] = {}
    with state.parsing():
        for at, readers in enumerate(state.header["inputs"]):
            states = state.read(f"input.{at}").view(_FLOAT).astype(np.float32).reshape(-1, context.model.hparams.n_embd)
            require(len(states), "an input is empty")
            inputs |= {count(member, 2**31 if sequence is None else 0): states for member in readers}
        has_cells = {entry["id"] for entry in state.header["sequences"] if entry["cells"]}
        require(has_cells <= inputs.keys(), "a sequence has cells, but no input")
    if (longest := max(map(len, inputs.values()), default=0)) > context.max_seq_len:
        raise ContextFullError(f"{state.name} has an input of {longest} tokens, but n_ctx is {context.max_seq_len}")
    if (last := max(inputs, default=0)) >= context.options.n_seq_max:
        raise StateError(f"{state.name} has sequence {last}, but n_seq_max is {context.options.n_seq_max}")
    return inputs if sequence is None or not inputs else {sequence: inputs[0]}


def replace_inputs(context: Context, inputs: Mapping[int, Floats], sequence: int | None) -> None:
    if isinstance(context, EncoderDecoderContext):
        kept = {member: states for member, states in context.inputs.items() if sequence not in (None, member)}
        context.inputs = {**kept, **inputs}
