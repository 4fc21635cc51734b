"""One run of llama-cli: its engine, and how each reply is made and shown."""

import argparse
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from pyllama.common.generation import Engine, Job, Limits, Request
from pyllama.common.generation.media import ImageCell
from pyllama.common.sampling import SamplingOptions
from pyllama.core.grammar import Constraint, constrained
from pyllama.core.sampling.base import Sampler
from pyllama.core.tokenizer import Vocab
from pyllama.progress import report

from ..console import note, stream, write
from .line_input import LineInput

if TYPE_CHECKING:
    from pyllama.common.prompt_cache import PromptCache


class Turn(NamedTuple):
    prompt: list[int]
    constraint: Constraint | None
    echo: str = ""
    stops: Sequence[str] = ()
    shown: Container[int] = ()
    present: Callable[[Iterator[str]], Iterable[str]] = iter  # from the reply's text to what is printed


def _listing(vocab: Vocab, prompt: list[int]) -> Iterator[str]:
    for token in prompt:
        if isinstance(token, ImageCell):
            yield f"{'':6} -> {token.chunk.n_tokens} tokens of an image"
        elif token >= 0:
            yield f"{token:6} -> {vocab.piece(token, True).decode(errors='replace')!r}"


@dataclass
class Session:
    args: argparse.Namespace
    engine: Engine
    sampling: SamplingOptions
    limits: Limits
    constraint: Constraint | None
    cache: "PromptCache | None"
    keyboard: LineInput | None  # None if there will be one reply only

    def _sampler(self, turn: Turn) -> Sampler:
        """A new one for each reply, which then depends on its prompt and seed alone."""
        chain = self.sampling.chain(self.engine.vocab)
        for token in self.engine.history(turn.prompt):
            chain.accept(token)
        return constrained(chain, self.engine.vocab, turn.constraint) if turn.constraint else chain

    def settle_keep(self, prompt: list[int]) -> None:
        """A shift always keeps BOS, and --keep -1 stands for the first prompt."""
        if (keep := self.limits.keep) is not None:
            keep = min(len(prompt), self.engine.room - 2) if keep < 0 else keep
            self.limits = replace(self.limits, keep=max(keep, int(prompt[:1] == [self.engine.vocab.bos])))

    def reply(self, turn: Turn) -> Job:
        """Stream one reply. Where the user can go on, Ctrl-C ends only the reply."""
        self.settle_keep(turn.prompt)
        vocab, limits = self.engine.vocab, replace(self.limits, stops=[*self.limits.stops, *turn.stops])
        shown = range(len(vocab)) if self.args.special else turn.shown
        progress = partial(report, "Encoding images")
        job = self.engine.job(Request(turn.prompt, self._sampler(turn), limits, shown, on_image=progress))
        if self.args.verbose_prompt:
            note("\n".join(_listing(vocab, turn.prompt)))
        reading = None
        try:
            write("" if job.has_images else turn.echo)
            reading = self.cache and self.cache.keep_prompt(turn.prompt)
            with closing(self.engine.stream(job)) as chunks:
                first = []
                if job.has_images:  # their progress bar would erase the line that it shares with any text
                    first = list(islice(chunks, 1))
                    write(turn.echo)
                stream(turn.present(chunk.text for chunk in chain(first, chunks)))
        except KeyboardInterrupt:
            if not self.keyboard:
                raise
        if reading:
            job.reply.cached_tokens = reading.cached_tokens
            job.reply.prompt_seconds += reading.prompt_seconds
        if self.cache:
            self.cache.keep_reply(job.tokens)
        return job

    def close(self, job: Job) -> None:
        reply, args = job.reply, self.args
        write("\n")
        if reply.ending == "context full":
            shifting = "" if self.engine.encoding else ", and so does --context-shift"
            size = f"It holds {self.engine.room} tokens"
            note(f"The context is full, so the reply ends here. {size}. A larger -c gives more room{shifting}.")
        shown = sys.stderr.isatty() or args.verbose if args.show_timings is None else args.show_timings
        if shown and reply.tokens:
            prompt = (len(job.request.prompt) - reply.cached_tokens) / reply.prompt_seconds
            generation = (len(reply.tokens) - 1) / (reply.decoding_seconds or 1)
            drafts = f" | Drafts accepted: {reply.accepted} of {reply.drafted}" if reply.drafted else ""
            note(f"[ Prompt: {prompt:.1f} t/s | Generation: {generation:.1f} t/s{drafts} ]")
