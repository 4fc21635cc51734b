"""The tools of a request to the Messages API. Those that Anthropic defines and its clients run become functions."""

from typing import Any

from pyllama.common.chat.syntax.description import as_json
from pyllama.common.chat.tools import leave_out

from ...body import Fields, Integer
from ...errors import Json, invalid
from ..transcript import INTEGER, STRING, Name, OfferedTool, Toolbox, object_schema

_PAIR: Json = {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 2}
_FILE_COMMANDS = (
    "view shows a folder, or a file with its lines numbered, or only those in view_range. create writes file_text. "
    "str_replace replaces old_str, which must occur exactly once, with new_str."
)


def _one_of(*values: str) -> Json:
    return STRING | {"enum": list(values)}


class _Tool(Fields):
    type: str = "custom"
    name: Name
    input_examples: list[Json] = []
    strict: bool = False
    # These change no result here.
    allowed_callers: Any = None
    cache_control: Any = None
    defer_loading: Any = None
    eager_input_streaming: Any = None

    def described(self) -> tuple[str | None, Any]:
        """The function's description and parameters."""
        raise NotImplementedError

    @property
    def version(self) -> str:
        return self.type.rpartition("_")[2]

    def function(self) -> Json:
        description, parameters = self.described()
        lines = [description, *(f"Example: {as_json(example)}" for example in self.input_examples)]
        return {"name": self.name, "description": "\n".join(filter(None, lines)) or None, "parameters": parameters}


class _CustomTool(_Tool):
    description: str | None = None
    input_schema: Any = None

    def described(self) -> tuple[str | None, Any]:
        return self.description, self.input_schema


class _Bash(_Tool):
    def described(self) -> tuple[str, Json]:
        description = "Run a command in a bash session that keeps its state. Give either command, or restart."
        return description, object_schema({}, command=STRING, restart={"type": "boolean"})


class _TextEditor(_Tool):
    max_characters: Any = None  # the client truncates

    def described(self) -> tuple[str, Json]:
        """The versions before 20250429 can undo, and those before 20250728 take the text to insert as new_str."""
        undo, text = ["undo_edit"] * (self.version < "20250429"), "new_str"
        if self.version >= "20250728":
            text = "insert_text"
        description = f"View, create and edit files. {_FILE_COMMANDS} insert adds {text} after the line insert_line."
        required = {"command": _one_of("view", "create", "str_replace", "insert", *undo), "path": STRING}
        texts = dict.fromkeys(("file_text", "old_str", "new_str", text), STRING)
        return description, object_schema(required, view_range=_PAIR, insert_line=INTEGER, **texts)


class _Memory(_Tool):
    def described(self) -> tuple[str, Json]:
        description = (
            "Keep notes between conversations, as files in the folder /memories. View it before you begin a task. "
            f"{_FILE_COMMANDS} insert adds insert_text after the line insert_line. delete removes the path. "
            "rename moves old_path to new_path. Every command but rename needs a path."
        )
        command = _one_of("view", "create", "str_replace", "insert", "delete", "rename")
        texts = dict.fromkeys(
            ("path", "file_text", "old_str", "new_str", "insert_text", "old_path", "new_path"), STRING
        )
        return description, object_schema({"command": command}, **texts, view_range=_PAIR, insert_line=INTEGER)


class _Computer(_Tool):
    display_width_px: Integer
    display_height_px: Integer
    display_number: Any = None
    enable_zoom: bool = False

    def described(self) -> tuple[str, Json]:
        description = (
            f"Use the mouse and keyboard of a computer whose screen is {self.display_width_px} by "
            f"{self.display_height_px} pixels. A coordinate is [x, y]. text is what to type, or keys such as ctrl+s."
        )
        actions = "screenshot cursor_position key type mouse_move left_click right_click middle_click double_click"
        actions += " left_click_drag"
        optional = {"coordinate": _PAIR, "text": STRING}
        if self.version >= "20250124":
            actions += " triple_click left_mouse_down left_mouse_up scroll hold_key wait"
            optional |= {"start_coordinate": _PAIR, "duration": {"type": "number"}, "scroll_amount": INTEGER}
            optional["scroll_direction"] = _one_of("up", "down", "left", "right")
        if self.enable_zoom:
            actions += " zoom"
            description += " zoom shows the region [left, top, right, bottom]."
            optional["region"] = _PAIR | {"minItems": 4, "maxItems": 4}
        return description, object_schema({"action": _one_of(*actions.split())}, **optional)


# By type, without the date that ends it.
_KINDS: dict[str, type[_Tool]] = {
    "custom": _CustomTool,
    "bash": _Bash,
    "text_editor": _TextEditor,
    "memory": _Memory,
    "computer": _Computer,
}


class MessagesTools(Toolbox):
    """The tools that the model is offered: those of the request, as its messages add to and remove from them."""

    def __init__(self, given: list[Json]) -> None:
        super().__init__()
        self._removed: dict[str, OfferedTool] = {}
        for at, data in enumerate(given):
            self.load(data, f"tools[{at}]", may_replace=False)

    def load(self, data: Json, place: str, may_replace: bool = True) -> None:
        if not isinstance(kind := data.get("type") or "custom", str):
            raise invalid(f"{place}.type", "should be a valid string")
        if not (fields := _KINDS.get(kind.rstrip("0123456789").removesuffix("_"))):
            leave_out(kind)
            return
        tool = fields.parse(data, place)
        self.add(OfferedTool("function", tool.function(), place, "input_schema", tool.strict), may_replace)

    def switch(self, name: str, is_on: bool) -> None:
        """Remove a tool, or offer it again."""
        source, target = (self._removed, self.offered) if is_on else (self.offered, self._removed)
        if name in source:
            target[name] = source.pop(name)
