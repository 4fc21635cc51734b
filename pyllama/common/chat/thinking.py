"""Translates `enable_thinking`, `reasoning_effort` and `preserve_reasoning` to the variables that a template reads."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from pyllama.common.chat.capabilities import QUESTION, capabilities_of, probed
from pyllama.common.chat.fields import Json
from pyllama.common.chat.request import EFFORTS
from pyllama.common.chat.templates import variables_of

_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_UNKNOWN = "Effort1"
_MEDIUM = EFFORTS.index("medium")
# What stands for enable_thinking in other templates: a name, and its values for on and for off.
_SWITCHES = (
    ("thinking", True, False),
    ("reasoning", True, False),
    ("disable_reasoning", False, True),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
)
_KEEPING = ("preserve_thinking", "preserved_thinking", "keep_past_thinking")
_DROPPING = ("clear_thinking", "truncate_history_thinking", "drop_thinking")

Probe = Callable[[Json], str]  # a question's prompt, from variables


class _Controls(NamedTuple):
    """The variables that a template needs for each setting, besides enable_thinking."""

    on: Json
    off: Json
    efforts: dict[str, Json]


def with_thinking(template: str, variables: Json) -> Json:
    """A request's variables, with those that make this template think as they ask.

    Unasked, enable_thinking is true, and a switch of another name keeps the template's default.
    """
    given, more = variables.copy(), {"enable_thinking": True}
    if (asked := given.get("enable_thinking")) is not None:
        controls = _controls_of(template)
        effort = given.pop("reasoning_effort") if given.get("reasoning_effort") in EFFORTS else None
        if asked:
            more |= controls.on | (controls.efforts[effort] if effort and effort != "none" else {})
        else:
            more |= (controls.efforts[effort] if effort else {}) | controls.off
    if isinstance(keeps := given.get("preserve_reasoning"), bool):
        more |= dict.fromkeys(_KEEPING, keeps) | dict.fromkeys(_DROPPING, not keeps)
    return more | given


@lru_cache(maxsize=16)
def _controls_of(template: str) -> _Controls:
    def shown(more: Json) -> str:
        return probed(template, capabilities_of(template), [QUESTION], more={"enable_thinking": True} | more)

    read = variables_of(template)
    names = [name for name in _EFFORT_NAMES if name in read] or _EFFORT_NAMES[:1]
    levels = _levels(lambda level: shown(dict.fromkeys(names, level)))
    efforts = {effort: dict.fromkeys(names, level) if level else {} for effort, level in levels.items()}
    if _switches(shown, {}, {"enable_thinking": False}):
        return _Controls({}, {}, efforts)
    for name, on, off in _SWITCHES:
        if name in read and _switches(shown, {name: on}, {name: off}) and _knows(shown, name, off):
            return _Controls({name: on}, {name: off}, efforts)
    # With no switch, the least effort is the closest to none. If levels are only copied, every model knows "low".
    if _knows(shown, names[0], levels["none"]):
        return _Controls({}, efforts["none"], efforts)
    return _Controls({}, efforts["low"] if _switches(shown, efforts["high"], efforts["low"]) else {}, efforts)


def _switches(shown: Probe, on: Json, off: Json) -> bool:
    return len({"", shown(on), shown(off)}) == 3


def _knows(shown: Probe, name: str, value: object) -> bool:
    """Whether the template acts on this value, rather than copy or ignore it as it would any other."""
    if not isinstance(value, str):
        return value is not None
    return shown({name: value}) not in ("", shown({name: _UNKNOWN}).replace(_UNKNOWN, value))


def _levels(shown: Callable[[str], str]) -> dict[str, str | None]:
    """The level to give the template for each effort. None if it refuses them all."""
    texts, unknown = [shown(effort) for effort in EFFORTS], shown(_UNKNOWN)
    honored = [at for at, text in enumerate(texts) if text not in ("", unknown)]
    levels: dict[str, str | None] = {}
    for at, effort in enumerate(EFFORTS):
        # A level that it ignores stands for its default, unless a milder one on the same side has an effect.
        milder = [one for one in honored if min(at, _MEDIUM) <= one <= max(at, _MEDIUM)]
        choices = milder or ([at] if texts[at] else [one for one in honored if one] or [at] * (not any(texts)))
        levels[effort] = EFFORTS[min(reversed(choices), key=lambda one: abs(one - at))] if choices else None
    return levels
