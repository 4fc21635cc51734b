"""The types that conversion writes. This module is quick to import."""

from pyllama.errors import UnsupportedError
from pyllama.ggml import GgmlType

# With its number in general.file_type.
FILE_TYPES = {GgmlType.F32: 0, GgmlType.F16: 1, GgmlType.BF16: 32, GgmlType.Q8_0: 7}


def parse_file_type(name: str) -> GgmlType:
    by_name = {type.name: type for type in FILE_TYPES}
    if name.upper() not in by_name:
        raise UnsupportedError(f"cannot convert to {name}; the types are {', '.join(by_name)}")
    return by_name[name.upper()]
