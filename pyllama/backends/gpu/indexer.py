"""The steps of sparse attention's indexer."""

from pyllama.backends.gpu.attention import listed_of, paged_entries
from pyllama.backends.gpu.kernels import sparse_attention
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml.ops.attention_ops import Entries, IndexScores, TopBlocks
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import ceil_div

_USUAL_PRODUCTS = 4096  # for each result of a matmul
_RANKING_THREADS = 256


def index_scores(node: Tensor, op: IndexScores, target: Target) -> Step:
    queries, keys, tables, table, last = node.sources[:5]
    (weights, within), (tokens, groups, n_blocks) = op.optional(node.sources), node.shape
    (_, heads, width), team = queries.shape, min(1 << op.block.bit_length() - 1, MIN_THREADS)
    step = sparse_attention.index_scores.in_groups(
        tokens * groups * ceil_div(n_blocks, MIN_THREADS // team),
        MIN_THREADS,
        queries=queries,
        keys=paged_entries(Entries(keys, tables, op.ratio)),
        table=table,
        last=last,
        weights=weights,
        within=listed_of(within, op.within_block),
        out=node,
        table_pages=tables.shape[1],
        heads=heads,
        n_blocks=n_blocks,
        ratio=op.ratio,
        block=op.block,
        top_k=op.top_k,
        team=team,
        together=min(heads // groups, sparse_attention.MAX_HEADS),
    )
    return step._replace(effort=ceil_div(op.block * heads // groups * width, _USUAL_PRODUCTS))


def top_blocks(node: Tensor, op: TopBlocks, target: Target) -> Step:
    (scores, last), (tokens, groups, k) = node.sources, node.shape
    sizes = {
        "groups": groups,
        "n_blocks": scores.shape[2],
        "k": k,
        "ratio": op.ratio,
        "block": op.block,
        "newest": op.local,
    }
    threads = min(target.features.threads, _RANKING_THREADS)
    return sparse_attention.top_blocks.in_groups(tokens * groups, threads, scores=scores, last=last, out=node, **sizes)
