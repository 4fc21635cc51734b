"""Chooses the draft tokens that a batch verifies beside its sampled tokens.

One is accepted only if the job's own sampler then picks it, so speculation changes no token and uses no random draw.
"""

import logging
import operator
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from pyllama.common.generation.job import Job
from pyllama.common.generation.prefix_cache import Slot, Slots
from pyllama.common.generation.prompt import as_tokens
from pyllama.common.generation.speculative.cost_model import AcceptanceRates, CostModel, DraftSource
from pyllama.common.generation.speculative.draft_tokens import DraftToken, Lookup, forced
from pyllama.core.model import Model
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError, ComputeError

if TYPE_CHECKING:
    from pyllama.common.generation.speculative.draft_model import DraftModel
    from pyllama.common.generation.speculative.mtp_drafter import MtpDrafter

log = logging.getLogger(__name__)

_ANY_DRAFT = DraftSource("model, before it has drafted", 0.7)
_GOOD_RATE = 0.6  # of acceptance, at which a grammar's or a lookup's draft spares the drafter its work
_GRAMMAR_SHARE = 0.02  # of decoding time, which asking grammars may take beyond what it saves
_MAX_CREDIT_TOKENS = 8
_TRIAL_TOKENS = 4  # of an MTP layer, which each reply verifies whatever their acceptance rate

Drafts = dict[int, list[DraftToken]]  # by sequence


@dataclass(frozen=True)
class Speculation:
    """The options of speculative decoding. Tokens that a grammar forces are always drafted, unless `n_max` is 0."""

    n_max: int = 16  # for one job in one batch
    lookup: Lookup | None = None
    draft: Context | None = None  # a small model's, with as many sequences, and used for nothing else
    mtp_layer: Model | None = None  # from `open_mtp_layer`, in place of `draft`

    def __post_init__(self) -> None:
        if not isinstance(self.n_max, int) or self.n_max < 0:
            raise ArgumentError(f"the most tokens to draft must be 0 or more, not {self.n_max!r:.40}")
        if self.draft and self.mtp_layer:
            raise ArgumentError("draft tokens can come from a draft model or from an MTP layer, but not from both")


