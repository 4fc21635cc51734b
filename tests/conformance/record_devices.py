"""Records how far llama.cpp is from transformers on the files that devices are checked with."""

import json

from pyllama.common.hub.locate import HubOptions, hub_model
from tests.conformance import oracles
from tests.support import engine, placed_models, probes


def main():
    paths = {type: hub_model(placed_models.name(type), HubOptions()) for type in placed_models.TYPES}
    tokens = placed_models.tokens(paths["F16"])
    truth = oracles.transformers_logits(oracles.checkpoint_folder(probes.SMOL), tokens)
    found = {type: engine.mean_kl(truth, oracles.llama_cpp_logits(path, tokens)) for type, path in paths.items()}
    (probes.RECORDED / "llama_cpp_divergences.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
