"""OpenAI's text completions."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field

from pyllama.common.chat.openai import LogprobsFormat, TextChoice
from pyllama.common.prompts import infill_prompt, raw_prompt
from pyllama.errors import field_errors

from ..body import Integer
from ..call import Call, PreparedReply, generating
from ..errors import invalid
from ..options import MAX_TOP_LOGPROBS, Count
from ..prompts import PromptField, several, tokens_of
from ..service import Service
from .openai import OpenAiFields, prepared_reply
from .reports import spelled

_DEFAULT_TOKENS = 16


class CompletionFields(OpenAiFields):
    prompt: PromptField
    suffix: str = ""
    echo: bool = False
    logprobs: Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    best_of: Count | None = None


def _tokens_and_text(service: Service, prompt: PromptField, suffix: str) -> tuple[list[int], str]:
    vocab = service.vocab
    tokens = tokens_of(vocab, prompt, "prompt", partial(raw_prompt, service.model))
    service.require_fit(tokens, "prompt")
    text = prompt if isinstance(prompt, str) else vocab.detokenize(tokens, False, True).decode(errors="replace")
    if suffix:
        with field_errors("suffix"):
            tokens = infill_prompt(vocab, text, suffix, suffix_first=service.settings.suffix_first)
    return tokens, text


@generating
def complete(call: Call) -> PreparedReply:
    service, fields = call.service, CompletionFields.parse(call.data)
    if fields.best_of not in (None, 1, fields.n):
        raise invalid("best_of", "choosing among more replies than n is not supported")
    if fields.echo and fields.suffix:
        raise invalid("echo", "cannot be combined with a suffix")
    prompts = [_tokens_and_text(service, prompt, fields.suffix) for prompt in several(fields.prompt, "prompt")]
    max_tokens = next(n for n in (fields.max_tokens, fields.n_predict, _DEFAULT_TOKENS) if n is not None)
    params = service.params(fields, max_tokens, fields.stop)
    params = replace(params, logprobs=fields.logprobs, prompt_logprobs=fields.echo and fields.logprobs is not None)
    jobs = service.jobs(fields, [tokens for tokens, _ in prompts], params, "prompt", fields.n, "logprobs")
    choices = [
        TextChoice(at, job, LogprobsFormat(service.vocab, spelled), prompts[at // fields.n][1], fields.echo)
        for at, job in enumerate(jobs)
    ]
    return prepared_reply(call, fields, choices)
