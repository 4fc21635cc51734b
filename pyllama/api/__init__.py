"""The flat API, by topic. It joins the models, the core and the backends."""

import importlib
import pkgutil
from typing import Any

from pyllama import PREFIXES, errors


def public_names() -> dict[str, Any]:
    """Every function, struct, constant and exception of the API."""
    names = {name: value for name, value in vars(errors).items() if name.endswith("Error")}
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        names |= {name: value for name, value in vars(module).items() if name.lower().startswith(PREFIXES)}
    return names
