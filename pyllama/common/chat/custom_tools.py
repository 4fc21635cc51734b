"""OpenAI's custom tools, whose input is free text. The model calls each as a function with one string argument."""

import codecs
import json
import re

from pyllama.common.chat.fields import Json, typed
from pyllama.errors import FieldError

INPUT = "input"

_GRAMMARS = {"lark": "Lark grammar", "regex": "regular expression"}
_PIECE = re.compile(r'(?P<text>[^"\\]+)|(?P<escape>\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))|(?P<end>")|\\')
_OPEN_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?")


def as_function(tool: Json, where: str) -> tuple[Json, Json]:
    """A custom tool as the function that the template is given, and the schema that its arguments are held to."""

    def schema(**keywords: Json) -> Json:
        return {"type": "object", "properties": {INPUT: {"type": "string", **keywords}}, "required": [INPUT]}

    lines = [typed(tool.get("description") or "", str, f"{where}.description")]
    if grammar := _grammar(tool.get("format"), f"{where}.format"):
        lines.append(f"The {INPUT} must match this {_GRAMMARS[grammar['syntax']]}:\n{grammar['definition']}")
    function = {"name": tool.get("name"), "description": "\n".join(filter(None, lines)), "parameters": schema()}
    return function, schema(**{"x-grammar": grammar} if grammar else {}) | {"additionalProperties": False}


def _grammar(form: Json | None, where: str) -> Json | None:
    """Chat Completions nests the grammar in the format, and the Responses API does not."""
    if form is None or typed(form, dict, where).get("type") == "text":
        return None
    if form.get("type") != "grammar":
        raise FieldError(f"{where}.type", f"must be 'text' or 'grammar', not {form.get('type')!r:.40}")
    grammar = typed(form["grammar"], dict, where := f"{where}.grammar") if "grammar" in form else form
    if typed(syntax := grammar.get("syntax"), str, f"{where}.syntax") not in _GRAMMARS:
        raise FieldError(f"{where}.syntax", f"must be 'lark' or 'regex', not {syntax!r:.40}")
    return {"syntax": syntax, "definition": typed(grammar.get("definition"), str, f"{where}.definition")}


def as_function_call(call: Json, where: str) -> Json:
    """An entry of a message's `tool_calls`, with a custom tool's call written as its function's."""
    if typed(call, dict, where).get("type") != "custom":
        return call
    custom = typed(call.get("custom"), dict, f"{where}.custom")
    arguments = {INPUT: typed(custom.get("input") or "", str, f"{where}.custom.input")}
    return {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}


class InputDecoder:
    """Decodes a custom tool's input from its function's arguments, `{"input": "..."}`, as they stream."""

    def __init__(self) -> None:
        self._quotes = 0  # the third opens the input, and the fourth closes it
        self._held = ""  # the start of an escape
        self._units = codecs.getincrementaldecoder("utf-16-le")("replace")  # joins escaped surrogate pairs

    def push(self, arguments: str) -> str:
        """The text that this piece of the arguments adds to the input."""
        text, self._held, pieces = self._held + arguments, "", []
        for match in _PIECE.finditer(text):
            if match["end"]:
                self._quotes += 1
            elif self._quotes == 3:
                if _OPEN_ESCAPE.fullmatch(text, match.start()):
                    self._held = text[match.start() :]
                    break
                pieces.append(json.loads(f'"{match[0]}"') if match["escape"] else match[0])
        return self._units.decode("".join(pieces).encode("utf-16-le", "surrogatepass"), final=self._quotes > 3)
