"""A Llama's own sequence of tokens: evaluating, sampling from it, and saving it."""

from collections import deque
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pyllama.common.generation import GenerationParams
from pyllama.common.generation.params import build_sampler
from pyllama.common.generation.prompt import Cell, MediaCell, has_media, require_text, text_only
from pyllama.common.generation.slots import common_length
from pyllama.common.llama.base import LlamaBase
from pyllama.common.llama.calls import GenerateCall, SampleCall
from pyllama.common.llama.extras import LlamaState, Tokens
from pyllama.common.llama.keywords import takes
from pyllama.core.sampling.base import RANDOM_SEED, Sampler
from pyllama.core.sampling.logits import Logits, whole_row
from pyllama.errors import ArgumentError, CancelledError
from pyllama.ggml.buffer import reserve
from pyllama.ggml.types import Floats
from pyllama.runtime.state import get_state, set_state

_SAMPLE_ORDER = """top_k top_p min_p typical_p temp repeat_penalty frequency_penalty presence_penalty tfs_z
    mirostat_mode mirostat_eta mirostat_tau penalize_nl logits_processor grammar idx"""
_GENERATE_ORDER = """tokens top_k top_p min_p typical_p temp repeat_penalty reset frequency_penalty presence_penalty
    tfs_z mirostat_mode mirostat_tau mirostat_eta penalize_nl logits_processor stopping_criteria grammar"""


