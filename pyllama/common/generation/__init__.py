"""The one generation loop, which serves the command line and the Llama class."""

from pyllama.common.generation.engine import Engine
from pyllama.common.generation.job import Job
from pyllama.common.generation.request import Chunk, Limits, Odds, Reply, Request

__all__ = ["Chunk", "Engine", "Job", "Limits", "Odds", "Reply", "Request"]
