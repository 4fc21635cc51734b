"""OpenAI's text completions."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field

from pyllama.common.chat import openai
from pyllama.common.chat.openai import LogprobsFormat
from pyllama.common.generation import Job, ReplyChunk, TokenLogprobs
from pyllama.common.generation.prompt import as_tokens
from pyllama.common.prompts import infill_prompt, raw_prompt
from pyllama.core.tokenizer import Vocab
from pyllama.errors import field_errors

from ..body import Integer
from ..call import Call, Events, Outcome, Route, run_in_thread
from ..errors import Json, invalid
from ..options import MAX_TOP_LOGPROBS, Count
from ..prompts import PromptField, several, tokens_of
from ..reports import openai_error_event, spelled
from ..service import Service
from .openai import Envelope, OpenAiFields

_DEFAULT_TOKENS = 16
_KIND = "text_completion"


class CompletionFields(OpenAiFields):
    prompt: PromptField
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    best_of: Count | None = None


class _Choice:
    """`text` is the prompt as it was written, from whose start offsets count."""

    def __init__(self, index: int, job: Job, vocab: Vocab, text: str, echo: bool) -> None:
        self._index, self._job, self._text, self._echo = index, job, text, echo
        self._format, self.owes_prompt = LogprobsFormat(vocab, spelled, 0 if echo else len(text)), echo
        self._bos = vocab.bos

    def part(self, text: str, logprobs: Sequence[TokenLogprobs], is_last: bool) -> Json:
        job, joined = self._job, None
        if job.params.logprobs is not None:
            # Scorers drop an echo's last entry as the generated token, so that is there even if it ends the text.
            eog = [job.reply.eog_logprobs] if is_last and self._echo and job.reply.eog_logprobs else []
            columns = [
                *(self._prompt_columns() if self.owes_prompt else ()),
                self._format.columns([*logprobs, *eog]),
            ]
            joined = {name: [entry for own in columns for entry in own[name]] for name in columns[0]}
        text, self.owes_prompt = self._text * self.owes_prompt + text, False
        return openai.choice(self._index, joined, openai.finish_reason(job) if is_last else None, text=text)

    def _prompt_columns(self) -> list[Json]:
        first = self._format.columns(as_tokens(self._job.prompt)[:1])
        if self._job.prompt[0] == self._bos and not self._text.startswith(first["tokens"][0]):
            self._format.offset = 0
        others = self._format.columns(self._job.reply.prompt_logprobs)
        self._format.offset = len(self._text)
        return [first, others]

    def whole(self) -> Json:
        return self.part(self._job.reply.text, self._job.reply.logprobs, is_last=True)


def _tokens_and_text(service: Service, prompt: PromptField, suffix: str) -> tuple[list[int], str]:
    vocab = service.vocab
    tokens = tokens_of(vocab, prompt, "prompt", partial(raw_prompt, service.model))
    service.require_fit(tokens, "prompt")
    text = prompt if isinstance(prompt, str) else vocab.detokenize(tokens, False, True).decode(errors="replace")
    if suffix:
        with field_errors("suffix"):
            tokens = infill_prompt(vocab, text, suffix, suffix_first=service.settings.suffix_first)
    return tokens, text


def _prepare(call: Call) -> tuple[CompletionFields, list[Job], list[_Choice]]:
    service, fields = call.service, CompletionFields.parse(call.data)
    if fields.best_of not in (None, 1, fields.n):
        raise invalid("best_of", "choosing among more replies than n is not supported")
    if fields.echo and fields.suffix:
        raise invalid("echo", "cannot be combined with a suffix")
    prompts = [_tokens_and_text(service, prompt, fields.suffix) for prompt in several(fields.prompt, "prompt")]
    most = next(n for n in (fields.max_tokens, fields.n_predict, _DEFAULT_TOKENS) if n is not None)
    params = service.params(fields, most, fields.stop)
    params = replace(params, logprobs=fields.logprobs, prompt_logprobs=fields.echo and fields.logprobs is not None)
    jobs = service.jobs(fields, [tokens for tokens, _ in prompts], params, "prompt", fields.n, "logprobs")
    choices = [_Choice(at, job, service.vocab, prompts[at // fields.n][1], fields.echo) for at, job in enumerate(jobs)]
    return fields, jobs, choices


async def _events(call: Call, envelope: Envelope, jobs: list[Job], choices: list[_Choice]) -> AsyncIterator[bytes]:
    def written(choice: _Choice, chunk: ReplyChunk | None) -> bytes:
        return envelope.chunk(
            _KIND, choice.part(chunk.text, chunk.logprobs, False) if chunk else choice.part("", [], True)
        )

    async for index, chunk in call.stream(jobs):
        write = partial(written, choices[index], chunk)
        yield await run_in_thread(write) if choices[index].owes_prompt else write()
    yield envelope.last(_KIND)


async def completions(call: Call) -> Outcome:
    fields, jobs, choices = await run_in_thread(lambda: _prepare(call))
    envelope = Envelope("cmpl-", call.service.name, fields, jobs)
    if fields.stream:
        return Events(_events(call, envelope, jobs, choices), openai_error_event)
    await call.finish(jobs)
    return await run_in_thread(lambda: envelope.whole(_KIND, [choice.whole() for choice in choices]))


ROUTES = [Route("POST", "/v1/completions", completions)]
