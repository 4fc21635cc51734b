"""The fields that every generating route takes, by llama.cpp's names."""

import math
import re
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from pyllama.common.generation import GenerationParams
from pyllama.common.sampling import SamplingOptions, samplers_from_letters
from pyllama.core.grammar import Constraint
from pyllama.core.sampling.base import RANDOM_SEED
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, field_errors

from .body import Fields, Integer
from .errors import HttpError, invalid

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 1000

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=0, lt=2**31)]
CountOrAll = Annotated[Integer, Field(ge=-1, lt=2**31)]
Texts = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=256)]  # each is sought at every token
Stop = Annotated[str, Field(max_length=1024)] | Texts

_BIAS_KINDS = set(product((int, str), (int, float, bool)))
_SAME_NAMES = """top_k top_p min_p min_keep top_n_sigma xtc_probability xtc_threshold dynatemp_range dynatemp_exponent
    dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers adaptive_target adaptive_decay
    mirostat mirostat_tau mirostat_eta ignore_eos samplers logit_bias"""
SAMPLING_FIELDS = {name: name for name in _SAME_NAMES.split()} | {  # the option of each
    "temperature": "temp",
    "typical_p": "typ_p",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "penalty_repeat",
    "presence_penalty": "penalty_present",
    "frequency_penalty": "penalty_freq",
}
# llama.cpp's and vLLM's fields that would change a reply, each with its value that does not. A route may declare one.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("n_discard", "n_indent", "min_tokens"), 0),
    **dict.fromkeys(("grammar_lazy", "use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("generation_prompt", "guided_grammar", "guided_regex"), ""),
    **{name: [] for name in ("allowed_token_ids", "bad_words", "guided_choice", "stop_token_ids")},
    **{name: {} for name in ("guided_json", "structured_outputs")},
}


class LoraScale(Fields):
    id: Count
    scale: float = 0.0
    path: Any = None  # so that the list from /lora-adapters can be sent back
    task_name: Any = None
    prompt_prefix: Any = None


class GenerationFields(Fields):
    """The fields that fill in GenerationParams. A route's own class narrows the ranges to its specification's."""

    model: str | None = None  # there is one, whatever it is called
    stream: bool = False
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float | None = None
    top_k: CountOrAll | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Share | None = Field(None, validation_alias=AliasChoices("typical_p", "typ_p"))
    min_keep: Count | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    repeat_last_n: CountOrAll | None = None
    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: CountOrAll | None = None
    dry_sequence_breakers: Texts | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    mirostat: Count | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    ignore_eos: bool | None = None
    samplers: Annotated[str, Field(max_length=32)] | Annotated[list[str], Field(max_length=32)] | None = None
    logit_bias: dict[str, Any] | list[list[Any]] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | bool | None = None
    reasoning_budget_tokens: CountOrAll = Field(
        -1, validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
    )
    n_keep: CountOrAll | None = None
    cache_prompt: bool | None = None
    id_slot: CountOrAll = -1
    lora: list[LoraScale] | None = None
    max_drafted: Count | None = Field(None, alias="speculative.n_max")
    timings_per_token: bool = False

    def model_post_init(self, context: Any) -> None:
        for name, value in (self.model_extra or {}).items():
            if _UNSUPPORTED.get(name, value) != value:
                raise invalid(name, "this is not supported on this route")
        super().model_post_init(context)

    def params(self, defaults: GenerationParams, vocab: Vocab) -> GenerationParams:
        """The server's defaults, with what these fields change."""
        budget = self.reasoning_budget_tokens
        return replace(
            defaults,
            sampling=self._sampling(defaults.sampling or SamplingOptions(), vocab),
            constraint=self.constraint() or defaults.constraint,
            reasoning_budget=budget if budget >= 0 else defaults.reasoning_budget,
            n_keep=defaults.n_keep if self.n_keep is None or defaults.n_keep is None else self.n_keep,
            max_drafted=self.max_drafted,
            slot=self.id_slot if self.id_slot >= 0 else None,
            reuses_cache=defaults.reuses_cache if self.cache_prompt is None else self.cache_prompt,
        )

    def _sampling(self, defaults: SamplingOptions, vocab: Vocab) -> SamplingOptions:
        options = defaults if self.seed is None else replace(defaults, seed=self.seed & RANDOM_SEED)
        for field, option in SAMPLING_FIELDS.items():
            if (value := getattr(self, field)) is None:
                continue
            with field_errors(field):
                if field == "logit_bias":
                    value = {**defaults.logit_bias, **_biases(value, vocab)}
                elif field == "samplers" and isinstance(value, str):
                    value = samplers_from_letters(value)
                options = replace(options, **{option: value})
        return options

    def switches(self) -> dict[str, bool | int]:
        return {"stream": self.stream, "timings_per_token": self.timings_per_token}

    @property
    def constraint_field(self) -> str | None:
        return "grammar" if self.grammar else None if self.json_schema is None else "json_schema"

    def constraint(self) -> Constraint | None:
        if self.grammar and self.json_schema is not None:
            raise HttpError(400, "give either grammar or json_schema, not both", "json_schema")
        with field_errors("grammar" if self.grammar else "json_schema"):
            if self.grammar:
                return Constraint.gbnf(self.grammar)
            return None if self.json_schema is None else Constraint.json_schema(self.json_schema)


def _biases(given: dict[str, Any] | list[list[Any]], vocab: Vocab) -> dict[int, float]:
    """A token is its id, or a text that stands for each of its tokens. False bans it."""
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("-?[0-9]{1,30}", key) else key, bias] for key, bias in given.items()]
    biases: dict[int, float] = {}
    for pair in given:
        kinds = tuple(map(type, pair))
        if kinds not in _BIAS_KINDS or pair[1] is True or abs(pair[1]) > 1e30:
            raise ArgumentError(f"each entry is a token or a text, with a number or false, unlike {pair!r:.60}")
        token, bias = pair
        for one in vocab.tokenize(token, False, False) if isinstance(token, str) else [vocab.checked(token)]:
            biases[one] = biases.get(one, 0.0) + (-math.inf if bias is False else bias)
    return biases


def as_list(stop: str | list[str] | None) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []
