"""A request to llama.cpp's completion routes. Any text of a prompt may come in an object, with images beside it."""

import re
from functools import partial
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from pyllama.common.chat.images import ImageSource
from pyllama.common.generation.prompt import Prompt
from pyllama.common.prompts import prompt_with_images, raw_prompt
from pyllama.core.grammar import Constraint
from pyllama.errors import field_errors

from ...body import Fields, Integer
from ...errors import Json, invalid
from ...images import require_few
from ...options import MAX_CHOICES, MAX_TOP_LOGPROBS, Count, CountOrAll, GenerationFields, Stop, Texts
from ...prompts import PromptField, prompt_string, several, tokens_of
from ...service import Service

_TOKEN, _WORD, _PATTERN, _WHOLE_PATTERN = range(4)


class Trigger(Fields):
    type: Annotated[Integer, Field(ge=_TOKEN, le=_WHOLE_PATTERN)]
    value: Annotated[str, Field(max_length=1024)] = ""
    token: Count | None = None

    def pattern(self) -> str:
        if self.type == _WORD:
            return re.escape(self.value)
        return self.value if self.type == _PATTERN else f"^(?:{self.value})$"


class NativeFields(GenerationFields):
    n_predict: CountOrAll | None = Field(
        None, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    n_cmpl: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = Field(1, validation_alias=AliasChoices("n_cmpl", "n"))
    n_probs: Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)] = Field(
        0, validation_alias=AliasChoices("n_probs", "logprobs")
    )
    post_sampling_probs: bool = False
    stop: Stop | None = None
    n_indent: Count = 0
    t_max_predict_ms: Annotated[float, Field(ge=-1, le=2**63)] = 0
    return_tokens: bool = False
    return_progress: bool = False
    response_fields: Texts = []
    grammar_lazy: bool = False
    grammar_triggers: Annotated[list[Trigger], Field(max_length=64)] = []
    preserved_tokens: Texts = []
    # These are refused.
    n_discard: Count = 0
    generation_prompt: str = ""
    image_data: Any = None
    # These change no result, here or in llama.cpp.
    backend_sampling: bool = False
    n_cache_reuse: Count = 0
    t_max_prompt_ms: float = 0

    def switches(self) -> dict[str, bool | int]:
        return super().switches() | {"n_probs": self.n_probs, "post_sampling_probs": self.post_sampling_probs}

    def constraint(self) -> Constraint | None:
        constraint = super().constraint()
        if not self.grammar_lazy:
            return constraint
        if not constraint or not self.grammar_triggers:
            raise invalid("grammar_lazy", "needs a grammar or json_schema, and grammar_triggers")
        tokens, patterns = [], []
        for at, trigger in enumerate(self.grammar_triggers):
            if trigger.type == _TOKEN and trigger.token is not None:
                tokens.append(trigger.token)
            elif trigger.type != _TOKEN and trigger.value:
                patterns.append(trigger.pattern())
            else:
                raise invalid(f"grammar_triggers[{at}].{'token' if trigger.type == _TOKEN else 'value'}", "is required")
        with field_errors("grammar_triggers"):
            return constraint.lazy(patterns, tokens)


class NativeCompletionFields(NativeFields):
    prompt: PromptField | Json


class RelatedFile(Fields):
    text: str
    filename: str = "tmp"


class InfillFields(NativeFields):
    input_prefix: PromptField
    input_suffix: PromptField
    input_extra: list[RelatedFile] = []
    prompt: str = ""


def _sources(given: Any, place: str) -> list[ImageSource]:
    if not isinstance(given, dict) or (files := given.get("multimodal_data")) is None:
        return []
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise invalid(f"{place}.multimodal_data", "should be a list of files in base64")
    urls = (file if file.startswith("data:") else f"data:;base64,{file}" for file in files)
    return [ImageSource(url, f"{place}.multimodal_data[{at}]") for at, url in enumerate(urls)]


def completion_prompts(service: Service, given: PromptField | Json) -> list[Prompt]:
    is_list = isinstance(given, list)
    items = given if isinstance(given, list) else [given]
    objects = {at: f"prompt[{at}]" if is_list else "prompt" for at, one in enumerate(items) if isinstance(one, dict)}
    texts = [prompt_string(one, objects.get(at, "")) for at, one in enumerate(items)]
    images = {at: found for at, place in objects.items() if (found := _sources(items[at], place))}
    places = [source.where for sources in images.values() for source in sources]
    prompts, opening = several(texts if is_list else texts[0], "prompt"), partial(raw_prompt, service.model)
    if places and any(type(one) is int for one in items):
        raise invalid(places[0], "a prompt with images cannot be part of a list of tokens")
    require_few(places)
    with service.request_images("prompt") as loader:

        def tokens(at: int) -> Prompt:
            if at not in images:
                return tokens_of(service.vocab, prompts[at], "prompt", opening)
            if not loader:
                raise invalid(places[0], "this is an image, but this model has no vision projector (mmproj)")
            parts = loader.all_parts(images[at])
            with field_errors(f"{objects[at]}.prompt_string"):
                return prompt_with_images(service.vocab, texts[at], parts)

        return list(map(tokens, range(len(prompts))))
