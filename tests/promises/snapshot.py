"""The recorded facts about each public subject, and how today's compare with them."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("snapshot")
PARTS = ("library", "flags", "variables", "routes")


def read(part):
    return json.loads((FOLDER / f"{part}.json").read_text())


def write(part, subjects):
    lines = (f"{json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in sorted(subjects.items()))
    (FOLDER / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def lacking(subjects, other):
    """What `other` does not have of `subjects`."""
    absent = [subject for subject in subjects if subject not in other]
    both = [subject for subject in subjects if subject in other]
    return absent + [
        f"{subject}: {fact}" for subject in both for fact in subjects[subject] if fact not in other[subject]
    ]


def broken(promised, today):
    """The one addition that breaks a caller is a parameter that it must now give."""
    added = [subject for subject in today if subject not in promised and "(" in subject]
    required = [name for name in added if name.partition("(")[0] in promised and "optional" not in today[name]]
    return lacking(promised, today) + [f"{name} is new, and has no default" for name in required]
