"""The inputs on which embeddings, ranks and adapters are compared with the oracles."""

from tests.support import tiny, tiny_adapters

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MINILM_LENGTH = 256  # its max_seq_length
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants, which makes it the largest city of Germany.",
    "Berlin is well known for its museums.",
    "A kettle boils sooner on a mountain, because the air presses less on the water. " * 20,
    "Héllo, WORLD! 你好 🦙",
    "no",
]

TOKENS, ROWS = tiny.TOKENS[:40], [0, 17, 39]
DECODERS = ("llama", "gpt2")

DEEP = {"num_hidden_layers": 4}
PROMPTS = "one two\nthe brown fox\nAAAA 12"
# The flags of llama-embedding, on the llama of DEEP's sizes. {0} and {1} are the files of `control_vectors`.
RUNS = {
    "none": "--pooling none",
    "mean": "--pooling mean",
    "cls": "--pooling cls --embd-normalize 1",
    "last": "--pooling last --embd-normalize -1",
    "non-causal": "--pooling mean --attention non-causal --embd-normalize 3",
    "steered": "--pooling last --control-vector {0} --control-vector-scaled {1}:-0.5 --embd-normalize 0",
    "steered in part": "--pooling last --control-vector {0} --control-vector-layer-range 2 2",
}
LAYOUTS = [
    ["-p", prompts, "--pooling", pooling, "--embd-output-format", format, "--embd-normalize", kind]
    for prompts, pooling, format, kind in [
        (PROMPTS, "mean", "", "2"),
        (PROMPTS, "mean", "", "0"),
        ("one", "mean", "", "2"),
        ("one two", "none", "", "2"),
        ("one\ntwo", "last", "array", "2"),
        ("one", "last", "json", "0"),
        ("one\ntwo", "last", "json+", "2"),
        ("one\ntwo", "last", "raw", "2"),
    ]
]


def control_vectors(folder):
    return [
        tiny_adapters.write_control_vector(folder / f"vector-{seed}.gguf", tiny_adapters.directions(layers, seed))
        for seed, layers in enumerate((3, 2))
    ]


def run_flags(name, path, vectors):
    flags = [word.format(*vectors) for word in RUNS[name].split()]
    return ["-m", str(path), "-p", PROMPTS, "--embd-output-format", "array", "-t", "1", *flags]
