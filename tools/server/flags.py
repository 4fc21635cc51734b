"""llama-server's flags and environment variables, which are llama.cpp's."""

import argparse
import os

from pyllama.core.running.context import MAX_SEQUENCES
from pyllama.errors import ArgumentError

from ..flags.adapters import add_adapter_flags
from ..flags.chat import add_chat_flags
from ..flags.grammar import add_grammar_flags
from ..flags.model import POOLINGS, add_context_flags, add_model_flags, add_shift_flags
from ..flags.parser import Parser, integer_from, switch, variables_for
from ..flags.sampling import add_sampling_flags
from ..flags.speculation import add_speculation_flags
from ..flags.vision import add_vision_flags

DEFAULT_SLOTS = 8

_WITHOUT_EFFECT = (
    "--threads-http",
    "--cache-reuse",
    "-cram --cache-ram",
    "-sps --slot-prompt-similarity",
    "-dt --defrag-thold",
    "-ctxcp --swa-checkpoints --ctx-checkpoints",
)
_NAMED_AS_FLAGS = """alias api-key-file cache-prompt cache-type-k cache-type-v chat-template chat-template-file
    cont-batching context-shift cors-origins ctx-size embeddings flash-attn hf-file hf-repo host jinja max-body-size
    mlock mmap model n-gpu-layers n-predict numa pooling port prefill-assistant queue-size reasoning repack reranking
    rope-freq-base rope-freq-scale rope-scale spec-draft-model spec-draft-n-max spec-type ssl-cert-file ssl-key-file
    swa-full threads timeout top-k ui webui yarn-attn-factor yarn-beta-fast yarn-beta-slow yarn-ext-factor
    yarn-orig-ctx"""
_OF_DEVICES = """cpu-moe device kv-offload main-gpu mpi mpi-timeout n-cpu-moe n-gpu-layers-draft no-kv-offload
    override-tensor spec-draft-cpu-moe spec-draft-n-cpu-moe split-mode tensor-split"""
_OF_IMAGES = "image-max-tokens image-min-tokens mmproj mmproj-auto mmproj-offload"
_OF_REPLIES = "chat-template-kwargs frequency-penalty min-p presence-penalty repeat-penalty temperature top-p"
_OF_THINKING = "reasoning-effort reasoning-preserve"
_OF_FILES = "offline slot-save-path"
VARIABLES = variables_for(
    f"allowed-hosts {_NAMED_AS_FLAGS} {_OF_DEVICES} {_OF_IMAGES} {_OF_REPLIES} {_OF_THINKING} {_OF_FILES}"
) | {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_NO_MMAP": "--no-mmap",
    "LLAMA_ARG_NO_MMPROJ": "--no-mmproj",
    "LLAMA_ARG_NO_MMPROJ_AUTO": "--no-mmproj",
    "LLAMA_ARG_NO_MMPROJ_OFFLOAD": "--no-mmproj-offload",
    "LLAMA_ARG_NO_WEBUI": "--no-webui",
    "LLAMA_ARG_NO_CONT_BATCHING": "--no-cont-batching",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
}
# Empty, or taken for no variable at all, these would leave the server open.
_GUARDING = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE", "LLAMA_ARG_SSL_KEY_FILE")
# These change a reply or who gets it, and their flags are refused too.
_REFUSED = variables_for(
    """api-key api-prefix grp-attn-n grp-attn-w mcp-servers-config mcp-servers-json mmproj-url
    skip-chat-parsing think-budget-message tools"""
)


def _given(text: str) -> str:
    """An empty value is what a shell makes of a variable that is not set, and here it would open the server up."""
    if not text.strip():
        raise argparse.ArgumentTypeError("cannot be empty")
    return text


def _listed(text: str) -> list[str]:
    if not (items := [item.strip() for item in text.split(",") if item.strip()]):
        raise argparse.ArgumentTypeError("cannot be empty")
    return items


def _add_http_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--host",
        type=_given,
        default="127.0.0.1",
        help="the address to listen on, or a path that ends in .sock (default: 127.0.0.1)",
    )
    add("--port", type=integer_from(0, 65535), default=8080, help="0 takes any free one (default: 8080)")
    add("--api-key", type=_listed, action="extend", default=[], metavar="KEY,...", help="require one of these keys")
    add("--api-key-file", type=_given, metavar="FILE", help="the same, from a file with a key on each line")
    add("--cors-origins", type=_listed, default=[], metavar="ORIGIN,...", help="web pages that may call; * for any")
    add("--allowed-hosts", type=_listed, default=[], metavar="NAME,...", help="more names for a server on loopback")
    add("--ssl-cert-file", type=_given, metavar="FILE", help="serve HTTPS, with this PEM certificate")
    add("--ssl-key-file", type=_given, metavar="FILE", help="its private key")
    add("--max-body-size", type=integer_from(1), default=8 << 20, metavar="BYTES", help="(default: 8 MiB)")
    add("--queue-size", type=integer_from(0), default=256, metavar="N", help="requests that may wait (default: 256)")
    add("-to", "--timeout", type=integer_from(1), default=600, metavar="N", help="seconds to wait for a client")
    switch(group, "--webui --ui", "--no-webui --no-ui", True, "serve the chat page (default)")


