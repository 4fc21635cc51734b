"""Repairs for histories that a template refuses, or shows only in part.

Each comes with sample chats, and a template gets only the repairs whose samples it fails. A repair changes nothing
before the place that needs it, so a prompt still starts with the previous turn's.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import count, groupby, takewhile
from typing import NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.chat.request import REASONING_KEYS

Messages = list[Json]

_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")
# What a message says that is only there to make roles alternate.
_FILLERS = {"user": "Continue.", "assistant": "OK."}


class Repair(NamedTuple):
    """A change to a history, and chats that a template must show in full to do without it."""

    apply: Callable[[Messages], Messages]
    samples: tuple[str, ...]  # as `sample` reads them


def joined(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def tagged_result(message: Json) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def as_user(messages: Messages, role: str) -> Messages:
    """Messages of that role join the user's beside them, because many templates insist that roles alternate."""
    result = []
    for _, group in groupby(messages, lambda message: message["role"] in (role, "user")):
        run = list(group)
        if any(message["role"] == role for message in run):
            run = [{"role": "user", "content": joined(*(message["content"] for message in run))}]
        result += run
    return result


class _Turn(NamedTuple):
    """A message, and the tool results right after it."""

    head: Messages  # empty if the chat starts with results
    results: Messages
    answered: list[int | None]  # for each result, the place of its call in the head's

    @property
    def calls(self) -> list[Json]:
        return [call for message in self.head for call in message.get("tool_calls", ())]

    def pairs(self) -> list[tuple[Json, Json | None]]:
        calls = self.calls
        return [(one, None if at is None else calls[at]) for one, at in zip(self.results, self.answered, strict=True)]


def _turns(messages: Messages) -> Iterator[_Turn]:
    """A result answers the call with its id. One whose id no call has had answers the first that is left."""
    turns = [_Turn([], [], [])]
    for message in messages:
        if message["role"] == "tool":
            turns[-1].results.append(message)
        else:
            turns.append(_Turn([message], [], []))
    known: set[str] = set()
    for turn in turns:
        places: defaultdict[str, deque[int]] = defaultdict(deque)
        for at, call in enumerate(turn.calls):
            places[call["id"]].append(at)
        known.update(places)
        ids = [result["tool_call_id"] for result in turn.results]
        by_id = [places[one].popleft() if places[one] else None for one in ids]
        left = iter(sorted(at for waiting in places.values() for at in waiting))
        turn.answered.extend(at if one in known else next(left, None) for one, at in zip(ids, by_id, strict=True))
        yield turn


def _with_results(messages: Messages, change: Callable[[_Turn], Messages]) -> Messages:
    return [message for turn in _turns(messages) for message in (*turn.head, *change(turn))]


def results_in_order(messages: Messages) -> Messages:
    def ordered(turn: _Turn) -> Messages:
        last = len(turn.calls)
        places = [last if at is None else at for at in turn.answered]
        return [one for _, one in sorted(zip(places, turn.results, strict=True), key=lambda pair: pair[0])]

    return _with_results(messages, ordered)


def _matching_ids(messages: Messages) -> Messages:
    return _with_results(messages, lambda turn: [r | {"tool_call_id": c["id"]} if c else r for r, c in turn.pairs()])


def _names_looked_up(messages: Messages) -> Messages:
    """Name each result after the call that has its id, which spares a template a search of the whole history."""

    def named(turn: _Turn) -> Messages:
        return [
            {"name": call["function"]["name"]} | result if call and call["id"] == result["tool_call_id"] else result
            for result, call in turn.pairs()
        ]

    return _with_results(messages, named)


def _named_results(messages: Messages) -> Messages:
    def named(turn: _Turn) -> Messages:
        return [{"name": call["function"]["name"] if call else "unknown"} | result for result, call in turn.pairs()]

    return _with_results(messages, named)


def _strays_as_user(messages: Messages) -> Messages:
    """For results that answer none of the calls before them."""

    def sorted_out(turn: _Turn) -> Messages:
        pairs = turn.pairs()
        strays = joined(*(tagged_result(result) for result, call in pairs if not call))
        return [result for result, call in pairs if call] + [{"role": "user", "content": strays}] * bool(strays)

    return _with_results(messages, sorted_out)


def _all_calls_answered(messages: Messages) -> Messages:
    def completed(turn: _Turn) -> Messages:
        answered = set(turn.answered)
        missing = [call for at, call in enumerate(turn.calls) if at not in answered]
        empty = [{"role": "tool", "tool_call_id": call["id"], "content": ""} for call in missing]
        return turn.results + empty

    return _with_results(messages, completed)


def one_call_a_turn(messages: Messages) -> Messages:
    """Each call is followed by its own result."""
    result = []
    for turn in _turns(messages):
        calls, answers = turn.calls, dict(zip(turn.answered, turn.results, strict=True))
        for at, call in enumerate(calls):
            result.append(({"role": "assistant", "content": ""} if at else turn.head[0]) | {"tool_calls": [call]})
            result += [answers[at]] if at in answers else []
        result += turn.head * (not calls) + [one for one, call in turn.pairs() if not call]
    return result


def preambles_apart(messages: Messages) -> Messages:
    """The content beside calls becomes a message before them."""
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            result += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            result.append(message)
    return result


def _short_ids(messages: Messages) -> Messages:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        return call_id if _MISTRAL_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def shortened(message: Json) -> Json:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
        return message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message

    return [shortened(message) for message in messages]


def _naming_ids(messages: Messages) -> Messages:
    """Make ids unique, in Kimi's form. Cohere's templates show one result for each id, and some show ids for names."""
    result: Messages = []
    numbers = count()
    for turn in _turns(messages):
        calls = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in turn.calls]
        result += [turn.head[0] | {"tool_calls": calls}] if calls else turn.head
        for one, at in zip(turn.results, turn.answered, strict=True):
            result.append(one if at is None else one | {"tool_call_id": calls[at]["id"]})
    return result


