"""What the flags decide, apart from the model and its context."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyllama.common.generation import GenerationParams


@dataclass(frozen=True)
class Access:
    """Who is served, and how much. It is known before the model has loaded."""

    host: str
    api_keys: tuple[str, ...]
    origins: tuple[str, ...]  # other than the server's own; "*" stands for any
    names: tuple[str, ...]  # by which a server on loopback may be reached, besides its own; "*" stands for any
    max_body_bytes: int
    max_requests: int  # running or waiting
    timeout: int  # seconds for a request's headers or body to arrive, and for a reply to lie unread
    has_page: bool


@dataclass(frozen=True)
class ChatDefaults:
    template: str | None  # None for the model's own
    arguments: dict[str, Any]
    reasoning: bool | None
    parse_reasoning: bool
    special_in_messages: bool
    prefill: bool  # on OpenAI's chat route, a last message from the assistant is continued


@dataclass(frozen=True)
class EmbeddingDefaults:
    is_on: bool
    normalize: int  # this and the next are the defaults for requests
    truncate: bool


@dataclass(frozen=True)
class Settings:
    model_path: Path
    names: tuple[str, ...]  # the first is the one that replies give
    defaults: GenerationParams  # `max_tokens` is also the most that a request gets; an `n_keep` of -1 is the prompt
    suffix_first: bool  # in infill prompts
    chat: ChatDefaults
    embedding: EmbeddingDefaults
    has_metrics: bool
    has_slots: bool
    slot_folder: Path | None
    media_folder: Path | None
