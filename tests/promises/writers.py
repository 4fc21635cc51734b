"""How each stored file was made, by the means that a user has. A file's name starts with its model's."""

import pickle
import subprocess
from functools import partial
from pathlib import Path

import pyllama as ll
from tests.promises.models import TEXT, TOKENS
from tests.support import commands
from tests.support.engine import context, decode_all, load
from tests.support.server import serving

STORED = Path(__file__).with_name("stored")
SHARED, SAVED = 7, 12  # the lengths of sequences 1 and 0
N_CHUNKS, CHUNK_SIZE = 2, 32
API_KEY = "stored"


def _two_sequences(model):
    ctx = context(load(model), n_ctx=64, n_seq_max=2)
    decode_all(ctx, TOKENS[:SHARED])
    ll.llama_memory_seq_cp(ll.llama_get_memory(ctx), 0, 1, -1, -1)
    decode_all(ctx, TOKENS[SHARED:SAVED])
    return ctx


def _whole_state(model, target):
    ll.llama_state_save_file(_two_sequences(model), target, TOKENS[:SAVED])


def _sequence_state(model, target):
    ll.llama_state_seq_save_file(_two_sequences(model), target, 0, TOKENS[:SAVED])


def _pickled_state(model, target):
    llm = ll.Llama(model, seed=1)
    llm.eval(TOKENS[:SAVED])
    target.write_bytes(pickle.dumps(llm.save_state()))


def _prompt_cache(model, target):
    commands.output("llama-completion", "-m", model, "-p", TEXT[:SAVED], "-n", 0, "--prompt-cache", target)


def _slot(model, target, key=None):
    with serving("-m", model, "--slot-save-path", target.parent, *(("--api-key", key) if key else ())) as server:
        server.http.headers.update({"x-api-key": key} if key else {})
        server.post("/completion", prompt=TEXT[:SAVED], n_predict=0, id_slot=0)
        server.post("/slots/0?action=save", filename=target.name)


def _importance(model, target, form):
    (text := model.with_name("text.txt")).write_text(TEXT * 4)
    sizes = ("-c", CHUNK_SIZE, "--chunks", N_CHUNKS)
    # The file records the text's path, so that is given from its own folder.
    arguments = commands.command("llama-imatrix", "-m", model, "-f", text.name, "-o", target, *sizes)
    subprocess.run([*arguments, "--output-format", form], cwd=text.parent, check=True)


WRITERS = {
    "plain-whole-v1.state": _whole_state,
    "plain-sequence-v1.state": _sequence_state,
    "hybrid-whole-v1.state": _whole_state,
    "hybrid-sequence-v1.state": _sequence_state,
    "plain-llama-v1.pickle": _pickled_state,
    "plain-prompt-cache-v1.state": _prompt_cache,
    "hybrid-slot-v1.state": _slot,
    "plain-prompt-cache-v1-digest.state": _prompt_cache,
    "hybrid-slot-v1-digest-owner.state": partial(_slot, key=API_KEY),
    "plain-importance-v1.gguf": partial(_importance, form="gguf"),
    "plain-importance-v1.dat": partial(_importance, form="dat"),
}
