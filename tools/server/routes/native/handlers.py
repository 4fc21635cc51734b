"""The handlers of /completion and /infill."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from pyllama.common.generation.prompt import Prompt
from pyllama.common.prompts import infill_markers, infill_tokens, related_files
from pyllama.errors import UnsupportedError

from ...call import Call, Events, PreparedReply, RouteResult, generating, run_in_thread
from ...encoding import encoded, event
from ...errors import HttpError, invalid
from ...prompts import tokens_of
from .reply import NativeReply, text_settings
from .request import InfillFields, NativeCompletionFields, NativeFields, completion_prompts
from .rules import LineRule, PostSamplingProbs

_MAX_REPEATED_BYTES = 64 << 20


@generating
def complete(call: Call) -> PreparedReply:
    fields = NativeCompletionFields.parse(call.data)
    return _prepared(call, fields, completion_prompts(call.service, fields.prompt), "prompt")


@generating
def infill(call: Call) -> PreparedReply:
    service, vocab = call.service, call.service.vocab
    try:
        infill_markers(vocab)
    except UnsupportedError as error:
        raise HttpError(501, str(error)) from None
    fields = InfillFields.parse(call.data)
    prefix, suffix = (
        tokens_of(vocab, getattr(fields, name), name, lambda text: vocab.tokenize(text, False, False), False)
        for name in ("input_prefix", "input_suffix")
    )
    prefix += vocab.tokenize(fields.prompt, False, True)
    tokens = related_files(vocab, [(file.filename, file.text) for file in fields.input_extra])
    tokens += infill_tokens(vocab, prefix, suffix, suffix_first=service.settings.suffix_first)
    return _prepared(call, fields, [tokens], "input_prefix, input_suffix and input_extra")


def _prepared(call: Call, fields: NativeFields, prompts: list[Prompt], field: str) -> PreparedReply:
    service = call.service
    fields.refuse("n_discard", "generation_prompt", "image_data")
    spelled = (service.vocab.tokenize(text, False, True) for text in fields.preserved_tokens)
    shown = {tokens[0] for tokens in spelled if len(tokens) == 1}  # a text of several tokens is shown anyway
    params = service.params(fields, fields.n_predict, fields.stop)
    params = replace(params, shown=params.shown or shown, logprobs=fields.n_probs or None)
    if fields.n_probs and fields.post_sampling_probs:
        params = replace(params, wrap_sampler=partial(PostSamplingProbs, count=fields.n_probs))
    has_rule = fields.n_indent or fields.t_max_predict_ms > 0
    new_rule = partial(LineRule, service.vocab, fields.n_indent, fields.t_max_predict_ms / 1e3) if has_rule else None
    jobs = service.jobs(fields, prompts, params, field, fields.n_cmpl, "n_probs", new_rule)
    texts = text_settings(service, fields, jobs[0], sorted(shown))
    sizes = {name: len(encoded(value)) * len(jobs) for name, value in texts.items()}
    if sum(sizes.values()) > _MAX_REPEATED_BYTES:
        problem = f"each reply repeats it, and {len(jobs)} would take more than {_MAX_REPEATED_BYTES} bytes"
        raise invalid(max(sizes, key=sizes.__getitem__), problem)
    replies = [NativeReply(service, fields, index, job, texts) for index, job in enumerate(jobs)]
    events = Events(_events(call, replies, fields.return_progress), lambda error: event(error.body("llama.cpp")))

    def whole() -> RouteResult:
        return [reply.whole() for reply in replies] if len(replies) > 1 else replies[0].whole()

    return PreparedReply(jobs, fields.stream, events, whole)


async def _events(call: Call, replies: list[NativeReply], with_progress: bool) -> AsyncIterator[bytes]:
    async for index, chunk in call.stream([reply.job for reply in replies], with_progress):
        # The last event spells out the whole prompt.
        parts = replies[index].parts(chunk) if chunk else await run_in_thread(partial(replies[index].parts, None))
        yield b"".join(map(event, parts))
