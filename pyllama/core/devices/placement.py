"""Which device has each of a model's layers and tensors. None stands for the CPU."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pyllama.core.memory.kv_cache import CacheTypes
from pyllama.ggml.backend import Device, RemoteDevice

AS_MANY_AS_FIT, ALL_LAYERS = -1, -2
MIN_CONTEXT = 4096  # that there is room for, where the size is not known or is left to be fitted

Override = tuple[re.Pattern[str], Device | None]


def is_remote(site: Device | None) -> bool:
    return isinstance(site, RemoteDevice)


class ContextBudget(NamedTuple):
    """The sizes of the context that a model is to have, for which its devices must keep memory free."""

    n_ctx: int | None = None  # 0 is the model's own, and None the lesser of that and MIN_CONTEXT
    n_ubatch: int = 512
    n_seq_max: int = 1
    cache_types: CacheTypes = CacheTypes()
    swa_full: bool = False
    offload_kqv: bool = True
    has_mtp_layer: bool = False  # its MTP layer will be loaded too
    reserved: int = 0  # bytes of the first device, for its projector


class Offload(NamedTuple):
    """A request to offload layers to devices. The output counts as the last layer, and the last layers go first."""

    devices: Sequence[Device] = ()
    n_layers: int = AS_MANY_AS_FIT
    shares: Sequence[float] = ()  # of the layers, for each device; by default they follow free memory
    overrides: Sequence[Override] = ()  # the first that is found in a tensor's name decides
    budget: ContextBudget = ContextBudget()
    promised: Mapping[Device, int] = {}  # bytes that are free now, but that another model's programs will take
    flag: str = "-ngl"  # that sets `n_layers`, for advice
    ranks: Mapping[Device | None, int] = {}  # if any, these share all layers, and the first has the ends; by free bytes

    @property
    def candidates(self) -> list[Device]:
        """Each device that might be used."""
        named = [device for _, device in self.overrides if device]
        return list(dict.fromkeys([*(self.devices if self.n_layers else ()), *named]))

    def site(self, tensor: str, usual: Device | None) -> Device | None:
        return next((device for pattern, device in self.overrides if pattern.search(tensor)), usual)


class ModelPlacement(NamedTuple):
    """The devices that a model's layers, KV caches and tensors were given."""

    asked: Offload = Offload()
    layers: Sequence[Device | None] = (None,)  # the last is the output's, and also that of any later layer
    caches: Mapping[int, Device | None] = {}  # by layer, where its keys and values are not with it
    tensors: Mapping[str, Device] = {}  # those that are not on the CPU
    head: Device | None = None  # gives the logits, with a copy of its own if the matrix is also looked up elsewhere
    scratch: Mapping[Device, int] = {}  # the bytes that programs are expected to take
    loops: Mapping[int, int] = {}  # for each layer that runs the weights of another block of the file: that block

    def of_layer(self, layer: int) -> Device | None:
        return self.layers[min(layer, len(self.layers) - 1)]

    def of_states(self, layer: int) -> Device | None:
        """A layer keeps what it carries from token to token where its weights are."""
        return self.of_layer(self.loops.get(layer, layer))

    def of_cache(self, layer: int) -> Device | None:
        return self.caches.get(layer, self.of_states(layer))

    @property
    def n_offloaded(self) -> int:
        return sum(device is not None for device in self.layers)

    @property
    def devices(self) -> list[Device]:
        """Those that have anything, in the order of their layers."""
        return [device for device in dict.fromkeys([*self.layers, *self.tensors.values(), self.head]) if device]

    @property
    def uses_gpu(self) -> bool:
        """Or a GPU's kernels, as on lavapipe. Another rank may compute on its CPU."""
        return any(device.is_gpu or not is_remote(device) for device in self.devices)
