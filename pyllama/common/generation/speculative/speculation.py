"""Chooses the guesses that a batch checks beside its sure tokens.

A guess is right only if the job's own sampler then picks it, so speculation changes no token and uses no random draw.
"""

import logging
import operator
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from pyllama.api.context import llama_context, llama_init_from_model
from pyllama.api.model import core_model, llama_model
from pyllama.common.generation.job import Job
from pyllama.common.generation.slots import Slot, Slots
from pyllama.common.generation.speculative.cost_model import AcceptanceRates, Costs, DraftSource
from pyllama.common.generation.speculative.draft_tokens import DraftToken, Lookup, forced
from pyllama.core.model import Model
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError, ComputeError
from pyllama.files import StrPath
from pyllama.runtime.context import draft_params as draft_params
from pyllama.runtime.model import open_mtp_layer
from pyllama.runtime.params import llama_context_params, llama_model_params

if TYPE_CHECKING:
    from pyllama.common.generation.speculative.draft_model import DraftModel
    from pyllama.common.generation.speculative.mtp_drafter import MtpDrafter

log = logging.getLogger(__name__)

_ANY_DRAFT = DraftSource("model, before it has guessed", 0.7)
_SURE_ENOUGH = 0.6  # of a first free guess, for the draft model not to be asked
_GRAMMAR_SHARE = 0.02  # of decoding time, which asking grammars may take beyond what it saves
_MAX_CREDIT_TOKENS = 8
_TRIAL_GUESSES = 4  # of an MTP layer, which each reply checks whatever they promise

Drafts = dict[int, list[DraftToken]]  # by sequence


@dataclass(frozen=True)
class Speculation:
    """Tokens that a grammar forces are always guessed, unless `most` is 0."""

    most: int = 16  # for one job in one batch
    lookup: Lookup | None = None
    draft: Any = None  # a small model's, with as many sequences, and used for nothing else
    prediction: Model | None = None  # from `mtp_layer`, in place of `draft`

    def __post_init__(self) -> None:
        if not isinstance(self.most, int) or self.most < 0:
            raise ArgumentError(f"the most tokens to draft must be 0 or more, not {self.most!r:.40}")
        if self.draft and self.prediction:
            raise ArgumentError("guesses can come from a draft model or from an MTP layer, but not from both")


def draft_context(model: llama_model, like: llama_context_params) -> llama_context:
    """For `Speculation.draft`, beside a context that was made with `like`."""
    return llama_init_from_model(model, draft_params(like))


def mtp_layer(model: llama_model, params: llama_model_params, path: StrPath | None = None) -> Model:
    """For `Speculation.prediction`: loads the model's own, or else that of the file at `path`."""
    return open_mtp_layer(core_model(model), params, path)


