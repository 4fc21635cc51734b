"""Asks llama.cpp build 9222 about each sampler, and rewrites tests/recorded/sampler_rounds.json."""

import json
import tempfile
from pathlib import Path

from pyllama.common.hub.locate import HubOptions, hub_model
from tests.conformance import libllama
from tests.support import engine, probes, sampler_cases


def main():
    with tempfile.TemporaryDirectory() as scratch:
        path = sampler_cases.vocab_file(hub_model(probes.SMOL, HubOptions()), Path(scratch))
        rounds, lines = sampler_cases.rounds(engine.load_vocab(path)), []
        for name, steps in sampler_cases.CHAINS.items():
            answer = sampler_cases.summary(libllama.ask(libllama.play, steps, path, rounds))
            answer["names"] = libllama.ask(libllama.names, steps, path)
            lines.append(f"{json.dumps(name)}: {json.dumps(answer)}")
    (probes.RECORDED / "sampler_rounds.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
