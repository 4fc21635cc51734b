"""Random histories and tools of the kinds that agents send and templates dislike. Each text in them is unique."""

import json
import os
import random
from itertools import count
from pathlib import Path

from tests.support import chats
from tests.support.engine import public_data

DEFINITIONS = {
    "Point": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
    "Tree": {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}},
}
LEAVES = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null", "array", "object")),
    {},
    True,
    False,
    {"type": ["string", "null"], "default": None},
    {"type": ["integer", "array"], "items": {"type": ["string", "number"]}},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None, 1.5, [1]], "default": None},
    {"type": "string", "enum": ["a", "b"], "default": "a", "description": None},
    {"const": 3},
    {"type": "object", "additionalProperties": True, "default": {}},
    {"type": "object", "required": ["absent"]},
    {"type": "array", "items": True, "default": []},
    {"type": "array", "prefixItems": [{"type": "string"}], "items": False},
    {"$ref": "#/$defs/Point"},
    {"$ref": "#/$defs/Tree"},
]
VALUES = [1, -1.5, True, None, "", [], {}, [1, "a", None], {"items": {"a": [{}]}}, 'a "b"\n<c> [d]']
KEYWORDS = ["type", "description", "items", "properties", "required", "name"]


class AwkwardChats:
    """`texts` gathers what a prompt must hold, and `preambles` those of them that stand beside calls."""

    def __init__(self, seed):
        self.random, self._numbers, self.texts, self.preambles = random.Random(seed), count(), [], []

    def text(self, kind):
        self.texts.append(f"{kind}{next(self._numbers)}x")
        return self.texts[-1]

    def schema(self, depth):
        pick = self.random.choice
        if not depth or self.random.random() < 0.55:
            return pick(LEAVES)
        one, other = self.schema(depth - 1), self.schema(depth - 1)
        return pick(
            [
                {"type": "array", "items": one},
                {"type": "object", "properties": {pick(KEYWORDS): one, "b": other}, "required": ["b"]},
                {"properties": {"a": one}, "description": "Something"},
                {"type": "object", "additionalProperties": one},
                {pick(["anyOf", "oneOf", "allOf"]): [one, other], "default": pick(VALUES)},
            ]
        )

    def tool(self):
        function = {"name": self.text("tool")}
        if self.random.random() < 0.7:
            function["description"] = self.text("Purpose")
        if self.random.random() < 0.85:
            properties = {self.text("key"): self.schema(3) for _ in range(self.random.randrange(4))}
            function["parameters"] = {"properties": properties} | self.random.choice([{}, {"type": "object"}])
            function["parameters"] |= self.random.choice([{}, {"required": list(properties)[:1]}])
            function["parameters"] |= {"$defs": DEFINITIONS} if "$ref" in json.dumps(properties) else {}
        return {"type": "function", "function": function}

    def call(self):
        name, value = self.text("called"), self.text("value")
        whole = json.dumps({"key": value, self.random.choice(KEYWORDS): self.random.choice(VALUES)})
        arguments = self.random.choice([whole] * 4 + [f'{{"key": "{value}', f'["{value}"]'])
        return chats.call(
            name, arguments, self.random.choice([f"call_{name[6:]}", f"toolu_01ABCDEFGH{name[6:]}", "", "call_0"])
        )

    def messages(self):
        messages, chance = [], self.random.random
        for kind in self.random.choices(
            ["system", "developer", "user", "assistant", "calls", "tool", "empty"],
            [2, 1, 6, 4, 6, 1, 1],
            k=self.random.randint(1, 7),
        ):
            if kind == "calls":
                messages += self._calls()
            elif kind == "empty":
                messages.append({"role": "assistant", "content": self.random.choice(["", None])})
            else:
                messages.append({"role": kind, "content": self.text(kind.title())})
                messages[-1] |= {"reasoning_content": "Hm."} if kind == "assistant" and chance() < 0.3 else {}
                messages[-1] |= {"name": "someone"} if chance() < 0.1 else {}
        return messages

    def _calls(self):
        chance = self.random.random
        calls = [self.call() for _ in range(self.random.choice([1, 1, 2, 3]))]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        if chance() < 0.4:
            message["content"] = self.text("Preamble")
            self.preambles.append(message["content"])
        message |= {"reasoning_content": "Hm."} if chance() < 0.4 else {}
        ids = [call["id"] if chance() < 0.9 else "unknown" for call in calls if chance() < 0.9]
        self.random.shuffle(ids)
        return [message, *({"role": "tool", "tool_call_id": one, "content": self.text("Result")} for one in ids)]


def published_templates():
    """The names of those in the public data. If there are none, one name, which `published` skips or fails."""
    folder = Path(os.environ.get("PYLLAMA_TEST_DATA") or "absent", "templates")
    return sorted(path.stem for path in folder.glob("*.jinja")) or ["absent"]


def published(name):
    return (public_data("templates") / f"{name}.jinja").read_text(encoding="utf-8")
