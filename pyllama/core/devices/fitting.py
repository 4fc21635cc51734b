"""Divides a model among devices, and finds how much of it, or of a context, they can hold."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate, groupby

from pyllama.core.devices.footprint import Footprint
from pyllama.core.devices.placement import AS_MANY_AS_FIT, ContextBudget, ModelPlacement, Offload, is_remote
from pyllama.core.model import Model
from pyllama.ggml.backend import Device, limits_of

_LAYER = re.compile(r"(?:^|\.)blk\.(\d+)\.")
_MARGIN_SHARE, _LARGEST_MARGIN = 32, 512 << 20  # of a device's memory, for its driver, kernels and adapters
_DISPLAY_SHARE, _MAX_DISPLAY_MARGIN = 8, 1 << 30  # the same, with room for the windows that a desktop opens later


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:.{0 if nbytes >= 10 << 20 else 2}f} MiB"


def head_name(model: Model) -> str:
    """The name of the matrix that gives logits, which may be the table of embeddings. Empty for an encoder."""
    if not model.architecture.generates:
        return ""
    return "output.weight" if "output.weight" in model.tensors else "token_embd.weight"


def _margin(device: Device, total: int) -> int:
    """A device that shares the CPU's memory has left room for the desktop in its total."""
    if limits_of(device).drives_display and not limits_of(device).is_unified:
        return min(total // _DISPLAY_SHARE, _MAX_DISPLAY_MARGIN)
    return min(total // _MARGIN_SHARE, _LARGEST_MARGIN)


class Fitter:
    """Places a model's layers and tensors on devices, and says whether they fit.

    `held` is what the model and its context have on each device now, and could give back.
    """

    def __init__(self, model: Model, asked: Offload, held: Mapping[Device, int] | None = None) -> None:
        self._model, self._asked, self.footprint = model, asked, Footprint(model, asked.budget)
        self.n_layers, self._head = model.architecture.n_stored_layers + 1, head_name(model)
        self.free: dict[Device, int] = {}
        self._usable: dict[Device, int] = {}
        for device in dict.fromkeys([*asked.devices, *asked.candidates]):
            free, total = device.memory()
            self.free[device] = free = min(free + (held or {}).get(device, 0), total)
            self._usable[device] = free - _margin(device, total) - asked.promised.get(device, 0)
        self._layer_of = {name: int(found[1]) for name in model.tensors if (found := _LAYER.search(name))}
        self._overridden = {
            name: asked.site(name, None)
            for name in model.tensors
            if any(pattern.search(name) for pattern, _ in asked.overrides)
        }

    def _layers(self, count: int) -> list[Device | None]:
        devices = self._asked.devices
        if self._asked.ranks:
            return self._layers_of_ranks()
        if not devices:
            return [None] * self.n_layers
        ends = list(accumulate(self._asked.shares or self._free_shares()))
        chosen = [devices[bisect_right(ends, at * ends[-1] / count)] for at in range(count)]
        return [*[None] * (self.n_layers - count), *chosen]

    def _free_shares(self) -> list[int]:
        """A device with no room for one layer gets none, or no count of layers would fit."""
        footprint, devices = self.footprint, self._asked.devices
        in_layers = sum(footprint.weights[name] for name in self._layer_of) + footprint.cells.total()
        least = footprint.scratch + in_layers // (self.n_layers - 1)
        shares = [self.free[device] if self._usable[device] >= least else 0 for device in devices]
        return shares if any(shares) else [max(self.free[device], 1) for device in devices]

    def _layers_of_ranks(self) -> list[Device | None]:
        """Given shares count layers. Free memory counts their bytes, beside what the first rank has anyway."""
        sites, shares = list(self._asked.ranks), list(self._asked.shares)
        sizes = [1] * (self.n_layers - 1)
        if not shares:
            footprint, shares = self.footprint, list(self._asked.ranks.values())
            sizes = [1 + footprint.cells[layer] + footprint.states[layer] for layer in range(len(sizes))]
            for name, size in footprint.weights.items():
                if name in self._layer_of:
                    sizes[min(self._layer_of[name], len(sizes) - 1)] += size
                else:
                    shares[0] -= size
            shares = [max(share, 1) for share in shares]
        ends = [end * sum(sizes) / sum(shares) for end in accumulate(shares)]
        middles = (end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
        return [*(sites[bisect_left(ends, middle)] for middle in middles), sites[0]]

    def _shared_caches(self, layers: list[Device | None]) -> dict[int, Device | None]:
        """Keys that several layers read lie with most of them, since each of the others costs two crossings."""
        readers: dict[int, Counter[Device | None]] = {}
        for layer, attention in self._model.architecture.attentions.items():
            if (source := attention.source) is not None:
                readers.setdefault(source, Counter([layers[source]]))[layers[layer]] += 1
        caches = {source: devices.most_common(1)[0][0] for source, devices in readers.items()}
        for layer, attention in self._model.architecture.attentions.items():
            if (source := attention.entry_source) is not None:  # one kernel reads the layer's window and those entries
                caches[layer] = caches.get(source, layers[source])
        return caches

    def _loops(self) -> dict[int, int]:
        spec = self._model.architecture
        return {layer: block for layer in range(spec.hparams.n_layer) if (block := spec.stored_layer(layer)) != layer}

    def _able(self, site: Device | None, tensor: str) -> Device | None:
        """The CPU keeps a tensor that is larger than the device can allocate in one piece."""
        return site if self.footprint.weights[tensor] <= limits_of(site).max_weight_bytes else None

    def _placed(self, count: int, *, with_inputs: bool) -> ModelPlacement:
        layers, sites = self._layers(count), {}
        for name in self._model.tensors:
            if name in self._layer_of:
                sites[name] = layers[min(self._layer_of[name], len(layers) - 1)]
            elif name in self.footprint.inputs:
                sites[name] = layers[-1 if self._asked.ranks else 0] if with_inputs else None
            elif not name.startswith("rope_"):  # which are read only to build a graph
                sites[name] = layers[-1]
        head = self._overridden.get(self._head, self._able(layers[-1], self._head)) if self._head else None
        if limits_of(head).is_unified:  # tied embeddings would otherwise be in the same memory twice
            sites[self._head] = head
        sites = {name: self._able(site, name) for name, site in sites.items()}
        tensors = {name: device for name, device in (sites | self._overridden).items() if device}
        placed = ModelPlacement(self._asked, layers, self._shared_caches(layers), tensors, head, loops=self._loops())
        scratch = dict.fromkeys(placed.devices, self.footprint.scratch)
        if head:
            scratch[head] += self.footprint.output_scratch
        return placed._replace(scratch=scratch)

    def weights(self, placed: ModelPlacement) -> Counter[Device]:
        sizes: Counter[Device] = Counter()
        for name, device in placed.tensors.items():
            sizes[device] += self.footprint.weights[name]
        if placed.head and placed.head is not placed.tensors.get(self._head):
            sizes[placed.head] += self.footprint.weights[self._head]
        return sizes

    def caches(self, placed: ModelPlacement) -> Counter[Device]:
        sizes: Counter[Device] = Counter()
        for layer, size in self.footprint.cells.items():
            if (device := placed.of_cache(layer)) and (self._asked.budget.offload_kqv or is_remote(device)):
                sizes[device] += size
        for layer, size in self.footprint.states.items():
            if device := placed.of_states(layer):
                sizes[device] += size
        return sizes

    @cached_property
    def _largest_cells(self) -> dict[int, int]:
        """For each layer, the bytes of its keys or of its values, whichever are more."""
        types, largest = self._asked.budget.cache_types, {}
        for layer, own in self._model.architecture.attentions.items():
            sizes = types.keys.nbytes(own.key_width), 0 if own.shares_kv else types.values.nbytes(own.value_width)
            largest[layer] = self.footprint.cells[layer] * max(sizes) // sum(sizes)
        return largest

    def oversized_cache(self, placed: ModelPlacement) -> str | None:
        """Says so if the keys or the values of one layer are more than their device's kernels can reach."""
        for layer, size in self._largest_cells.items() if self._asked.budget.offload_kqv else ():
            if (device := placed.of_cache(layer)) and size > (limit := limits_of(device).max_state_bytes):
                return (
                    f"a context of {self.footprint.n_ctx} has {mebibytes(size)} of keys or values in one layer, and "
                    f"{device.name} can reach {mebibytes(limit)}; a smaller -c, a quantized cache or -nkvo avoids that"
                )
        return None

    def fits(self, placed: ModelPlacement, cache_copies: int = 1) -> bool:
        if self.oversized_cache(placed):
            return False
        weights, caches = self.weights(placed), self.caches(placed)
        if output := placed.layers[-1]:
            weights[output] += self.footprint.output_extra
        return all(
            weights[device] + cache_copies * caches[device] + scratch <= self._usable[device]
            for device, scratch in placed.scratch.items()
        )

    def with_layers(self, count: int) -> ModelPlacement:
        """The tables of embeddings join the first layer if there is room."""
        if count >= self.n_layers and self.fits(whole := self._placed(self.n_layers, with_inputs=True)):
            return whole
        return self._placed(min(count, self.n_layers), with_inputs=False)

    def max_layers(self, at_most: int, cache_copies: int = 1) -> int | None:
        """None if even the overridden tensors do not fit."""
        return next((n for n in range(at_most, -1, -1) if self.fits(self.with_layers(n), cache_copies)), None)

    def placement(self) -> ModelPlacement:
        if (count := self._asked.n_layers) == AS_MANY_AS_FIT:
            count = self.max_layers(self.n_layers) or 0
        return self.with_layers(count if count >= 0 else self.n_layers)

    def shortage(self, placed: ModelPlacement, device: Device, cause: str, cache_copies: int = 1) -> str:
        """Why `placed` found no room on the device, and what would."""
        sizes = self.weights(placed)[device], self.caches(placed)[device], placed.scratch.get(device, 0)
        weights, cache, scratch = map(mebibytes, sizes)
        count = None if self._asked.ranks else self.max_layers(max(placed.n_offloaded - 1, 0), cache_copies)
        advice = "Send fewer tensors to it with -ot" if count is None else f"{self._asked.flag} {count} would fit"
        if self._asked.ranks:
            advice = "Add a rank, or give this one less with --tensor-split"
        if oversized := self.oversized_cache(placed):
            cause = oversized
        return (
            f"{device.name} is out of memory: {cause}. It has {mebibytes(self.free[device])} for this model, whose "
            f"weights there take {weights}, with {cache} of cache for a context of {self.footprint.n_ctx} and about "
            f"{scratch} of scratch. {advice}"
        )

    def summary(self, placed: ModelPlacement) -> str:
        """What went where."""
        weights, parts = self.weights(placed), []
        spans: dict[Device | None, list[str]] = {}
        for device, run in groupby(range(self.n_layers - 1), placed.of_layer):
            first, *others = run
            spans.setdefault(device, []).append(f"layers {first} to {others[-1]}" if others else f"layer {first}")
        table = "token_embd.weight" if "token_embd.weight" in self._model.tensors else self._head
        spans.setdefault(placed.layers[-1], []).append("the output")
        spans.setdefault(placed.tensors.get(table), []).insert(0, "the embeddings")
        for device, count in Counter(self._overridden.values()).items():
            spans.setdefault(device, []).append(f"{count} overridden tensors")
        for name, layer in self._layer_of.items():
            if name not in self._overridden and placed.of_layer(layer) and name not in placed.tensors:
                spans.setdefault(None, []).append(name)
        for device, own in spans.items():
            size = f" ({mebibytes(weights[device])} of {mebibytes(self.free[device])} free)" if device else ""
            parts.append(f"{device.name if device else 'CPU'} has {', '.join(own)}{size}")
        return f"offloaded {placed.n_offloaded}/{self.n_layers} layers: {'; '.join(parts)}"


def held_weights(model: Model) -> Counter[Device]:
    placed, sizes = model.placement, Counter[Device]()
    for name, device in placed.tensors.items():
        sizes[device] += model.tensors[name].nbytes
    if placed.head and model.tied_head:
        sizes[placed.head] += model.tied_head.nbytes
    return sizes


def cache_fits(model: Model, budget: ContextBudget, twice: bool) -> bool:
    """Whether a loaded model's devices have room for that context's cache, or for two such."""
    placed = model.placement
    fitter = Fitter(model, placed.asked._replace(budget=budget), held_weights(model))
    return not fitter.caches(placed) or fitter.fits(placed, 1 + twice)
