"""A checked batch of tokens, and its division into micro-batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from pyllama.core.spec import ModelSpec
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.types import Array, Floats


@dataclass(slots=True)
class Batch:
    """A checked batch, as parallel lists. A token with several sequences is computed once, and its cell is shared."""

    tokens: list[int]
    positions: list[int]
    sequences: list[tuple[int, ...]]
    outputs: list[bool]
    embeddings: Floats | None = None  # a row for each token, whose id then does not count
    segments: list[int] | None = None
    mrope_positions: Array | None = None  # (3, tokens): by time, row and column, where they are not `positions`
    n_patches: int = 0  # as in `BatchRequest`

    def mark_segments(self, separator: int) -> None:
        """Tokens after the first separator of their sequence are in segment 1, and the others in 0."""
        separated: set[int] = set()
        self.segments = []
        for token, members in zip(self.tokens, self.sequences, strict=True):
            self.segments.append(int(members[0] in separated))
            if token == separator and self.embeddings is None:
                separated.update(members)

    def _part(self, start: int, stop: int) -> "Batch":
        part = slice(start, stop)
        embeddings = None if self.embeddings is None else self.embeddings[part]
        segments = self.segments and self.segments[part]
        mrope_positions = None if self.mrope_positions is None else self.mrope_positions[:, part]
        lists = self.tokens[part], self.positions[part], self.sequences[part], self.outputs[part]
        return Batch(*lists, embeddings, segments, mrope_positions, max(min(self.n_patches, stop) - start, 0))

    def patches_apart(self, size: int) -> list["Batch"]:
        """The micro-batches of an image: its patches, which have a graph of their own, and then its token."""
        return [*self._part(0, self.n_patches).micro_batches(size), self._part(self.n_patches, len(self.tokens))]

    def whole_sequences(self, size: int) -> Iterator["Batch"]:
        """For attention that is not causal. A micro-batch exceeds `size` rather than part a sequence's tokens."""
        for at, members in enumerate(self.sequences):
            if len(members) > 1:
                raise ArgumentError(f"token {at} is in several sequences, which needs causal attention")
        ends = {members: at + 1 for at, members in enumerate(self.sequences)}
        start = stop = reach = 0
        for at, members in enumerate(self.sequences):
            reach = max(reach, ends[members])
            if reach == at + 1:  # no sequence goes on past here
                if reach - start > size and stop > start:
                    yield self._part(start, stop)
                    start = stop
                stop = reach
        yield self._part(start, stop)

    def micro_batches(self, size: int) -> Iterable["Batch"]:
        return (self,) if len(self.tokens) == 1 else self._micro_batches(size)

    def _micro_batches(self, size: int) -> Iterator["Batch"]:
        """Shared tokens go by themselves, so that their cells are written before a sequence copies their page."""
        start, sequences = 0, self.sequences
        for stop in range(1, len(sequences) + 1):
            last, following = sequences[stop - 1], sequences[stop] if stop < len(sequences) else ()
            if not following or stop - start == size or (following != last and len(following) + len(last) > 2):
                yield self if stop - start == len(sequences) else self._part(start, stop)
                start = stop


class CachedSequences(Protocol):
    """What checking a batch needs of the page table."""

    def position_range(self, sequence: int) -> tuple[int, int]: ...

    def same(self, one: int, other: int) -> bool: ...


@dataclass(slots=True)
class BatchRequest:
    """A batch as the caller gave it. By default tokens continue sequence 0, and only the last has logits."""

    tokens: list[int]
    positions: list[int] | None = None
    sequences: list[tuple[int, ...]] | None = None
    outputs: list[bool] | None = None
    embeddings: Floats | None = None
    mrope_positions: Array | None = None
    is_atomic: bool = False  # it may exceed n_batch, and is kept whole or not at all
    causal: bool = True  # if not, its tokens see each other
    n_patches: int = 0  # the first embeddings, if they are for cross-attention. They have the position of the next.

    def checked(self, pages: CachedSequences, model: ModelSpec, all_outputs: bool) -> Batch:
        """Check the batch, and fill in its defaults. With `all_outputs`, every token has logits by default."""
        count, n_vocab, n_positions = len(self.tokens), model.hparams.n_vocab, model.n_positions
        if count == 0:
            raise ArgumentError("the batch is empty")
        if min(self.tokens) < 0 or max(self.tokens) >= n_vocab:
            at, token = next((at, token) for at, token in enumerate(self.tokens) if not 0 <= token < n_vocab)
            raise ArgumentError(f"token {at} of the batch has id {token}, but ids run from 0 to {n_vocab - 1}")
        if self.embeddings is not None and self.embeddings.shape != (shape := (count, model.n_embd_inp)):
            raise ArgumentError(f"the batch's embd has shape {self.embeddings.shape}, not {shape}")
        if self.mrope_positions is not None:
            if not model.mrope:
                raise ArgumentError(f"the batch has positions by row and column, which {model.name} does not take")
            if self.mrope_positions.min() < 0 or self.mrope_positions.max() >= n_positions:
                raise ArgumentError(f"the batch's positions by row and column must be from 0 to {n_positions - 1}")
        if self.n_patches and not model.cross_layers:
            raise ArgumentError(f"the projector is for a model with cross-attention layers, which {model.name} lacks")
        if self.n_patches and all_outputs:
            raise UnsupportedError(f"{model.name} gives no embeddings for an image, which it reads by cross-attention")
        sequences = self.sequences or [(0,)] * count
        positions = self._follow(sequences, pages, may_skip=bool(model.mrope))
        if min(positions) < 0 or max(positions) >= n_positions:
            span = f"{min(positions)} to {max(positions)}"
            raise ArgumentError(f"the batch has positions {span}, but this model has positions 0 to {n_positions - 1}")
        outputs = self.outputs or [all_outputs] * (count - 1) + [True]
        embedded = self.embeddings, None, self.mrope_positions, self.n_patches
        return Batch(self.tokens, positions, sequences, outputs, *embedded)

    def _follow(self, sequences: list[tuple[int, ...]], pages: CachedSequences, may_skip: bool) -> list[int]:
        """Each token's position, which must be the next in each of its sequences.

        If they `may_skip`, any later one will do, and embeddings may also repeat the last.
        """
        last_position: dict[int, int] = {}
        last_token: dict[int, int] = {}  # of this batch
        positions = []
        for at, members in enumerate(sequences):
            if not members:
                raise ArgumentError(f"token {at} of the batch belongs to no sequence")
            for member in members:
                if member not in last_position:
                    last_position[member] = pages.position_range(member)[1]
            first = members[0]
            for other in members[1:]:
                if last_token.get(other) != last_token.get(first) or not (
                    first in last_token or pages.same(first, other)
                ):
                    raise ArgumentError(f"token {at} is in sequences {first} and {other}, whose earlier tokens differ")
            expected = last_position[first] + (not 0 < at <= self.n_patches)
            position = expected if self.positions is None else self.positions[at]
            if may_skip:
                if position < (least := expected - (self.embeddings is not None)) and expected:
                    fault = f"sequence {first} continues at {least} or later"
                    raise ArgumentError(f"token {at} has position {position}, but {fault}")
            elif expected and position != expected:
                raise ArgumentError(f"token {at} has position {position}, but sequence {first} continues at {expected}")
            positions.append(position)
            for member in members:
                last_position[member], last_token[member] = position, at
        return positions