def _add_route_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-a", "--alias", type=_listed, metavar="NAME,...", help="the model's name in the API")
    add("--metrics", action="store_true", help="serve /metrics")
    switch(group, "--slots", "--no-slots", True, "serve GET /slots (default)")
    add("--slot-save-path", metavar="FOLDER", help="let clients save and restore slots, in this folder")
    add("--embedding", "--embeddings", action="store_true", help="give embeddings, even of a model that generates")
    add("--truncate", action="store_true", help="cut a text that is too long to embed, in place of refusing it")
    add("--rerank", "--reranking", action="store_true", help="refuse to start unless the model can rank")
    add("--pooling", choices=POOLINGS, help="of embeddings (default: the model's)")
    add("--embd-normalize", type=integer_from(-1), default=2, metavar="N", help="as in llama-embedding (default: 2)")
    add("--spm-infill", action="store_true", help="put the suffix first in infill prompts")
    add("--lora-init-without-apply", action="store_true", help="load the adapters, at scale 0")


def _add_reply_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-n", "--predict", "--n-predict", type=integer_from(-1), default=-1, metavar="N", help="most tokens in a reply")
    add("-r", "--reverse-prompt", action="append", default=[], metavar="TEXT", help="end every reply at TEXT")
    add("-sp", "--special", action="store_true", help="spell out control tokens in replies")
    add_shift_flags(group)
    switch(group, "--prefill-assistant", "--no-prefill-assistant", True, "continue a last assistant message (default)")


def _add_batching_flags(group: argparse._ArgumentGroup) -> None:
    help = f"replies generated at once, which share the context (default: {DEFAULT_SLOTS})"
    group.add_argument("-np", "--parallel", type=integer_from(-1, MAX_SEQUENCES), default=-1, metavar="N", help=help)
    switch(
        group, "-cb --cont-batching", "-nocb --no-cont-batching", True, "start requests beside running ones (default)"
    )
    switch(group, "--cache-prompt", "--no-cache-prompt", True, "reuse what is cached of a prompt (default)")
    switch(group, "-kvu --kv-unified", "-no-kvu --no-kv-unified", True, "accepted; the context is always one pool")
    switch(group, "--perf", "--no-perf", None, "accepted, with no effect")
    for flags in _WITHOUT_EFFECT:
        group.add_argument(*flags.split(), dest="hints", action="append", metavar="N", help="accepted, with no effect")


def check_variables() -> None:
    """Refuse a variable that cannot safely be passed over."""
    for name, text in os.environ.items():
        if name in _GUARDING and not text:
            raise ArgumentError(f"{name} cannot be empty; give it a value, or unset it")
        if name in _REFUSED and text:
            instead = "; use LLAMA_API_KEY" if name == "LLAMA_ARG_API_KEY" else ""
            raise ArgumentError(f"the variable {name} is not supported{instead}")


def unused_variables() -> list[str]:
    return sorted(
        name for name in os.environ if name.startswith(("LLAMA_ARG_", "LLAMA_LOG_")) and name not in VARIABLES
    )


def make_parser() -> Parser:
    parser = Parser("llama-server", "Serve a model over HTTP, with OpenAI's, Anthropic's and llama.cpp's routes.")
    add_model_flags(parser.add_argument_group("model"))
    _add_http_flags(parser.add_argument_group("HTTP"))
    _add_route_flags(parser.add_argument_group("routes"))
    context = parser.add_argument_group("context")
    add_context_flags(context, 0, "tokens of context, for all slots together (default: the model's, if it fits)")
    _add_batching_flags(context)
    add_speculation_flags(parser.add_argument_group("speculative decoding"))
    add_adapter_flags(parser.add_argument_group("adapters"))
    images = parser.add_argument_group("images")
    add_vision_flags(images)
    images.add_argument("--media-path", metavar="FOLDER", help="let clients name images in it, as file://NAME")
    _add_reply_flags(parser.add_argument_group("replies"))
    add_chat_flags(parser.add_argument_group("chat"))
    add_sampling_flags(parser.add_argument_group("sampling", "These are the defaults for requests."))
    add_grammar_flags(parser.add_argument_group("constrained output"))
    parser.take_defaults(VARIABLES)
    return parser
