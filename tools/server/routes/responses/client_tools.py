"""The tools that the Responses API defines and its clients run. The model is offered each as a function."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...body import Fields, Integer
from ...errors import Json
from ..transcript import INTEGER, STRING, STRINGS, Typed, object_schema


class ClientTool(Typed, ABC):
    """A tool's fields in a request, and how its calls are written as a function's and as items."""

    function_name: ClassVar[str]
    item_type: ClassVar[str]
    id_prefix: ClassVar[str]

    allowed_callers: Any = None

    @property
    def is_hosted(self) -> bool:
        return False

    @abstractmethod
    def function(self) -> Json:
        """The function's description and parameters."""

    @abstractmethod
    def item(self, arguments: Json) -> Json:
        """The fields of the item for a call."""

    @staticmethod
    def arguments(item: Json) -> Any:
        """The function's arguments in the item of an earlier call."""
        return _given(item.get("action"))


def _given(fields: Any) -> Any:
    return {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields


class _Skill(Fields):
    name: str = ""
    description: str = ""
    path: str = ""


class _Environment(Typed):
    skills: list[_Skill] = []


class Shell(ClientTool):
    function_name, item_type, id_prefix = "shell", "shell_call", "sh_"

    environment: _Environment | None = None

    @property
    def is_hosted(self) -> bool:
        return self.environment is not None and self.environment.type != "local"

    def function(self) -> Json:
        skills = self.environment.skills if self.environment else []
        lines = [f"The skill {skill.name} is in {skill.path}: {skill.description}" for skill in skills]
        return {
            "description": "\n".join(["Run shell commands, one after another, and get their output.", *lines]),
            "parameters": object_schema({"commands": STRINGS}, timeout_ms=INTEGER, max_output_length=INTEGER),
        }

    def item(self, arguments: Json) -> Json:
        return {"action": {"timeout_ms": None, "max_output_length": None} | arguments}


class LocalShell(ClientTool):
    function_name, item_type, id_prefix = "local_shell", "local_shell_call", "lsh_"

    def function(self) -> Json:
        env = {"type": "object", "additionalProperties": STRING}
        return {
            "description": 'Run a program and get its output. The command is its arguments: ["bash", "-c", "ls"].',
            "parameters": object_schema({"command": STRINGS}, working_directory=STRING, timeout_ms=INTEGER, env=env),
        }

    def item(self, arguments: Json) -> Json:
        return {"action": {"type": "exec", "env": {}} | arguments}

    @staticmethod
    def arguments(item: Json) -> Any:
        if not isinstance(action := item.get("action"), dict):
            return action
        return {key: value for key, value in action.items() if key != "type" and value not in (None, {})}


class ApplyPatch(ClientTool):
    function_name, item_type, id_prefix = "apply_patch", "apply_patch_call", "apc_"

    def function(self) -> Json:
        operation = STRING | {"enum": ["create_file", "update_file", "delete_file"]}
        description = (
            "Create, update or delete one file. To create it, the diff has each of its lines after a +. To update it, "
            "the diff has hunks: a line of @@, and then lines that start with a space to keep, - to remove or + to "
            "add. Give some unchanged lines around each change, and no line numbers or file headers."
        )
        parameters = object_schema({"operation": operation, "path": STRING}, diff=STRING)
        return {"description": description, "parameters": parameters}

    def item(self, arguments: Json) -> Json:
        diff = {} if arguments.get("operation") == "delete_file" else {"diff": arguments.get("diff", "")}
        return {"operation": {"type": arguments.get("operation"), "path": arguments.get("path"), **diff}}

    @staticmethod
    def arguments(item: Json) -> Any:
        if not isinstance(operation := _given(item.get("operation")), dict):
            return operation
        return {"operation" if key == "type" else key: value for key, value in operation.items()}


def _action(kind: str, **fields: Json) -> Json:
    return object_schema({"type": STRING | {"enum": [kind]}, **fields})


_POINT = {"x": INTEGER, "y": INTEGER}
_ACTIONS = [
    _action("screenshot"),
    _action("click", button=STRING | {"enum": ["left", "right", "wheel", "back", "forward"]}, **_POINT),
    _action("double_click", **_POINT),
    _action("move", **_POINT),
    _action("drag", path={"type": "array", "items": object_schema(_POINT)}),
    _action("scroll", **_POINT, scroll_x=INTEGER, scroll_y=INTEGER),
    _action("keypress", keys=STRINGS),
    _action("type", text=STRING),
    _action("wait"),
]


class Computer(ClientTool):
    """Its preview has one `action` in a call, and its later form a list of `actions`."""

    function_name, item_type, id_prefix = "computer", "computer_call", "cu_"

    display_width: Integer | None = None
    display_height: Integer | None = None
    environment: str | None = None

    def function(self) -> Json:
        lines = ["Use the mouse and keyboard of a computer, and get a screenshot. Positions are in pixels."]
        lines += [f"The screen is {self.display_width} by {self.display_height}."] * bool(self.display_width)
        lines += [f"The environment is {self.environment}."] * bool(self.environment)
        action = {"anyOf": _ACTIONS}
        actions = {"type": "array", "items": action, "minItems": 1}
        parameters = object_schema({"actions": actions} if self.type == "computer" else {"action": action})
        return {"description": " ".join(lines), "parameters": parameters}

    def item(self, arguments: Json) -> Json:
        return arguments | {"pending_safety_checks": []}

    @staticmethod
    def arguments(item: Json) -> Any:
        if isinstance(actions := item.get("actions"), list) and actions:
            return {"actions": list(map(_given, actions))}
        return {"action": _given(item.get("action"))}


class ToolSearch(ClientTool):
    function_name, item_type, id_prefix = "tool_search", "tool_search_call", "tsc_"

    execution: str = "server"
    description: str | None = None
    parameters: Any = None

    @property
    def is_hosted(self) -> bool:
        return self.execution != "client"

    def function(self) -> Json:
        return {
            "description": self.description or "Search for more tools.",
            "parameters": self.parameters or object_schema({"query": STRING}),
        }

    def item(self, arguments: Json) -> Json:
        return {"execution": "client", "arguments": arguments}

    @staticmethod
    def arguments(item: Json) -> Any:
        return item.get("arguments")


# By the type that a tool or a choice of it has.
CLIENT_TOOLS: dict[str, type[ClientTool]] = {
    "shell": Shell,
    "local_shell": LocalShell,
    "apply_patch": ApplyPatch,
    "tool_search": ToolSearch,
    **dict.fromkeys(("computer", "computer_use", "computer_use_preview"), Computer),
}
