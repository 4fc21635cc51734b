"""A Llama's model and context: opening, closing, and what they say of themselves."""

import logging
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from pyllama.api.context import context_handle, llama_context, llama_free
from pyllama.api.model import llama_model, llama_model_free, model_handle
from pyllama.common.chat import Sight
from pyllama.common.generation import Engine, Speculation
from pyllama.common.hub.locate import local_model
from pyllama.common.llama.calls import TextOrTokens
from pyllama.common.llama.drafting import LlamaMultiTokenPrediction, speculation_by
from pyllama.common.llama.keywords import takes
from pyllama.common.llama.loading import LlamaOptions, download, hub_options
from pyllama.common.llama.projecting import load_projector, offloads, projector_on_hub, projector_path
from pyllama.common.prompts import raw_prompt
from pyllama.core.devices.context_size import Neighbours, file_bytes
from pyllama.core.devices.placement import ContextBudget
from pyllama.core.model import Model
from pyllama.core.sampling.base import RANDOM_SEED, integer
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, HandleError
from pyllama.files import StrPath
from pyllama.runtime.adapters import open_lora, set_loras
from pyllama.runtime.context import default_n_ctx, draft_n_ctx, draft_params, open_context
from pyllama.runtime.model import open_model, open_mtp_layer, scalar_metadata
from pyllama.runtime.offload import budget_of
from pyllama.runtime.params import check_params, checked_path, llama_context_params

log = logging.getLogger(__name__)


def _checked_seed(seed: int | None) -> int:
    return RANDOM_SEED if seed is None else integer("the seed", seed) & 0xFFFFFFFF


