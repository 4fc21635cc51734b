"""Jinja's immutable sandbox, with every loop, call and new value charged to a budget."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType
from typing import Any, NoReturn, cast

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pyllama.core.chat.budget import STEP, TemplateBudget

# It is unset while a template compiles, which keeps Jinja from working out constant expressions then.
BUDGET: ContextVar[TemplateBudget] = ContextVar("budget")

_SHORT_LOOP = 256  # steps, which are paid for at once
_DICT_ATTRIBUTES = frozenset(dir(dict))
# These change nothing, and give little more than they are given.
_HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset(["get", "items", "keys", "values"]),
    str: frozenset(["endswith", "lstrip", "rstrip", "split", "startswith", "strip"]),
    LoopContext: frozenset(["first", "index", "index0", "last", "length"]),
}
_attribute = object.__getattribute__


def _made(value: Any) -> Any:
    budget = BUDGET.get()
    budget.spend(len(value) if type(value) is str else budget.size(value))
    return value


def _counted(items: Iterable[Any]) -> Iterable[Any]:
    if type(items) in (list, range) and (count := len(cast(Sized, items))) <= _SHORT_LOOP:
        BUDGET.get().spend(count * STEP)
        return items
    return _one_by_one(items)


def _one_by_one(items: Iterable[Any]) -> Iterator[Any]:
    budget = BUDGET.get()
    for item in items:
        budget.spend()
        yield item


def _copied(value: Any) -> Any:
    """A slice, which shares its items."""
    BUDGET.get().spend(len(value))
    return value


def _changed(holder: Any, name: str, method: str, *operands: Any) -> Any:
    """Call `append` or `pop` on a namespace's list, as Kimi's templates do. A copy takes the list's place."""
    if not isinstance(holder, Namespace) or not isinstance(items := getattr(holder, name, None), list):
        raise SecurityError(f"it calls {method!r} on what is not a namespace's list")
    result = getattr(items := items.copy(), method)(*operands)
    holder[name] = _made(items)
    return result


def _charged(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some filters a context before their subject

    @wraps(function)
    def charged(*args: Any, **options: Any) -> Any:
        subject, operands = list(args[first]) if name == "join" else args[first], args[first + 1 :]
        BUDGET.get().afford_call(name, subject, [*operands, *options.values()])
        return _made(function(*args[:first], subject, *operands, **options))

    return charged


class _Dict:
    """The class itself would lend its methods, such as update, to any dictionary."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **more: Any) -> dict[Any, Any]:
        return dict(*items, **more)


class _SafeNamespace(Namespace):
    def __getattribute__(self, name: str) -> Any:
        """Libraries look for hooks such as __html__, and would call them outside the sandbox."""
        if name == "__class__":
            return _SafeNamespace
        if name.startswith("__"):
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        """Without its contents, which can grow after they were charged."""
        return "<Namespace>"


class _Metering(NodeTransformer):
    """Routes what Jinja would compile to plain Python through filters."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_counted", node.iter)
        elif isinstance(node, nodes.Call) and (change := _list_change(node)):
            return change
        elif isinstance(node, nodes.Concat):
            return _through("join", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("_copied", node)
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _through("_made", node)
        return node


def _list_change(call: nodes.Call) -> nodes.Filter | None:
    method = call.node
    if (
        isinstance(method, nodes.Getattr)
        and method.attr in ("append", "pop")
        and isinstance(method.node, nodes.Getattr)
    ):
        return _through(
            "_changed", method.node.node, nodes.Const(method.node.attr), nodes.Const(method.attr), *call.args
        )
    return None


def _through(name: str, node: nodes.Node, *operands: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(operands), [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_made, **options)
        self.filters = {name: _charged(name, function) for name, function in (self.filters | filters).items()}
        self.filters |= {"_made": _made, "_counted": _counted, "_copied": _copied, "_changed": _changed}
        self.globals |= {"namespace": _SafeNamespace, "dict": _Dict()}
        del self.globals["lipsum"]

    def metered(self, tree: nodes.Template) -> nodes.Template:
        _Metering().visit(tree)
        tree.set_environment(self)
        return tree

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        return "".join(map(_made, pieces))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's checks take most of a rendering's time, and the commonest cases need none."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _SafeNamespace and attribute[0] != "_":
            values = _attribute(obj, "_Namespace__attrs")
            if attribute in values and not callable(value := values[attribute]):
                return value
        elif attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        kind = type(function)
        is_harmless = kind is BuiltinMethodType and function.__name__ in _HARMLESS.get(type(function.__self__), ())
        if is_harmless or kind is Macro:
            BUDGET.get().spend()
            options.pop("_loop_vars", None)
            options.pop("_block_vars", None)
            if kind is Macro:
                return _made(function(context.eval_ctx, *args, **options))
            value = function(*args, **options)
            return value if function.__name__ == "get" else _made(value)  # `get` makes nothing
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            args = (list(args[0]), *args[1:]) if method.__name__ == "join" and args else args
            given = [value for key, value in options.items() if key not in ("_loop_vars", "_block_vars")]
            BUDGET.get().afford_call(method.__name__, subject, [*args, *given])
        elif isinstance(function, LoopContext):  # the next level of a recursive loop
            args, options = tuple(map(_counted, args or [options["iterable"]])), {}
        BUDGET.get().spend()
        return _made(super().call(context, function, *args, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if type(left) is str and type(right) is str and operator == "+":
            BUDGET.get().spend(len(left) + len(right))
            return left + right
        BUDGET.get().afford_operator(operator, left, right)
        return _made(super().call_binop(context, operator, left, right))

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        """Jinja would print nothing in its place, and carry on."""
        raise SecurityError(f"it reaches for the Python attribute {attribute!r}")
