"""The one generation loop, which serves the command line, the server and the Llama class."""

from pyllama.common.generation.engine import Engine
from pyllama.common.generation.job import Job
from pyllama.common.generation.params import GenerationParams
from pyllama.common.generation.reply import Reply, ReplyChunk, TokenLogprobs
from pyllama.common.generation.speculative.draft_tokens import ngram_lookup
from pyllama.common.generation.speculative.speculation import Speculation

__all__ = ["Engine", "GenerationParams", "Job", "Reply", "ReplyChunk", "Speculation", "TokenLogprobs", "ngram_lookup"]
