"""One run of llama-cli: its engine, and how each reply is made and shown."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING

from pyllama.common.generation import Engine, GenerationParams, Job
from pyllama.common.generation.prompt import MediaCell, MediaStart, Prompt
from pyllama.core.tokenizer import Vocab

from ..console import note, stream, write
from .line_input import LineInput

if TYPE_CHECKING:
    from pyllama.common.chat import ChatPrompt
    from pyllama.common.prompt_cache import PromptCache


def _listing(vocab: Vocab, prompt: Prompt) -> Iterator[str]:
    for token in prompt:
        if isinstance(token, MediaStart):
            yield f"{'':6} -> {token.chunk.n_tokens} tokens of an image"
        elif not isinstance(token, MediaCell):
            yield f"{token:6} -> {vocab.piece(token, True).decode(errors='replace')!r}"


@dataclass
class Session:
    args: argparse.Namespace
    engine: Engine
    params: GenerationParams
    cache: "PromptCache | None"
    keyboard: LineInput | None  # None if there will be one reply only

    def settle_keep(self, prompt: Prompt) -> None:
        """A shift always keeps BOS, and --keep -1 stands for the first prompt."""
        if (n_keep := self.params.n_keep) is not None:
            n_keep = min(len(prompt), self.engine.max_seq_len - 2) if n_keep < 0 else n_keep
            self.params = replace(self.params, n_keep=max(n_keep, int(prompt[:1] == [self.engine.vocab.bos])))

    def reply(
        self,
        prompt: Prompt,
        echo: str = "",
        chat: "ChatPrompt | None" = None,
        present: Callable[[Iterator[str]], Iterable[str]] = iter,
    ) -> Job:
        """Stream one reply, as `present` makes it of its text. Where the user can go on, Ctrl-C ends only the reply."""
        self.settle_keep(prompt)
        job = self.engine.job(prompt, chat.applied_to(self.params) if chat else self.params)
        if self.args.verbose_prompt:
            note("\n".join(_listing(self.engine.vocab, prompt)))
        prefill = None
        try:
            write("" if job.has_media else echo)
            prefill = self.cache and self.cache.keep_prompt(prompt)
            with closing(self.engine.stream(job)) as chunks:
                first = []
                if job.has_media:  # their progress bar would erase the line that it shares with any text
                    first = list(islice(chunks, 1))
                    write(echo)
                stream(present(chunk.text for chunk in chain(first, chunks)))
        except KeyboardInterrupt:
            if not self.keyboard:
                raise
        if prefill:
            job.reply.cached_tokens = prefill.cached_tokens
            job.reply.prompt_seconds += prefill.prompt_seconds
        if self.cache:
            self.cache.keep_reply(job.tokens)
        return job

    def close(self, job: Job) -> None:
        reply, args = job.reply, self.args
        write("\n")
        if reply.finish_reason == "context full":
            shifting = "" if self.engine.other_decoding else ", and so does --context-shift"
            size = f"It holds {self.engine.max_seq_len} tokens"
            note(f"The context is full, so the reply ends here. {size}. A larger -c gives more room{shifting}.")
        shown = sys.stderr.isatty() or args.verbose if args.show_timings is None else args.show_timings
        if shown and reply.tokens:
            prompt = (len(job.prompt) - reply.cached_tokens) / reply.prompt_seconds
            generation = (len(reply.tokens) - 1) / (reply.decoding_seconds or 1)
            drafts = f" | Drafts accepted: {reply.accepted} of {reply.drafted}" if reply.drafted else ""
            note(f"[ Prompt: {prompt:.1f} t/s | Generation: {generation:.1f} t/s{drafts} ]")
