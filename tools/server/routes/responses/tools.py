"""The tools of a request to the Responses API, and its choice among them, as a chat's."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from pyllama.common.chat.tools import leave_out

from ...errors import Json, invalid
from ..transcript import Name, OfferedTool, Toolbox, Typed
from .client_tools import CLIENT_TOOLS, ClientTool


def qualified(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool. `functions` is the namespace of the tools that have none."""
    return name if namespace in (None, "", "functions") else f"{namespace}.{name}"


class _NamedTool(Typed):
    name: Name
    description: str | None = None
    allowed_callers: Any = None  # only the model is here to call it
    defer_loading: bool = False


class _FunctionTool(_NamedTool):
    parameters: Any = None
    strict: bool = False
    output_schema: Any = None


class _CustomTool(_NamedTool):
    format: Json | None = None


class _Namespace(_NamedTool):
    tools: list[Json]


class _OneTool(Typed):
    name: str
    namespace: str | None = None


class _AllowedTools(Typed):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json]


def _type_of(data: Json, place: str) -> str:
    if not isinstance(kind := data.get("type"), str):
        raise invalid(f"{place}.type", "is required" if kind is None else "should be a valid string")
    return kind


class ResponsesTools(Toolbox):
    """The tools that the model is offered: those of the request, and those that its input items add."""

    def __init__(self, given: list[Json]) -> None:
        super().__init__()
        self.names: dict[str, Json] = {}  # each function's and custom tool's, as a call's item gives it
        self.client_tools: dict[str, ClientTool] = {}  # by the name of its function
        self._members: dict[str, list[str]] = defaultdict(list)  # of each namespace
        self._described: dict[tuple[str, str | None], str] = {}  # the member that has a namespace's description
        self.load(given, "tools", may_replace=False)

    def load(self, given: list[Json], place: str, may_replace: bool = True) -> list[str]:
        """Add tools, and return the names by which the model knows them."""
        # The API's own tools come last, because they yield their names to the client's functions.
        entries = [(_type_of(data, f"{place}[{at}]"), data, f"{place}[{at}]") for at, data in enumerate(given)]
        entries.sort(key=lambda entry: entry[0] in CLIENT_TOOLS)
        return [name for entry in entries for name in self._load(*entry, None, may_replace)]

    def _load(self, kind: str, data: Json, place: str, group: _Namespace | None, may_replace: bool) -> Iterator[str]:
        if kind == "namespace" and not group:
            group = _Namespace.parse(data, place)
            for at, member in enumerate(group.tools):
                where = f"{place}.tools[{at}]"
                yield from self._load(_type_of(member, where), member, where, group, may_replace)
        elif kind in ("function", "custom"):
            tool = (_CustomTool if kind == "custom" else _FunctionTool).parse(data, place)
            yield self._add_named(tool, place, group, may_replace)
        elif kind in CLIENT_TOOLS and not (own := CLIENT_TOOLS[kind].parse(data, place)).is_hosted:
            name = self.name_of(type(own))
            self.add(OfferedTool("function", {"name": name, **own.function()}, place, "parameters"), may_replace=True)
            self.client_tools[name] = own
            yield name
        else:
            leave_out(kind)

    def _add_named(self, tool: _NamedTool, place: str, group: _Namespace | None, may_replace: bool) -> str:
        name = qualified(group.name if group else None, tool.name)
        is_first = group and self._described.setdefault((group.name, group.description), name) == name
        description = (
            "\n".join(filter(None, [group.description if group and is_first else None, tool.description])) or None
        )
        fields: Json = {"name": name, "description": description}
        if isinstance(tool, _CustomTool):
            self.add(OfferedTool("custom", fields | {"format": tool.format}, place, "format"), may_replace)
        elif isinstance(tool, _FunctionTool):
            fields["parameters"] = tool.parameters
            self.add(OfferedTool("function", fields, place, "parameters", tool.strict), may_replace)
        self.names[name] = {"name": tool.name} | ({"namespace": group.name} if group else {})
        self.client_tools.pop(name, None)
        if group:
            self._members[group.name].append(name)
        return name

    def name_of(self, kind: type[ClientTool]) -> str:
        """The name of the function that stands for one of the API's own tools."""
        name = kind.function_name
        while name in self.names:
            name += "_tool"
        return name

    def choose(self, choice: str | Json) -> str | Json:
        """Translate `tool_choice` for a ChatRequest."""
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            if not (names := self._referred_to(choice, "tool_choice")):
                raise invalid("tool_choice.type", f"{choice['type']!r:.60} is not a tool that can be called here")
            mode, is_one = "required", len(names) == 1
        else:
            allowed, is_one = _AllowedTools.parse(choice, "tool_choice"), False
            found = [self._referred_to(one, f"tool_choice.tools[{at}]") for at, one in enumerate(allowed.tools)]
            groups = {id(group): group for group in found}  # a namespace counts once, however often it is listed
            names = [name for group in groups.values() for name in group]
            mode = allowed.mode
        tools = [self.chosen(name, "tool_choice") for name in dict.fromkeys(names)]
        return tools[0] if is_one else {"type": "allowed_tools", "mode": mode, "tools": tools}

    def _referred_to(self, data: Json, place: str) -> list[str]:
        """The names that a reference to a tool or a namespace stands for. One that was left out has none."""
        if (kind := _type_of(data, place)) in CLIENT_TOOLS:
            return [name for name, tool in self.client_tools.items() if type(tool) is CLIENT_TOOLS[kind]]
        if kind not in ("function", "custom", "namespace"):
            return []
        one = _OneTool.parse(data, place)
        if kind == "namespace":
            return self._members.get(one.name, [])
        self.chosen(name := qualified(one.namespace, one.name), f"{place}.name")
        return [name]
