"""The tools of OpenAI's Responses API, as a chat's functions."""

import logging
from typing import Literal

from ...body import Fields
from ...errors import Json, invalid
from ..transcript import Name, Toolbox, typed
from .items import CUSTOM_INPUT, qualified

log = logging.getLogger("pyllama.server")


class _Named(Fields):
    type: str
    name: Name
    description: str | None = None
    allowed_callers: list[Literal["direct"]] = []
    defer_loading: bool = False


class _Function(_Named):
    parameters: Json | None = None
    strict: bool = False
    output_schema: Json | None = None


class _FreeText(Fields):
    type: str


class _Pattern(_FreeText):
    syntax: Literal["regex"]
    definition: str


class _Custom(_Named):
    format: Json = {"type": "text"}

    def parameters(self, place: str) -> Json:
        kinds: dict[str, type[_FreeText]] = {"text": _FreeText, "grammar": _Pattern}
        format = typed(self.format, f"{place}.format", kinds)
        pattern = {"pattern": f"^(?:{format.definition})$"} if isinstance(format, _Pattern) else {}
        return {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", **pattern}},
            "required": [CUSTOM_INPUT],
        }


class _Namespace(_Named):
    description: str
    tools: list[Json]


class _OneTool(Fields):
    type: str
    name: str
    namespace: str | None = None


class _AllowedTools(Fields):
    type: str
    mode: Literal["auto", "required"]
    tools: list[Json]


_CALLABLE: dict[str, type[_Named]] = {"function": _Function, "custom": _Custom}
_CHOOSABLE = dict.fromkeys(_CALLABLE, _OneTool)


class ResponsesTools(Toolbox):
    def __init__(self, given: list[Json]) -> None:
        super().__init__()
        self.names: dict[str, Json] = {}  # each function's, as a call's item gives it
        self.custom: set[str] = set()
        for at, data in enumerate(given):
            place = f"tools[{at}]"
            # Codex offers this by default. It searches only the provider's own index, and here there is none.
            if data.get("type") == "web_search" and data.get("external_web_access") is False:
                log.warning("%s is an offline web search, which is left out", place)
            elif isinstance(tool := typed(data, place, _CALLABLE | {"namespace": _Namespace}), _Namespace):
                for index, member in enumerate(tool.tools):
                    self._add(typed(member, where := f"{place}.tools[{index}]", _CALLABLE), where, tool)
            else:
                self._add(tool, place, None)

    def _add(self, tool: _Named, place: str, group: _Namespace | None) -> None:
        name = qualified(group.name if group else None, tool.name)
        description = "\n".join(filter(None, [group.description if group else None, tool.description])) or None
        function: Json = {"name": name, "description": description}
        if isinstance(tool, _Custom):
            self.add(function | {"parameters": tool.parameters(place)}, True, place, "format")
            self.custom.add(name)
        elif isinstance(tool, _Function):
            self.add(function | {"parameters": tool.parameters}, tool.strict, place, "parameters")
        self.names[name] = {"name": tool.name} | ({"namespace": group.name} if group else {})

    def choose(self, choice: str | Json) -> str | Json:
        """The library's tool_choice. Tools that it does not allow are removed."""
        if isinstance(choice, str):
            return choice
        kinds: dict[str, type[Fields]] = {**_CHOOSABLE, "allowed_tools": _AllowedTools}
        if not isinstance(allowed := typed(choice, "tool_choice", kinds), _AllowedTools):
            return self._one(choice, "tool_choice")
        if not allowed.tools:
            raise invalid("tool_choice.tools", "is empty")
        chosen = [self._one(one, f"tool_choice.tools[{at}]") for at, one in enumerate(allowed.tools)]
        names = {one["function"]["name"] for one in chosen}
        self.functions = {name: function for name, function in self.functions.items() if name in names}
        return allowed.mode

    def _one(self, data: Json, place: str) -> Json:
        one = typed(data, place, _CHOOSABLE)
        return self.chosen(qualified(one.namespace, one.name), f"{place}.name")
