"""The flat API, by topic: opaque handles, and the functions of llama.h and mtmd.h over them."""

import importlib
import pkgutil
from typing import Any

from pyllama import PREFIXES, errors


def public_names() -> dict[str, Any]:
    """Every function, struct, constant and exception of the API."""
    names = {name: value for name, value in vars(errors).items() if name.endswith("Error")}
    topics = [f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__)]
    for module in map(importlib.import_module, ["pyllama.runtime.constants", "pyllama.runtime.params", *topics]):
        names |= {name: value for name, value in vars(module).items() if name.lower().startswith(PREFIXES)}
    return names
