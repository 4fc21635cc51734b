"""The usual sampling options, with llama.cpp's names and defaults, and the chain that they make."""

import logging
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from pyllama.core.sampling.base import RANDOM_SEED, Chain, Sampler, finite, integer
from pyllama.core.sampling.choosers import MAX_DECAY, AdaptiveP, Dist, Greedy, Mirostat, MirostatV2
from pyllama.core.sampling.dry import Dry, DrySettings
from pyllama.core.sampling.filters import MinP, TopK, TopNSigma, TopP, Typical, Xtc
from pyllama.core.sampling.infill import Infill
from pyllama.core.sampling.reweighting import DynamicTemperature, LogitBias, Penalties, Temperature
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, FieldError
from pyllama.ggml.gguf.metadata import Metadata

log = logging.getLogger(__name__)


class _SamplerSpec(NamedTuple):
    letter: str
    options: str  # in the order that `make` takes them, with "vocab" for the vocabulary
    make: Callable[..., Sampler]


_STEPS = {
    "penalties": _SamplerSpec("e", "penalty_last_n penalty_repeat penalty_freq penalty_present", Penalties),
    "dry": _SamplerSpec(
        "d",
        "vocab dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers",
        lambda vocab, *values: Dry(vocab, DrySettings(*values)),
    ),
    "top_n_sigma": _SamplerSpec("s", "top_n_sigma", TopNSigma),
    "top_k": _SamplerSpec("k", "top_k", TopK),
    "typ_p": _SamplerSpec("y", "typ_p min_keep", Typical),
    "top_p": _SamplerSpec("p", "top_p min_keep", TopP),
    "min_p": _SamplerSpec("m", "min_p min_keep", MinP),
    "xtc": _SamplerSpec("x", "xtc_probability xtc_threshold min_keep seed", Xtc),
    "temperature": _SamplerSpec("t", "temp dynatemp_range dynatemp_exponent", DynamicTemperature),
    "infill": _SamplerSpec("i", "vocab", Infill),
    "adaptive_p": _SamplerSpec("a", "adaptive_target adaptive_decay seed", AdaptiveP),
}
SAMPLER_LETTERS = {step.letter: name for name, step in _STEPS.items()}
_ALIASES = {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typical": "typ_p", "typicalp": "typ_p"}
_SPELLINGS = {name.replace("_", ""): name for name in _STEPS} | _ALIASES

_RANGES = {
    "min_keep": (0, math.inf),
    "top_p": (0, math.inf),
    "min_p": (-math.inf, 1),
    "typ_p": (0, math.inf),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dynatemp_exponent": (0, math.inf),
    "penalty_last_n": (-1, math.inf),
    "dry_base": (1, math.inf),
    "dry_allowed_length": (0, math.inf),
    "dry_penalty_last_n": (-1, math.inf),
    "adaptive_target": (-math.inf, 1),
    "adaptive_decay": (0, MAX_DECAY),
    "mirostat": (0, 2),
    "mirostat_tau": (0, math.inf),
    "mirostat_eta": (0, math.inf),
}
_ADVISED_INTEGERS = "top_k penalty_last_n mirostat"
_ADVISED_NUMBERS = "top_p min_p xtc_probability xtc_threshold temp penalty_repeat mirostat_tau mirostat_eta"
_MIROSTAT_M = 100


def sampler_name(spelling: str) -> str:
    """The usual name of a sampler. Case, dashes and underscores do not matter."""
    name = _SPELLINGS.get(str(spelling).strip().lower().replace("-", "").replace("_", ""))
    if name is None:
        raise FieldError("samplers", f"has the unknown name {spelling!r:.80}; the names are {', '.join(_STEPS)}")
    return name


def samplers_from_names(text: str) -> tuple[str, ...]:
    """From a list such as "top_k;temperature"."""
    return tuple(sampler_name(word) for word in text.split(";") if word.strip())


def samplers_from_letters(text: str) -> tuple[str, ...]:
    """From a word such as "kt"."""
    if unknown := [letter for letter in text if letter not in SAMPLER_LETTERS]:
        raise ArgumentError(f"no sampler has the letter {unknown[0]!r}; the letters are {''.join(SAMPLER_LETTERS)}")
    return tuple(SAMPLER_LETTERS[letter] for letter in text)


@dataclass(frozen=True)
class SamplingOptions:
    """The settings of the sampler chain. A window (`penalty_last_n`, `dry_penalty_last_n`) of -1 covers every token."""

    seed: int = RANDOM_SEED
    temp: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    penalty_last_n: int = 64
    penalty_repeat: float = 1.0
    penalty_freq: float = 0.0
    penalty_present: float = 0.0
    ignore_eos: bool = False
    min_keep: int = 0
    typ_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    samplers: Sequence[str] = samplers_from_letters("edskypmxt")

    def __post_init__(self) -> None:
        for known in fields(self):
            if known.type in (int, float):
                _check_number(known.name, getattr(self, known.name), known.type is int)
        if finite("penalty_repeat", self.penalty_repeat) <= 0:
            raise FieldError("penalty_repeat", f"must be above 0, but is {self.penalty_repeat}")
        _check_biases(self.logit_bias)
        for name in ("samplers", "dry_sequence_breakers"):
            texts = getattr(self, name)
            if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
                raise FieldError(name, f"must be a list of strings that are not empty, but is {texts!r:.80}")
        object.__setattr__(self, "samplers", tuple(map(sampler_name, self.samplers)))

    def with_advice(self, metadata: Metadata) -> Self:
        """Take the values that a model's authors put in its general.sampling keys. Unusable ones get a warning."""
        readers: dict[str, Callable[[str], Any]] = {
            **dict.fromkeys(_ADVISED_INTEGERS.split(), metadata.integer),
            **dict.fromkeys(_ADVISED_NUMBERS.split(), metadata.number),
            "samplers": lambda key: samplers_from_names(metadata.string(key)) or self.samplers,
        }
        options = self
        for name, read in readers.items():
            if (key := f"general.sampling.{'sequence' if name == 'samplers' else name}") in metadata:
                try:
                    options = replace(options, **{name: read(key)})
                except ArgumentError as error:
                    log.warning("the model's %s is not used: %s", key, error)
        return options

    def unused(self) -> set[str]:
        """The options that belong only to samplers that `samplers` or `mirostat` leaves out."""
        every = {"mirostat_tau", "mirostat_eta"}.union(*(step.options.split() for step in _STEPS.values())) - {"vocab"}
        if self.mirostat:
            return (every | {"samplers"}) - {"seed", "temp", "mirostat_tau", "mirostat_eta"}
        return every.difference(["seed"], *(_STEPS[name].options.split() for name in self.samplers))

    def chain(self, vocab: Vocab) -> Chain:
        """Build the sampler chain. Samplers that would do nothing are left out: each costs microseconds a token."""
        steps = [self._biases(vocab), *(self._mirostat_steps(vocab) if self.mirostat else self._listed_steps(vocab))]
        steps = [step for step in steps if not step.is_idle]
        is_cold = self.temp <= 0 and self.dynatemp_range <= 0
        if is_cold and [type(step) for step in steps[-2:]] == [DynamicTemperature, Dist]:
            del steps[-2:]
            while steps and isinstance(steps[-1], TopK | TopP | MinP | TopNSigma):  # these never drop the best
                steps.pop()
            steps.append(Greedy())
        return Chain(*steps)

    def _biases(self, vocab: Vocab) -> Sampler:
        if unknown := [token for token in self.logit_bias if not 0 <= token < len(vocab)]:
            raise FieldError("logit_bias", f"has the token {unknown[0]}, but ids run from 0 to {len(vocab) - 1}")
        banned = [*vocab.suppressed, *(vocab.roles.eog if self.ignore_eos else ())]
        return LogitBias({**self.logit_bias, **dict.fromkeys(banned, -math.inf)})

    def _mirostat_steps(self, vocab: Vocab) -> list[Sampler]:
        settings = self.seed, self.mirostat_tau, self.mirostat_eta
        chooser = Mirostat(len(vocab), *settings, _MIROSTAT_M) if self.mirostat == 1 else MirostatV2(*settings)
        return [Temperature(self.temp), chooser]

    def _listed_steps(self, vocab: Vocab) -> list[Sampler]:
        def make(name: str) -> Sampler:
            options = _STEPS[name].options.split()
            return _STEPS[name].make(*(vocab if option == "vocab" else getattr(self, option) for option in options))

        chooser = make("adaptive_p") if "adaptive_p" in self.samplers else Dist(self.seed)
        return [*(make(name) for name in self.samplers if name != "adaptive_p"), chooser]


def _check_number(name: str, value: Any, is_integer: bool) -> None:
    (integer if is_integer else finite)(name, value)
    lowest, highest = _RANGES.get(name, (-math.inf, math.inf))
    if value < lowest:
        raise FieldError(name, f"must be at least {lowest}, but is {value}")
    if value > highest:
        raise FieldError(name, f"must be at most {highest}, but is {value}")


def _check_biases(biases: Mapping[int, float]) -> None:
    if not isinstance(biases, Mapping):
        raise FieldError("logit_bias", f"must map token ids to numbers, but is {biases!r:.80}")
    for token, bias in biases.items():
        integer("a token of logit_bias", token)
        if not isinstance(bias, numbers.Real) or bias != -math.inf:
            finite(f"logit_bias[{token}], unless it is minus infinity,", bias)
