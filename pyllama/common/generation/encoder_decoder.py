"""How the engine serves a model whose prompt is the input of an encoder, and whose decoder reads only the reply."""

from pyllama.common.generation.params import GenerationParams
from pyllama.common.generation.prompt import as_tokens
from pyllama.common.generation.scheduler import ScheduledChunk
from pyllama.core.running.context import Outcome
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.errors import LlamaError, UnsupportedError


class EncoderDecoder:
    def __init__(self, context: EncoderDecoderContext) -> None:
        self._context, model = context, context.model
        self.start = model.architecture.decoder_start_token
        if self.start < 0:
            self.start = model.vocab.bos

    def refusal(self, what: str) -> UnsupportedError:
        name = self._context.model.architecture.name
        return UnsupportedError(f"{what} is not supported for a {name} model, whose prompt is the input of an encoder")

    def check(self, params: GenerationParams) -> None:
        if self.start < 0:
            raise UnsupportedError("this model's file has neither a decoder_start_token_id nor a BOS token")
        if params.on_logits or params.returns_logits or params.prompt_logprobs:
            raise self.refusal("asking for the logits or probabilities of a prompt")
        if params.n_keep is not None:
            raise self.refusal("shifting the context")

    def prepare(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Encode the prompt of each job whose slot is empty. The result is the chunks whose jobs go on."""
        for job, slot, start, _ in chunks:
            if start == 0:
                try:
                    tokens = list(map(int, as_tokens(job.prompt)))
                    if self._context.encode_prompt(slot.sequence, tokens) != Outcome.DONE:
                        job.end("cancelled")
                except LlamaError as error:
                    job.end("failed", error)
        return [chunk for chunk in chunks if not chunk.job.reply.finish_reason]
