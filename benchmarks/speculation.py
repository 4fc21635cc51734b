"""Time speculation against plain decoding, through llama-server. Each run has a new server."""

import argparse
import statistics

from benchmarks import engines, files, pages
from tests.support.server import serving

_LETTER = (
    "Dear Ms. Okafor, thank you for your letter of the third of March. We have now looked at the damp in the north "
    "wall of the reading room, and we agree that it comes from the gutter and not from the ground. The builder can "
    "come on Monday, and he expects the work to take four days. During that time the reading room will be closed, but "
    "the lending desk will stay open at its usual hours. We will move the local history shelves to the first floor, so "
    "that the maps and parish records stay dry. Please tell your volunteers that the side door will be locked, and "
    "that they should use the main entrance until the scaffolding has come down."
)
PROMPTS = {
    "code": "Write a Python class for a binary search tree, with insert, search and in-order traversal methods.",
    "edit": f"Repeat this letter word for word, but change Monday to Thursday.\n\n{_LETTER}",
    "prose": "Write a short story about a lighthouse keeper who finds something strange on the beach.",
}
CASES = [("draft model", "code"), ("draft model", "prose"), ("n-gram", "edit"), ("n-gram", "prose")]


def reply(flags: list[object], prompt: str) -> tuple[str, dict[str, float]]:
    with serving(*flags) as server:
        asked = {"messages": [{"role": "user", "content": PROMPTS[prompt]}], "max_tokens": 192, "temperature": 0}
        found = server.post("/v1/chat/completions", **asked)
    return found["choices"][0]["message"]["content"], found["timings"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    plain = ["-m", files.model("1.7B", "Q8_0"), "-t", args.threads]
    ways = {"draft model": ["-md", files.model("135M", "Q8_0")], "n-gram": ["--spec-type", "ngram-simple"]}
    rows = []
    for way, prompt in CASES:
        runs = [[reply(flags, prompt) for flags in (plain + ways[way], plain)] for _ in range(args.rounds)]
        if len({text for pair in runs for text, _ in pair}) != 1:
            raise SystemExit(f"the {way} changed the reply to the {prompt} prompt")
        ours, theirs = ([pair[at][1]["predicted_per_second"] for pair in runs] for at in range(2))
        right, tried = (sum(pair[0][1].get(key, 0) for pair in runs) for key in ("draft_n_accepted", "draft_n"))
        speeds = [f"{statistics.median(each):.1f}" for each in (theirs, ours)]
        rows.append([way, prompt, f"{right / max(tried, 1):.0%}", *speeds, f"{engines.median_ratio(ours, theirs):.2f}"])
        print(rows[-1], flush=True)
    table = pages.table(["Draft source", "Prompt", "Accepted", "Plain", "Speculating", "Ratio"], rows, text_columns=2)
    pages.replace_section("speculation.md", "speed", f"{pages.setting(args)}\n\n{table}")


if __name__ == "__main__":
    main()
