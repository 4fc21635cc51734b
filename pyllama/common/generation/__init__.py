"""The one generation loop, which serves the command line, the server and the Llama class."""

from pyllama.common.generation.engine import Engine
from pyllama.common.generation.job import Job
from pyllama.common.generation.request import Chunk, Limits, Odds, Reply, Request
from pyllama.common.generation.speculative.draft_tokens import ngram_lookup
from pyllama.common.generation.speculative.speculation import Speculation

__all__ = ["Chunk", "Engine", "Job", "Limits", "Odds", "Reply", "Request", "Speculation", "ngram_lookup"]