class LlamaBase:
    @takes(LlamaOptions, "model_path")
    def __init__(self, options: LlamaOptions) -> None:
        self._options = options
        self.model_path, self.verbose = checked_path(options.model_path), options.verbose
        self.chat_format, self.chat_handler = options.chat_format, options.chat_handler
        self.last_n_tokens_size = options.last_n_tokens_size
        self.model_params, self.context_params = options.model_params(), options.context_params()
        self._model: Model | None = None
        self._engine: Engine | None = None
        self._context_handle: llama_context | None = None
        self._sight: Sight | None = None
        self.n_threads, self.n_threads_batch = self.context_params.n_threads, self.context_params.n_threads_batch
        self.cache: object = None
        self.set_seed(options.seed)
        path, self._projector = local_model(self.model_path), projector_path(options)
        self._model = open_model(path, self.model_params, self._use())
        self._model_handle = model_handle(self._model)
        self.metadata = dict(scalar_metadata(self._loaded.metadata))
        if not options.vocab_only:
            self._open_context()
        self._opened()

    def _use(self) -> ContextBudget:
        check_params(self.context_params, llama_context_params, {}, ())
        path = self._projector if offloads(self._options) else None
        return budget_of(self.context_params)._replace(
            has_mtp_layer=isinstance(self._options.draft_model, LlamaMultiTokenPrediction),
            reserved=os.path.getsize(path) * 3 // 2 if path and os.path.isfile(path) else 0,  # with a tile's program
        )

    def _opened(self) -> None:
        """For subclasses to set up their own state."""

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: StrPath | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: StrPath | None = None,
        **options: Any,
    ) -> Self:
        """`filename` may be a glob. Without one, the file is chosen or converted as by llama-cli's -hf.

        The repository's projector comes too, unless another is named or `mmproj_auto` is false.
        """
        if additional_files and not filename:
            raise ArgumentError("additional_files needs a filename")
        patterns = [filename, *(additional_files or ())] if filename else []
        known = {field.name: options[field.name] for field in fields(LlamaOptions) if field.name in options}
        path = download(repo_id, patterns, local_dir, cache_dir, hub_options(LlamaOptions("", **known)))
        if found := projector_on_hub(LlamaOptions(path, **known), repo_id, bool(filename), local_dir, cache_dir):
            options["mmproj_path"] = found
        return cls(model_path=os.fspath(path), **options)

    def _default_size(self, draft_path: Path | None) -> int:
        options = self._options
        logits = 4 * self._loaded.hparams.n_vocab if options.logits_all else 0
        is_shared = options.embedding or isinstance(options.draft_model, str | os.PathLike | LlamaBase)
        weights = file_bytes([self._projector, draft_path])
        if isinstance(options.draft_model, LlamaBase):
            weights += options.draft_model._loaded.nbytes
        return default_n_ctx(self._loaded, self._use(), Neighbours(weights, logits, bool(is_shared)))

    def _open_context(self) -> None:
        draft_path = self._draft_path()
        self.context_params.n_ctx = self.context_params.n_ctx or self._default_size(draft_path)
        ctx = open_context(self._loaded, self.context_params)
        self._context_handle = context_handle(ctx, self._model_handle)
        if self._options.lora_path:
            adapter = open_lora(self._loaded, self._options.lora_path)
            set_loras(ctx, [adapter], [self._options.lora_scale])
        path = self._projector
        vision = load_projector(self._options, path, self._loaded, self.n_threads_batch) if path else None
        self._engine, self.n_batch = (
            Engine(ctx, self._speculation(draft_path), vision=vision),
            ctx.options.n_batch,
        )
        self._sight = (
            Sight(vision, self._engine.max_seq_len, reads_files=True, cache=self._engine.images) if vision else None
        )

    def _draft_path(self) -> Path | None:
        given = self._options.draft_model
        if isinstance(given, LlamaMultiTokenPrediction):
            return local_model(checked_path(given.path)) if given.path else None
        return local_model(checked_path(given)) if isinstance(given, str | os.PathLike) else None

    def _speculation(self, path: Path | None) -> Speculation:
        given, params = self._options.draft_model, self.context_params
        if isinstance(given, LlamaMultiTokenPrediction):
            return Speculation(given.num_pred_tokens, mtp_layer=open_mtp_layer(self._loaded, self.model_params, path))
        use = budget_of(draft_params(params))
        if isinstance(given, LlamaBase):
            draft = given._loaded
        elif path:
            draft = open_model(path, replace(self.model_params, kv_overrides=None), use, beside=self._loaded)
        else:
            return speculation_by(given, self._vocab)
        size = self._options.n_ctx or draft_n_ctx(draft, use, self._loaded, budget_of(params))
        return Speculation(draft=open_context(draft, draft_params(replace(params, n_ctx=size))))

    def close(self) -> None:
        """Free the model. Replies that are under way are cancelled. It can be called again."""
        self.cancel()
        model, ctx = self._model, self._context_handle
        self._model = self._context_handle = self._engine = self._sight = None
        if ctx:
            llama_free(ctx)
        if model:
            llama_model_free(self._model_handle)

    def cancel(self) -> None:
        """From any thread: end every reply that is under way, within a micro-batch, even during its prompt."""
        if self._engine:
            self._engine.cancel_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the same file anew, with the settings that were changed since, and goes on from this seed."""
        changeable = ("chat_format", "chat_handler", "last_n_tokens_size")
        return vars(self._options) | {name: getattr(self, name) for name in changeable} | {"seed": self._seed}

    def __setstate__(self, options: dict[str, Any]) -> None:
        LlamaBase.__init__(self, **options)

    @property
    def model(self) -> llama_model:
        """The handle, for the flat functions."""
        self._loaded  # noqa: B018 - raises if closed
        return self._model_handle

    @property
    def ctx(self) -> llama_context:
        """The handle, for the flat functions. Its sequences belong to this object."""
        self.engine  # noqa: B018 - raises if there is none
        assert self._context_handle
        return self._context_handle

    @property
    def engine(self) -> Engine:
        self._loaded.architecture  # noqa: B018 - raises if closed, or if only the vocabulary was loaded
        assert self._engine
        return self._engine

    @property
    def _loaded(self) -> Model:
        if self._model is None:
            raise HandleError("this Llama has been closed")
        return self._model

    @property
    def _vocab(self) -> Vocab:
        return self._loaded.vocab

    def n_ctx(self) -> int:
        return self._options.n_ctx if self._options.vocab_only else self.engine.context.options.n_ctx

    def n_embd(self) -> int:
        return self._loaded.hparams.n_embd

    def n_vocab(self) -> int:
        return len(self._vocab.texts)

    def token_bos(self) -> int:
        return self._vocab.bos

    def token_eos(self) -> int:
        return self._vocab.eos

    def token_nl(self) -> int:
        return self._vocab.newline

    def tokenize(self, text: bytes | str, add_bos: bool = True, special: bool = False) -> list[int]:
        return self._vocab.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """The tokens' pieces, joined. They do not depend on `prev_tokens`."""
        listed = list(tokens)
        text = b"".join([self._vocab.piece(token, special) for token in listed])
        return text.removeprefix(b" ") if listed[:1] == [self._vocab.bos] else text

    def tokenizer(self) -> "LlamaTokenizer":
        return LlamaTokenizer(self)

    tokenizer_ = property(tokenizer)

    def _prompt_tokens(self, prompt: TextOrTokens) -> list[int]:
        """Text gets BOS once, if the model wants it. Tokens are taken as they are."""
        vocab = self._vocab
        if not isinstance(prompt, str | bytes):
            if not hasattr(prompt, "__iter__"):
                raise ArgumentError(f"a prompt is text or a list of tokens, not {prompt!r:.60}")
            return [int(vocab.checked(token)) for token in prompt]
        return raw_prompt(self._loaded, prompt)

    def set_cache(self, cache: object) -> None:
        self.cache = cache
        log.info("set_cache has no effect: the context keeps recent prompts")

    def set_seed(self, seed: int | None) -> None:
        """Fix the series of replies from here on. None or -1 makes them random."""
        self._seed = _checked_seed(seed)

    def _next_seed(self, given: int | None) -> int:
        """A call's own seed is for that call alone. Otherwise each follows from the last, if this object has one."""
        if given is not None:
            return _checked_seed(given)
        if (seed := self._seed) != RANDOM_SEED:
            self._seed = seed = random.Random(seed).randint(0, 2**32) % RANDOM_SEED
        return seed


class LlamaTokenizer:
    def __init__(self, llama: LlamaBase) -> None:
        self.tokenize, self.detokenize = llama.tokenize, llama.detokenize

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text, add_bos, special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")
