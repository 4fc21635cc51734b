"""Saved state as another program might write it: with any contents, under a right checksum."""

import json
import struct
import zlib

import numpy as np


def opened(state):
    """The header, and each section as int32."""
    at = 24 + struct.unpack_from("<I", state, 12)[0]
    header, sections = json.loads(state[24:at]), {}
    for name, size in header["sections"]:
        sections[name], at = np.frombuffer(state[at : at + size], "<i4").copy(), at + size
    return header, sections


def sealed(header, sections):
    text = json.dumps(header).encode()
    body = text + b"".join(sections.values())
    data = b"PYLLSTAT" + struct.pack("<IIQ", 1, len(text), len(body) + 28) + body
    return data + struct.pack("<I", zlib.crc32(data))


def sized(header, sections):
    return header | {"sections": [[name, part.nbytes] for name, part in sections.items()]}


def resealed(state, change):
    """With `change(header, sections)` applied."""
    header, sections = opened(state)
    change(header, sections)
    return sealed(sized(header, sections), sections)
