"""The handle of a sampler, and the samplers that a context applies as it decodes."""

from pyllama.api.handles import Handle, unwrap
from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Context, Outcome
from pyllama.core.sampling.base import Chain, Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.filters import MinP, TopK


class llama_sampler(Handle[Sampler]):
    __slots__ = ("_in_chain",)

    def __init__(self, sampler: Sampler, in_chain: bool = False) -> None:
        super().__init__(sampler)
        self._in_chain = in_chain
        if isinstance(sampler, Chain):
            self._owned += [llama_sampler(member, in_chain=True) for member in sampler.samplers]


def _narrows(sampler: Sampler) -> bool:
    """If not, the caller is shown every token's logit, even after a greedy pick."""
    members = sampler.samplers if isinstance(sampler, Chain) else [sampler]
    return any(isinstance(member, TopK | MinP) and not member.is_idle for member in members)


class AttachedSamplers:
    """The samplers that llama_set_sampler gave a context's sequences, and their results for the last batch."""

    def __init__(self) -> None:
        self.by_sequence: dict[int, Sampler] = {}
        self._results: dict[int, Candidates] = {}  # by each index that names an output of the last batch

    def attach(self, sequence: int, smpl: llama_sampler | None) -> None:
        if smpl is None:
            self.by_sequence.pop(sequence, None)
        else:
            self.by_sequence[sequence] = unwrap(smpl, llama_sampler)
        self._results = {}

    def apply(self, context: Context, request: BatchRequest, outcome: Outcome) -> None:
        self._results = {}
        count = len(request.tokens)
        rows = [at for at in range(count) if (request.outputs[at] if request.outputs else at == count - 1)]
        for output, at in enumerate(rows if outcome == Outcome.DONE else ()):
            members = request.sequences[at] if request.sequences else (0,)
            if sampler := next((self.by_sequence[m] for m in members if m in self.by_sequence), None):
                candidates = sampler.apply_to_row(context.outputs.row(at) if _narrows(sampler) else context.logits(at))
                for array in (candidates.id, candidates.logit, candidates.p):
                    array.flags.writeable = False
                self._results[at] = self._results[output - len(rows)] = candidates

    def result(self, index: int) -> Candidates | None:
        return self._results.get(index)
