"""The fields of llama.cpp's completion routes."""

import re
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from pyllama.core.grammar import Constraint
from pyllama.errors import field_errors

from ...body import Fields, Integer
from ...errors import invalid
from ...options import MAX_CHOICES, MAX_TOP_LOGPROBS, Count, CountOrAll, GenerationFields, Stop, Texts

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

    def refuse_unsupported(self) -> None:
        self.refuse("n_discard", "generation_prompt", "image_data")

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
