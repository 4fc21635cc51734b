"""Adds what is new to the snapshot, and writes the stored files that are missing: python -m tests.promises.record"""

import os
import sys
import tempfile
from pathlib import Path

from tests.promises import snapshot, surface
from tests.promises.models import write_model
from tests.promises.writers import STORED, WRITERS


def main():
    today = surface.today()
    if faults := [fault for part in snapshot.PARTS for fault in snapshot.broken(snapshot.read(part), today[part])]:
        sys.exit("Nothing was written, because these promises are broken:\n" + "\n".join(faults))
    for part in snapshot.PARTS:
        snapshot.write(part, today[part])
    os.environ["PYLLAMA_NO_GPU"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            if not (STORED / name).exists():
                write(write_model(Path(folder), name.partition("-")[0]), STORED / name)


if __name__ == "__main__":
    main()