class Speculator:
    """The planner of speculative decoding: drafts as many tokens as its cost model says give the most a second."""

    _drafter: "DraftModel | MtpDrafter | None" = None
    _mtp_drafter: "MtpDrafter | None" = None  # the same, if it is one

    def __init__(self, options: Speculation, context: Context, slots: Slots) -> None:
        self._options, self._context = options, context
        self._acceptance, self.costs, self._draft_costs = AcceptanceRates(), CostModel(), CostModel()
        self._proposed: Drafts = {}
        self._grammar_credit = 0.0  # seconds; asking a grammar can cost a good part of a token
        if options.draft:
            from pyllama.common.generation.speculative.draft_model import DraftModel

            self._drafter = DraftModel(options.draft, context.model.vocab, slots)
        elif options.mtp_layer and options.n_max:
            from pyllama.common.generation.speculative.mtp_drafter import MtpDrafter

            self._drafter = self._mtp_drafter = MtpDrafter(options.mtp_layer, context, slots)
        context.gives_states = self._mtp_drafter is not None

    def drafts(self, jobs: dict[int, Job], budget: int) -> dict[int, list[int]]:
        """Draft for jobs, by sequence, that have one token each to decode. The batch takes `budget` more tokens."""
        if self._grammar_credit < 0:
            self._grammar_credit += _GRAMMAR_SHARE * (self.costs.of(len(jobs)) or 0.0)
        limits = {sequence: min(self._options.n_max, job.max_draft_tokens()) for sequence, job in jobs.items()}
        self._proposed = proposed = {at: self._cheap_draft(jobs[at], n) for at, n in limits.items() if n > 0}
        spent, on_trial = 0.0, [at for at in proposed if self._mtp_drafter and jobs[at].reply.drafted < _TRIAL_TOKENS]
        if self._drafter and budget > 0:
            try:
                spent = self._run_drafter(self._drafter, jobs, limits, on_trial, budget)
            except ComputeError as error:
                self._give_up(error)
        if not any(proposed.values()):
            return {}
        ranked = self._ranked()[:budget]
        count, _ = self._best([probability for probability, _ in ranked], len(jobs), spent)
        chosen = [sequence for _, sequence in ranked[:count]]
        chosen += [at for at in on_trial if proposed[at] and at not in chosen][: budget - count]
        return {at: [drafted.token for drafted in proposed[at][: chosen.count(at)]] for at in set(chosen)}

    def follow(self, slot: Slot, start: int, row: int) -> None:
        """Tell the drafter that the batch decoded the slot's tokens from `start` on, beginning at that row."""
        if self._mtp_drafter and not (slot.job and slot.job.has_media) and (count := len(slot.tokens) - start) > 0:
            try:
                self._mtp_drafter.follow(
                    slot.sequence, as_tokens(slot.tokens).copy(), self._context.outputs.states[row:][:count]
                )
            except ComputeError as error:
                self._give_up(error)

    def _give_up(self, error: ComputeError) -> None:
        log.warning("the %s is no longer used, because %s", "MTP layer" if self._mtp_drafter else "draft model", error)
        self._drafter = self._mtp_drafter = None
        self._context.gives_states = False

    def learn(self, sequence: int, sampled: list[int]) -> None:
        """Update the acceptance rates from the sampled tokens, which judge one more draft token than was verified."""
        for (token, source), actual in zip(self._proposed.pop(sequence, ()), sampled, strict=False):
            self._acceptance.note(source, token == actual)
            if source.name == "model":
                self._acceptance.note(_ANY_DRAFT, token == actual)
            if source.name == "grammar" and len(sampled) > 1:
                saved = (self.costs.of(1) or 0.0) / 2
                self._grammar_credit = min(self._grammar_credit + saved, _MAX_CREDIT_TOKENS * saved)

    def _cheap_draft(self, job: Job, n_max: int) -> list[DraftToken]:
        """Draft without a model: the tokens that a grammar forces, or else those of the lookup."""
        lookup, draft = self._options.lookup, []
        if self._grammar_credit >= 0 and job.sampler.can_force:
            started = time.perf_counter()
            draft = forced(job.sampler, n_max)
            self._grammar_credit -= time.perf_counter() - started
        return draft or (lookup(job.text(), n_max) if lookup else [])

    def _cumulative_rates(self, draft: list[DraftToken]) -> list[float]:
        """For each draft token, the probability that it and all before it are accepted."""
        return list(accumulate((self._acceptance.of(source) for _, source in draft), operator.mul))

    def _ranked(self) -> list[tuple[float, int]]:
        """Each draft token's probability, with its sequence, highest first."""
        rates = [(rate, at) for at, draft in self._proposed.items() for rate in self._cumulative_rates(draft)]
        return sorted(rates, reverse=True)

    def _best(self, probabilities: list[float], n_jobs: int, spent: float) -> tuple[int, float]:
        """How many draft tokens of these probabilities to verify, and the tokens a second to expect."""
        gains = enumerate(accumulate(probabilities, initial=float(n_jobs)))
        rates = [gain / (self._cost(n_jobs + count) + spent) for count, gain in gains]
        return rates.index(max(rates)), max(rates)

    def _cost(self, size: int) -> float:
        return self.costs.of(size) or float(size)  # until a batch has been timed, nothing pays

    def _run_drafter(
        self,
        drafter: "DraftModel | MtpDrafter",
        jobs: dict[int, Job],
        limits: dict[int, int],
        on_trial: list[int],
        budget: int,
    ) -> float:
        """Add the drafter's tokens, a round at a time while more pay. The result is the seconds spent."""
        proposed, spent = self._proposed, 0.0
        pending = [at for at, own in proposed.items() if not own or self._acceptance.of(own[0].source) < _GOOD_RATE]
        if self._mtp_drafter:  # it reads a token at each position, and an image has none
            pending = [at for at in pending if not jobs[at].has_media]
        pending = pending[:budget]  # a token that the batch cannot verify would cost its pass and teach nothing
        rounds = min(self._options.n_max, budget // max(len(pending), 1))
        proposed |= {sequence: [] for sequence in pending}
        if not pending or not self._more_pays(pending, len(jobs), rounds, spent):
            self._acceptance.fade(_ANY_DRAFT)
            self._draft_costs.age()
            if not (pending := [at for at in pending if at in on_trial]):
                return spent
        texts = drafter.catch_up({sequence: jobs[sequence].text() for sequence in pending}, self._options.n_max)
        for depth in range(1, rounds + 1):
            started, reused = time.perf_counter(), drafter.context.timings.programs_reused
            tokens = dict(drafter.draft(texts)) if texts else {}
            if not tokens:
                break
            if drafter.context.timings.programs_reused > reused:  # else it was also compiled
                self._draft_costs.note(len(texts), time.perf_counter() - started)
            spent += self._draft_costs.of(len(texts)) or 0.0
            for sequence, drafted in tokens.items():
                proposed[sequence].append(drafted)
            texts = {at: [*texts[at], drafted.token] for at, drafted in tokens.items() if depth < limits[at]}
            if not self._more_pays(list(texts), len(jobs), rounds - depth, spent):
                break
        return spent

    def _more_pays(self, sequences: list[int], n_jobs: int, rounds: int, spent: float) -> bool:
        """Whether some number of rounds, at the usual acceptance rate, beats stopping now."""
        probabilities = [probability for probability, _ in self._ranked()]
        _, rate = self._best(probabilities, n_jobs, spent)
        gain, size, usual = n_jobs + sum(probabilities), n_jobs + len(probabilities), self._acceptance.of(_ANY_DRAFT)
        last = sum([1.0, *self._cumulative_rates(self._proposed[sequence])][-1] for sequence in sequences)
        for _ in range(rounds if sequences else 0):
            last *= usual
            gain, size, spent = gain + last, size + len(sequences), spent + (self._draft_costs.of(len(sequences)) or 0)
            if gain / (self._cost(size) + spent) > rate:
                return True
        return False