class Speculator:
    """Drafts as many tokens as give the most a second, by what it has measured so far."""

    _model: "DraftModel | MtpDrafter | None" = None
    _predictor: "MtpDrafter | None" = None  # the same, if it is one

    def __init__(self, options: Speculation, context: Context, slots: Slots) -> None:
        self._options, self._context = options, context
        self._chances, self.costs, self._draft_costs = AcceptanceRates(), Costs(), Costs()
        self._made: Drafts = {}
        self._grammar_credit = 0.0  # seconds; asking a grammar can cost a good part of a token
        if options.draft:
            from pyllama.common.generation.speculative.draft_model import DraftModel

            self._model = DraftModel(options.draft, context.model.vocab, slots)
        elif options.prediction and options.most:
            from pyllama.common.generation.speculative.mtp_drafter import MtpDrafter

            self._model = self._predictor = MtpDrafter(options.prediction, context, slots)
        context.gives_states = self._predictor is not None

    def drafts(self, jobs: dict[int, Job], room: int) -> dict[int, list[int]]:
        """For jobs, by sequence, that have one token each to read. The batch has room for `room` more."""
        if self._grammar_credit < 0:
            self._grammar_credit += _GRAMMAR_SHARE * (self.costs.of(len(jobs)) or 0.0)
        most = {sequence: min(self._options.most, job.max_draft_tokens()) for sequence, job in jobs.items()}
        self._made = made = {at: self._free_guesses(job, most[at]) for at, job in jobs.items() if most[at] > 0}
        spent, on_trial = 0.0, [at for at in made if self._predictor and jobs[at].reply.drafted < _TRIAL_GUESSES]
        if self._model and room > 0:
            try:
                spent = self._ask(self._model, jobs, most, on_trial, room)
            except ComputeError as error:
                self._give_up(error)
        if not any(made.values()):
            return {}
        ranked = self._ranked()[:room]
        count, _ = self._best([chance for chance, _ in ranked], len(jobs), spent)
        chosen = [sequence for _, sequence in ranked[:count]]
        chosen += [at for at in on_trial if made[at] and at not in chosen][: room - count]
        return {at: [guess.token for guess in made[at][: chosen.count(at)]] for at in set(chosen)}

    def follow(self, slot: Slot, start: int, row: int) -> None:
        """The batch read the slot's tokens from `start` on, beginning at that row, and perhaps wrong guesses after."""
        if self._predictor and not (slot.job and slot.job.has_images) and (count := len(slot.tokens) - start) > 0:
            try:
                self._predictor.follow(slot.sequence, slot.tokens.copy(), self._context.outputs.states[row:][:count])
            except ComputeError as error:
                self._give_up(error)

    def _give_up(self, error: ComputeError) -> None:
        log.warning("the %s is no longer used, because %s", "MTP layer" if self._predictor else "draft model", error)
        self._model = self._predictor = None
        self._context.gives_states = False

    def learn(self, sequence: int, picked: list[int]) -> None:
        """`picked` is what the batch gave. It shows whether one more guess was right than the batch checked."""
        for (token, clue), actual in zip(self._made.pop(sequence, ()), picked, strict=False):
            self._chances.note(clue, token == actual)
            if clue.source == "model":
                self._chances.note(_ANY_DRAFT, token == actual)
            if clue.source == "grammar" and len(picked) > 1:
                saved = (self.costs.of(1) or 0.0) / 2
                self._grammar_credit = min(self._grammar_credit + saved, _MAX_CREDIT_TOKENS * saved)

    def _free_guesses(self, job: Job, most: int) -> list[DraftToken]:
        lookup, guesses = self._options.lookup, []
        if self._grammar_credit >= 0 and job.request.sampler.can_force:
            started = time.perf_counter()
            guesses = forced(job.request.sampler, most)
            self._grammar_credit -= time.perf_counter() - started
        return guesses or (lookup(job.text(), most) if lookup else [])

    def _reach(self, guesses: list[DraftToken]) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        return list(accumulate((self._chances.of(clue) for _, clue in guesses), operator.mul))

    def _ranked(self) -> list[tuple[float, int]]:
        chances = [(chance, sequence) for sequence, own in self._made.items() for chance in self._reach(own)]
        return sorted(chances, reverse=True)

    def _best(self, chances: list[float], sure: int, spent: float) -> tuple[int, float]:
        """How many of these guesses to check, and the tokens a second to expect."""
        gains = enumerate(accumulate(chances, initial=float(sure)))
        rates = [gain / (self._cost(sure + count) + spent) for count, gain in gains]
        return rates.index(max(rates)), max(rates)

    def _cost(self, size: int) -> float:
        return self.costs.of(size) or float(size)  # until a batch has been timed, nothing pays

    def _ask(
        self,
        model: "DraftModel | MtpDrafter",
        jobs: dict[int, Job],
        most: dict[int, int],
        on_trial: list[int],
        room: int,
    ) -> float:
        """Add the draft model's guesses, a round at a time while more pay. The result is the seconds spent."""
        made, spent = self._made, 0.0
        unsure = [at for at, own in made.items() if not own or self._chances.of(own[0].clue) < _SURE_ENOUGH]
        if self._predictor:  # it reads a token at each position, and an image has none
            unsure = [at for at in unsure if not jobs[at].has_images]
        unsure = unsure[:room]  # a guess that the batch has no room to check would cost its pass and teach nothing
        rounds = min(self._options.most, room // max(len(unsure), 1))
        made |= {sequence: [] for sequence in unsure}
        if not unsure or not self._more_pays(unsure, len(jobs), rounds, spent):
            self._chances.fade(_ANY_DRAFT)
            self._draft_costs.age()
            if not (unsure := [at for at in unsure if at in on_trial]):
                return spent
        texts = model.catch_up({sequence: jobs[sequence].text() for sequence in unsure}, self._options.most)
        for depth in range(1, rounds + 1):
            started, reused = time.perf_counter(), model.programs_reused
            guesses = dict(model.guess(texts)) if texts else {}
            if not guesses:
                break
            if model.programs_reused > reused:  # else it was also compiled
                self._draft_costs.note(len(texts), time.perf_counter() - started)
            spent += self._draft_costs.of(len(texts)) or 0.0
            for sequence, guess in guesses.items():
                made[sequence].append(guess)
            texts = {at: [*texts[at], guess.token] for at, guess in guesses.items() if depth < most[at]}
            if not self._more_pays(list(texts), len(jobs), rounds - depth, spent):
                break
        return spent

    def _more_pays(self, sequences: list[int], sure: int, rounds: int, spent: float) -> bool:
        """Whether some number of rounds, with guesses as good as usual, beats stopping now."""
        chances = [chance for chance, _ in self._ranked()]
        _, rate = self._best(chances, sure, spent)
        gain, size, usual = sure + sum(chances), sure + len(chances), self._chances.of(_ANY_DRAFT)
        last = sum([1.0, *self._reach(self._made[sequence])][-1] for sequence in sequences)
        for _ in range(rounds if sequences else 0):
            last *= usual
            gain, size, spent = gain + last, size + len(sequences), spent + (self._draft_costs.of(len(sequences)) or 0)
            if gain / (self._cost(size) + spent) > rate:
                return True
        return False