def _opening(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _one_system(messages: Messages) -> Messages:
    opening = _opening(messages)
    return [_merged(opening), *messages[len(opening) :]] if opening else messages


def _later_systems_as_user(messages: Messages) -> Messages:
    opening = _opening(messages)
    return opening + as_user(messages[len(opening) :], "system")


def _user_first(messages: Messages) -> Messages:
    at = len(_opening(messages))
    if at < len(messages) and messages[at]["role"] == "user":
        return messages
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def _some_user(messages: Messages) -> Messages:
    """Templates do not count one that only carries results."""
    has_user = any(one["role"] == "user" and not one["content"].startswith("<tool_response>") for one in messages)
    at = len(_opening(messages))
    return messages if has_user else [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def _system_in_last_user(messages: Messages) -> Messages:
    """Mistral Nemo's template puts it there itself, but only if that is the last message of all."""
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] != "system" or not users or messages[-1]["role"] == "user":
        return messages
    at = users[-1]
    last = messages[at] | {"content": joined(messages[0]["content"], messages[at]["content"])}
    return [*messages[1:at], last, *messages[at + 1 :]]


def _no_empty_answers(messages: Messages) -> Messages:
    def is_empty(message: Json) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    return [message for message in messages if not is_empty(message)] or _user_first([])


def _merged(run: Messages) -> Json:
    keys = [key for key in ("content", *REASONING_KEYS) if any(key in message for message in run)]
    return run[-1] | {key: joined(*(message.get(key) for message in run)) for key in keys}


def _runs_merged(role: str) -> Callable[[Messages], Messages]:
    def apply(messages: Messages) -> Messages:
        result = []
        for is_run, group in groupby(messages, lambda message: message["role"] == role and "tool_calls" not in message):
            run = list(group)
            result += [_merged(run)] if is_run else run
        return result

    return apply


def _alternating(messages: Messages) -> Messages:
    """The user and the assistant's words take turns, whatever calls and results stand between them."""
    result, last = [], None
    for at, message in enumerate(messages):
        if (role := message["role"]) in _FILLERS and "tool_calls" not in message:
            if role == last:
                other = "user" if role == "assistant" else "assistant"
                # No two are equal, since some templates find the last user's message by comparing.
                result.append({"role": other, "content": _FILLERS[other], "index": at})
            last = role
        result.append(message)
    return result


IN_ORDER = Repair(results_in_order, ())
ALL_ANSWERED = Repair(_all_calls_answered, ("u c", "u c u", "u c a u", "u c c r", "u cc r", "u cc r u"))
PREAMBLES_APART = Repair(preambles_apart, ("u p r", "u p r a u"))
NAMES_LOOKED_UP = Repair(_names_looked_up, ())
SHORT_IDS = Repair(_short_ids, ("u c r",))
OF_SYSTEMS = (
    Repair(_one_system, ("s s u",)),
    Repair(_later_systems_as_user, ("s u a s u", "u a s u", "s u s", "s u c r s")),
)
# In the order that they are applied: those for calls and results, for roles, and for taking turns.
OF_CALLS = (
    Repair(_matching_ids, ("u c x", "u cc r x", "u cc x x c x")),
    Repair(_strays_as_user, ("u r", "u a r", "r u", "s r u", "u c u r", "u c r r", "u c r a r", "u c r x u x")),
    ALL_ANSWERED,
    Repair(_named_results, ("u c r", "u cc r r")),
    PREAMBLES_APART,
    Repair(_naming_ids, ("u c r", "u dd r r d r")),
    SHORT_IDS,
)
OF_ROLES = (
    Repair(_no_empty_answers, ("u e u",)),
    *OF_SYSTEMS,
    Repair(_user_first, ("a u", "s a u", "c r u", "s c r a u")),
    Repair(_some_user, ("s", "s a", "s c r")),
    Repair(_system_in_last_user, ("s u c r", "s u a")),
)
OF_TURNS = (
    Repair(_runs_merged("user"), ("u u", "u a u u")),
    Repair(_runs_merged("assistant"), ("u a a u",)),
    Repair(_alternating, ("u c r u", "u a c r a u")),
)


def sample(letters: str) -> tuple[Messages, list[str]]:
    """Make a chat from a word for each message, and list the texts that its prompt must hold.

    The words are s, u, a and r for the system, user, assistant and a result; c for a call, and cc for two; p for a call
    with content; d for one that always has the same id; e for an empty answer; and x for a result with an unknown id.
    """
    roles = {"s": "system", "u": "user", "r": "tool", "x": "tool"}
    messages, texts, waiting = [], [], deque[str]()
    for at, word in enumerate(letters.split()):
        content = "" if word[0] in "cde" else f"Text{at}"
        message: Json = {"role": roles.get(word, "assistant"), "content": content}
        texts.append(content)
        if word[0] in "cdp":
            functions: list[Json] = [
                {"name": f"name{at}{n}", "arguments": {"key": f"value{at}{n}"}} for n in range(len(word))
            ]
            message["tool_calls"] = [
                {"id": "call" if word[0] == "d" else f"call_{at}_{n}", "type": "function", "function": f}
                for n, f in enumerate(functions)
            ]
            waiting = deque(call["id"] for call in message["tool_calls"])
            texts += [text for function in functions for text in (function["name"], function["arguments"]["key"])]
        elif word in "rx":
            message["tool_call_id"] = waiting.popleft() if waiting and word == "r" else "other"
        messages.append(message)
    return messages, texts
