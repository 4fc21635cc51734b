"""One reply, in the shapes of llama.cpp's completion routes."""

import codecs
import math
from bisect import bisect_left
from contextlib import suppress
from functools import reduce
from itertools import accumulate, groupby
from operator import getitem

from pyllama.common.generation import Job, ReplyChunk, TokenLogprobs
from pyllama.common.generation.prompt import MARKER, MediaCell, MediaStart, Prompt, as_tokens
from pyllama.core.tokenizer import Vocab

from ...errors import Json
from ...service import Service
from ..reports import PromptProgress, job_params, timings
from .request import NativeFields
from .rules import Margin, PostSamplingProbs

_STOP_TYPES = {"end of generation": "eos", "stop string": "word"}


def text_settings(service: Service, fields: NativeFields, job: Job, preserved: list[int]) -> Json:
    """The settings that only the client that asked is shown. They are the same for all its replies."""
    sampling = job.params.sampling or service.sampling
    biases = sampling.logit_bias.items()
    return {
        "stop": job.params.stops,
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "logit_bias": [{"token": token, "bias": bias if bias > -math.inf else None} for token, bias in biases],
        "grammar": fields.grammar or "",
        "grammar_lazy": fields.grammar_lazy,
        "grammar_triggers": [trigger.model_dump(exclude_none=True) for trigger in fields.grammar_triggers],
        "preserved_tokens": preserved,
    }


def _prompt_text(vocab: Vocab, prompt: Prompt) -> str:
    """With a marker for each chunk of an image."""
    runs = ((is_text, list(run)) for is_text, run in groupby(prompt, lambda cell: not isinstance(cell, MediaCell)))
    return "".join(
        vocab.detokenize(as_tokens(run), False, True).decode(errors="replace")
        if is_text
        else MARKER * sum(isinstance(cell, MediaStart) for cell in run)
        for is_text, run in runs
    )


class NativeReply:
    """A job's reply in llama.cpp's shapes, whole or as events. `texts` is from `text_settings`."""

    def __init__(self, service: Service, fields: NativeFields, index: int, job: Job, texts: Json) -> None:
        self._service, self._fields, self._index, self.job, self._texts = service, fields, index, job, texts
        self._margin, self._progress = Margin(fields.n_indent), PromptProgress(service, job)
        self._sent = 0  # tokens that events have told of

    def whole(self) -> Json:
        reply = self.job.reply
        found = self._summary(self._margin.push(reply.text), reply.tokens if self._fields.return_tokens else [])
        return self._chosen(found | self._probabilities(0, self._count_before_stop()))

    def parts(self, chunk: ReplyChunk | None) -> list[Json]:
        """The events for a chunk. An empty one tells of progress in the prompt, and None of the end."""
        reply, reports = self.job.reply, self._progress.news() if self._fields.return_progress else []
        parts = [self._part("", []) | report for report in reports]
        # The tokens that end a reply have no text, so they are in no chunk.
        text, tokens = (chunk.text, chunk.tokens) if chunk else ("", reply.tokens[self._sent :])
        if text or tokens:
            self._sent += len(tokens)
            logprobs = self._probabilities(self._sent - len(tokens), self._sent)
            is_timed = self._fields.timings_per_token or (reply.stop and self._sent == len(reply.tokens))
            speed = {"timings": timings(self.job)} if is_timed else {}
            parts.append(self._part(self._margin.push(text), tokens) | logprobs | speed)
        return parts if chunk else [*parts, self._chosen(self._summary("", []))]

    def _part(self, text: str, tokens: list[int]) -> Json:
        counts = {"tokens_predicted": self._sent, "tokens_evaluated": len(self.job.prompt)}
        head = {"index": self._index, "content": text, "tokens": tokens, "stop": False, "id_slot": self.job.reply.slot}
        return head | counts

    def _summary(self, text: str, tokens: list[int]) -> Json:
        job, reply = self.job, self.job.reply
        stop_type = "limit" if self._margin.is_crossed else _STOP_TYPES.get(reply.finish_reason or "", "limit")
        return self._part(text, tokens) | {
            "stop": True,
            "model": self._service.name,
            "tokens_predicted": len(reply.tokens),
            "generation_settings": job_params(self._service, job) | self._texts,
            "prompt": _prompt_text(self._service.vocab, job.prompt),
            "has_new_line": "\n" in reply.text,
            "truncated": reply.finish_reason == "context full" or reply.was_shifted,
            "stop_type": stop_type,
            "stopping_word": reply.stop if stop_type == "word" else "",
            "tokens_cached": len(job.tokens) - bool(reply.tokens),  # the last token is never decoded
            "timings": timings(job),
        }

    def _chosen(self, whole: Json) -> Json:
        """A path that leads nowhere is left out, as in llama.cpp."""
        chosen = {}
        for path in self._fields.response_fields:
            with suppress(KeyError, TypeError):
                chosen[path] = reduce(getitem, path.split("/"), whole)
        return chosen if self._fields.response_fields else whole

    def _piece(self, token: int) -> bytes:
        return self._service.vocab.piece(token, token in self.job.params.shown)

    def _count_before_stop(self) -> int:
        """The tokens that begin before the stop string."""
        reply = self.job.reply
        if reply.stop is None:
            return len(reply.tokens)
        pieces = list(map(self._piece, reply.tokens))
        return bisect_left(list(accumulate(map(len, pieces), initial=0)), b"".join(pieces).find(reply.stop.encode()))

    def _probabilities(self, start: int, stop: int) -> Json:
        reply, sampler = self.job.reply, self.job.sampler
        if not self._fields.n_probs:
            return {}
        if isinstance(sampler, PostSamplingProbs):
            name, logprobs = "prob", sampler.probs[start:stop]
        else:
            eog = [reply.eog_logprobs] if reply.eog_logprobs and stop > len(reply.logprobs) else []
            name, logprobs = "logprob", reply.logprobs[start:stop] + eog
        return {"completion_probabilities": [self._entry(name, one) for one in logprobs]}

    def _entry(self, name: str, logprobs: TokenLogprobs) -> Json:
        def described(token: int, value: float) -> Json:
            piece = self._piece(token)
            text, _ = codecs.utf_8_decode(piece, "replace", False)  # without a character that it only begins
            return {"id": token, "token": text, "bytes": list(piece), name: value}

        return described(logprobs.token, logprobs.logprob) | {
            f"top_{name}s": [described(*pair) for pair in logprobs.top]
        }