class Stepping(LlamaBase):
    def _opened(self) -> None:
        self._tokens: list[Cell] = []
        self._scored: list[Cell] = []  # the tokens that the rows of `scores` are for
        self._last: tuple[list[Cell], Logits] | None = None  # some tokens, and the logits of their last
        self._adapters = b""  # the fingerprint of those that the logits above were computed with
        self._sampling: tuple[str, list[Cell], Sampler] | None = None  # its arguments, and the tokens it has seen

    @property
    def n_tokens(self) -> int:
        """Setting it lower rewinds."""
        return len(self._tokens)

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        if not 0 <= count <= len(self._tokens):
            raise ArgumentError(f"n_tokens can be set from 0 to {len(self._tokens)}, not to {count}")
        self._tokens = self._tokens[:count]

    @property
    def input_ids(self) -> Tokens:
        """With -1 for each token of an image."""
        return np.array(self.eval_tokens, np.int32)

    _input_ids = input_ids

    @cached_property
    def _table(self) -> Floats:
        return reserve(4 * self.n_ctx() * self.n_vocab()).view(np.float32).reshape(self.n_ctx(), -1)

    @property
    def scores(self) -> Floats:
        """(n_ctx, n_vocab). Under `logits_all` each evaluated token has its row, and otherwise the last."""
        if self._tokens:
            self._table[self.n_tokens - 1] = whole_row(self._evaluate(self._tokens))
        return self._table

    @property
    def _scores(self) -> Floats:
        return self.scores[: self.n_tokens]

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(-1 if isinstance(cell, MediaCell) else cell for cell in self._tokens)

    @property
    def eval_logits(self) -> deque[list[float]]:
        return deque(self._scores[0 if self._options.logits_all else -1 :].tolist())

    def reset(self) -> None:
        """Start a new sequence. What is cached stays, for any prompt that starts the same way."""
        self._tokens, self._sampling = [], None

    def eval(self, tokens: Sequence[int]) -> None:
        """Add tokens to the sequence."""
        if len(tokens):
            extended = [*self._tokens, *self._prompt_tokens(tokens)]
            self._evaluate(extended)
            self._tokens = extended

    def _history(self) -> list[int]:
        return text_only(self._tokens)

    def _sampler(self, call: SampleCall) -> Sampler:
        return build_sampler(call.params(call.temp, self._seed, self.last_n_tokens_size, self._history), self._vocab)

    def _evaluate(self, tokens: list[Cell]) -> Logits:
        """The logits that follow `tokens`."""
        if (adapters := self.engine.context.adapter_fingerprint) != self._adapters:
            self._adapters, self._scored, self._last = adapters, [], None
        keeps_all = self._options.logits_all
        first = common_length(self._scored, tokens) if keeps_all else len(tokens)
        if self._last and self._last[0] == tokens and first == len(tokens):
            return self._last[1]
        del self._scored[first:]
        if has_media(tokens[first + 1 :]):  # only an image's last token has logits, so the rows start there
            last = max(at for at, token in enumerate(tokens) if isinstance(token, MediaCell))
            self._table[first:last], self._scored, first = 0, tokens[:last], last
        self._last = None  # or logits that are on a device would be downloaded before the next overwrite them

        def watch(position: int, logits: Floats) -> None:
            if position == len(self._scored):
                self._table[position] = logits
                self._scored.append(tokens[position])

        start = min(first, len(tokens) - 1)
        params = GenerationParams(
            max_tokens=0, watch=watch if keeps_all else None, watch_from=start, returns_logits=True
        )
        [reply] = self.engine.run([(tokens, params)])
        if reply.logits is None:
            raise CancelledError("the evaluation was cancelled")
        self._last, reply.logits = (tokens, reply.logits), None
        return self._last[1]

    @takes(SampleCall, _SAMPLE_ORDER)
    def sample(self, call: SampleCall) -> int:
        """A token to follow the sequence, or its token `idx`. A sampler lasts while its own picks are evaluated."""
        tokens = self._tokens if call.idx is None else self._tokens[: call.idx + 1 or None]
        if not tokens:
            raise ArgumentError("there is nothing to sample from: call eval first")
        key = repr((vars(call) | {"idx": None}, self._seed))
        last = self._sampling
        sampler = last[2] if last and last[:2] == (key, tokens) else self._sampler(call)
        token = sampler.sample(self._evaluate(tokens))
        self._sampling = key, [*tokens, token], sampler
        return token

    @takes(GenerateCall, _GENERATE_ORDER)
    def generate(self, call: GenerateCall) -> Generator[int, Sequence[int] | None, None]:
        """Tokens without end, past any that ends generation. Tokens that are sent in follow the last one given."""
        sampler, should_stop = self._sampler(call), call.stop_rule()
        if call.reset:
            self.reset()
        added, epoch = list(call.tokens), self.engine.epoch
        while True:
            if self.engine.epoch != epoch:
                raise CancelledError("the generation was cancelled")
            self.eval(added)
            token = sampler.sample(self._evaluate(self._tokens))
            if should_stop and should_stop(self._history(), whole_row(self._evaluate(self._tokens))):
                return
            sent = yield token
            added = [token, *(() if sent is None else sent)]

    def save_state(self) -> LlamaState:
        """The sequence, with its cache."""
        tokens = self._tokens
        require_text(tokens, "save_state")
        if tokens:
            self._last = None  # so that the cache is sure to hold them
            self._evaluate(tokens)
        data = self.engine.export(tokens, lambda sequence, _: get_state(self.engine.context, sequence))
        scores = self._scores.copy() if self._options.logits_all else np.empty((0, self.n_vocab()), np.float32)
        return LlamaState(self.input_ids, scores, len(tokens), data, len(data), self._seed)

    def load_state(self, state: LlamaState) -> None:
        """State that is damaged, or from another model, raises and leaves the sequence as it was."""
        if not isinstance(state, LlamaState):
            raise ArgumentError(f"expected a LlamaState, but got {state!r:.60}")
        tokens = self._prompt_tokens(state.input_ids[: state.n_tokens].tolist())

        def load(sequence: int) -> list[int]:
            set_state(self.engine.context, state.llama_state, sequence)
            return tokens

        self.engine.restore(len(tokens), load)
        self._tokens, self._sampling = list(tokens), None
        if state.seed != RANDOM_SEED:  # a state with no seed leaves this object's
            self.set_seed(state.seed)

    @staticmethod
    def logits_to_logprobs(logits: Any, axis: int = -1) -> Floats:
        shifted = np.asarray(logits, np.float32) - np.max(logits, axis, keepdims=True).astype(np.float32)
        result: Floats = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        return result

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_length(list(a), list(b))
