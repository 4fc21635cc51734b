"""Sampling from a diffusion model: a reply starts as mask tokens, and each step unmasks those it is surest of."""

from collections import deque
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.common.generation.job import Job
from pyllama.common.generation.params import DiffusionParams, GenerationParams, UnmaskingOrder
from pyllama.common.generation.prompt import as_tokens
from pyllama.core.batch import BatchRequest
from pyllama.core.layers.diffusion import DiffusionTransformer
from pyllama.core.running.context import Context
from pyllama.core.running.outputs import DeferredLogits
from pyllama.core.sampling.base import RANDOM_SEED
from pyllama.errors import CancelledError, LlamaError, UnsupportedError
from pyllama.ggml.types import Floats, ceil_div

_USUAL_EPS, _MAX_USUAL_STEPS, _MIN_USUAL_LENGTH = 1e-3, 256, 128


def timestep_counts(length: int, steps: int, eps: float) -> Iterator[int]:
    """How many tokens each step unmasks, as time falls evenly from 1 to `eps`. The last step takes the rest."""
    for step in range(steps - 1):
        count = int(length * (1 - eps) / (steps - step * (1 - eps)))
        length -= count
        yield count
    yield length


def schedule(length: int, steps: int, eps: float, block_length: int) -> list[tuple[int, int]]:
    """For each step that unmasks anything: how many of the reply's first tokens it chooses among, and how many."""
    if not block_length:
        return [(length, count) for count in timestep_counts(length, steps, eps) if count]
    plan = []
    for start in range(0, length, block_length):
        size = min(block_length, length - start)
        own = min(ceil_div(steps * size, length), size)
        plan += [(start + size, size // own + (step < size % own)) for step in range(own)]
    return plan


def confidence(logits: Floats, token: int, order: int) -> float:
    """By the model's own probabilities, which filters and temperature have not changed."""
    weights = np.exp(logits - logits.max())
    p = weights / weights.sum()
    if order == UnmaskingOrder.ENTROPY:
        return float(p @ np.log(p + 1e-10))
    if order == UnmaskingOrder.MARGIN:
        second, first = np.partition(p, -2)[-2:]
        return float(first - second)
    return float(p[token])


class Canvas:
    """A job's reply, with its masks, and the steps that are left."""

    def __init__(self, job: Job, length: int, mask: int, block_length: int) -> None:
        own, sampling = job.params.diffusion, job.params.sampling
        self.tokens = [mask] * length
        steps = min(own.steps or _MAX_USUAL_STEPS, length)
        block_length = own.block_length or (0 if own.eps else block_length)
        self.plan = deque(schedule(length, steps, own.eps or _USUAL_EPS, block_length))
        self.n_steps = len(self.plan)
        seed = sampling.seed % (RANDOM_SEED + 1) if sampling else 0
        self.random = np.random.default_rng(None if seed == RANDOM_SEED else int(seed))


class Unmasker:
    """How the engine serves a diffusion model. Each step reads a job's whole text, and nothing is cached."""

    def __init__(self, context: Context) -> None:
        model = context.model.architecture
        assert isinstance(model, DiffusionTransformer)
        self._context, self._model, self._mask = context, model, context.model.vocab.roles.tokens["mask"]
        self._canvases: WeakKeyDictionary[Job, Canvas] = WeakKeyDictionary()

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{what} is not supported for {self._model.name}, a diffusion model")

    def check(self, params: GenerationParams) -> None:
        """Tokens are not chosen in order, so nothing can follow them one by one."""
        if self._mask < 0:
            raise UnsupportedError("this diffusion model cannot write: its file has no tokenizer.ggml.mask_token_id")
        asked = {
            "a grammar, a JSON schema or a tool": params.constraint,
            "a reasoning budget": params.reasoning_budget >= 0,
            "a logits processor or a stopping criterion": params.wrap_sampler or params.stop_rule,
            "asking for probabilities": params.logprobs is not None or params.prompt_logprobs,
            "asking for logits": params.on_logits or params.returns_logits,
            "shifting the context": params.n_keep is not None,
        }
        if refused := next((what for what, given in asked.items() if given), None):
            raise self.refusal(refused)

    def step(self, jobs: Iterable[Job]) -> int:
        """Take one step for each job that is not paused. The result is how many those are."""
        ready = [job for job in jobs if not job.is_paused]
        for job in ready:
            try:
                self._advance(job)
            except CancelledError:
                job.end("cancelled")
            except LlamaError as error:
                job.end("failed", error)
        return len(ready)

    def _length(self, job: Job) -> int:
        """As in llama.cpp, the prompt and the reply usually fill a micro-batch."""
        params, n_prompt = job.params, len(job.prompt)
        length = params.diffusion.length or max(self._context.options.n_ubatch - n_prompt, _MIN_USUAL_LENGTH)
        return min(length, self._context.max_seq_len - n_prompt, length if params.max_tokens < 0 else params.max_tokens)

    def _advance(self, job: Job) -> None:
        if job not in self._canvases:
            self._canvases[job] = Canvas(job, self._length(job), self._mask, self._model.block_length)
        canvas, on_step = self._canvases[job], job.params.diffusion.on_step
        if canvas.plan:
            self._unmask(job, canvas, *canvas.plan[0])
            canvas.plan.popleft()
        settled = canvas.tokens[: [*canvas.tokens, self._mask].index(self._mask)]
        if on_step:
            on_step(canvas.n_steps - len(canvas.plan), canvas.n_steps, canvas.tokens)
            if canvas.plan and self._context.model.vocab.roles.eog.isdisjoint(settled):
                return  # the reply would be drawn over
        for token in settled[len(job.reply.tokens) :]:
            if not job.reply.finish_reason:
                job.take(token)
        if not (canvas.plan or job.reply.finish_reason):
            is_full = len(job.tokens) == self._context.max_seq_len and job.params.max_tokens != 0
            job.end("context full" if is_full else "token limit")

    def _unmask(self, job: Job, canvas: Canvas, end: int, count: int) -> None:
        own = job.params.diffusion
        places = [at for at in range(end) if canvas.tokens[at] == self._mask]
        is_random = own.order in (UnmaskingOrder.ORIGIN, UnmaskingOrder.RANDOM)
        if is_random:
            places = sorted(canvas.random.choice(places, count, replace=False).tolist())
        tokens, scores = [], []
        for logits in self._guided_logits(list(map(int, as_tokens(job.prompt))), canvas.tokens, places, own):
            logits[self._mask] = -np.inf
            candidates = job.sampler.apply_to_row(logits)
            tokens.append(int(candidates.id[candidates.selected]))
            scores.append(0.0 if is_random else confidence(logits, tokens[-1], own.order))
        # The largest scores under Gumbel noise are a draw, without replacement, from their softmax.
        noisy = np.array(scores) + own.order_temp * canvas.random.gumbel(size=len(scores))
        for best in np.argsort(-noisy, kind="stable")[:count]:
            canvas.tokens[places[best]] = tokens[best]

    def _guided_logits(
        self, prompt: list[int], reply: list[int], places: list[int], own: DiffusionParams
    ) -> Iterator[Floats]:
        """A new row for each place. Classifier-free guidance moves it away from that under a masked prompt."""
        rows = [len(prompt) + at - self._model.shifts_logits for at in places]
        prompted = self._logits(prompt + reply, rows)
        if not own.cfg_scale:
            return (row.copy() for row in prompted)
        bare = self._logits([self._mask] * len(prompt) + reply, rows)
        return (row + np.float32(own.cfg_scale) * (row - other) for row, other in zip(prompted, bare, strict=True))

    def _logits(self, tokens: list[int], rows: list[int]) -> DeferredLogits:
        context = self._context
        if (states := context.hidden_states(BatchRequest(tokens), (-1,))) is None:
            raise CancelledError("the abort callback stopped the computation")
        return DeferredLogits(states[0][rows], context.heads, context.model.hparams.n_vocab)
