"""What every rank but the first does: it carries out commands, one at a time, until it is told to end."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from pyllama.backends.cpu import CpuBackend
from pyllama.backends.mpi import copies, graphs
from pyllama.backends.mpi.link import Link, Team
from pyllama.backends.mpi.rank_device import RankDevice
from pyllama.backends.mpi.wire import WireMessage
from pyllama.errors import LlamaError, ModelFileError, OutOfMemoryError
from pyllama.ggml import Backend, BackendScheduler, GgmlType, Graph, Program
from pyllama.ggml.backend import VaryingProgram
from pyllama.ggml.buffer import HostBuffer
from pyllama.ggml.extent import Counts
from pyllama.ggml.gguf.shards import Shards
from pyllama.ggml.graph import OutputIndices
from pyllama.ggml.tensor import stored

log = logging.getLogger(__name__)

_UNTIMED = ("open", "load", "run")  # each times its own parts, but not a download, or a wait for another rank


class _Failure(Exception):
    """Its arguments are an exception's class name and its text. It stands in for what the command should have made."""


class _RankBackends(NamedTuple):
    cpu: CpuBackend
    own: Backend
    scheduler: BackendScheduler


class _ReceivedGraph:
    def __init__(self, backends: _RankBackends, graph: Graph) -> None:
        self.graph, self.backends = graph, backends

    @cached_property
    def varying(self) -> VaryingProgram:
        return self.backends.scheduler.compile_varying(self.graph)


class _Planned:
    """Compiling is tried again at each run until it works, as it would be on rank 0 once memory had been freed."""

    def __init__(self, compiled: _ReceivedGraph, counts: Counts, outputs: OutputIndices, threads: int) -> None:
        self.inputs, self._compiled = compiled.graph.inputs, compiled
        self._counts, self._outputs, self._threads = counts, outputs, threads
        self._program: Program | None = None

    def program(self) -> Program:
        if self._program is None:
            self._compiled.backends.cpu.set_threads(self._threads)
            self._program = self._compiled.varying.at(self._counts, self._outputs)
        return self._program


class RankWorker:
    def __init__(self, team: Team, rank_device: RankDevice) -> None:
        self.link, self._rank_device = Link(team, self._deliver), rank_device
        self._commands: deque[WireMessage] = deque()
        self._values: dict[int, WireMessage] = {}  # results that other ranks sent, by the command that had them sent
        self._made: dict[int, Any] = {}  # files, backends, buffers, programs and results
        self._repack = True
        steps = self._memory, self._open, self._load, self._zeros, self._read, self._write
        self._steps: dict[str, Callable[[WireMessage], WireMessage | None]] = {
            step.__name__.removeprefix("_"): step for step in (*steps, self._compile, self._plan, self._run, self._give)
        }

    def serve(self) -> None:
        try:
            while (command := self._next_command()).fields["do"] != "end":
                self._answer(command)
        except BaseException as error:  # such as SystemExit, from a signal's handler
            self.link.give_up(f"has stopped serving ({type(error).__name__}: {error})")
            raise
        self._made.clear()
        self.link.close()

    def _next_command(self) -> WireMessage:
        self.link.wait(lambda: self._commands)
        return self._commands.popleft()

    def _deliver(self, message: WireMessage) -> None:
        if "answers" in message.fields:
            self._values[message.fields["answers"]] = message
        else:
            self._commands.append(message)

    def _answer(self, command: WireMessage) -> None:
        fields = command.fields
        for number in fields.get("dropped", ()):
            self._made.pop(number, None)
        try:
            with nullcontext() if fields["do"] in _UNTIMED else self.link.working():
                answer = self._steps[fields["do"]](command) or WireMessage({})
        except Exception as error:  # noqa: BLE001 - rank 0 raises it
            failure = error.args if isinstance(error, _Failure) else self._described(error)
            answer = WireMessage({"failure": failure})
            if fields["do"] in ("load", "compile", "plan", "run"):
                for number in [one[0] for one in fields.get("tensors", ())] or [fields["number"]]:
                    self._made[number] = _Failure(*failure)
        self.link.send(fields.get("to", 0), WireMessage({"answers": fields["number"], **answer.fields}, answer.arrays))

    def _described(self, error: Exception) -> tuple[str, str]:
        name = self.link.names[self.link.rank]
        if isinstance(error, MemoryError):
            advice = "Add a rank, or give this one less with --tensor-split; a smaller -c or -ub may also help"
            return OutOfMemoryError.__name__, f"{name} is out of memory: {error}. {advice}"
        if isinstance(error, LlamaError):
            return type(error).__name__, f"{name}: {error}"
        log.error("%s failed", name, exc_info=error)
        return LlamaError.__name__, f"{name}: {type(error).__name__}: {error}"

    def _get(self, number: int) -> Any:
        if isinstance(found := self._made[number], _Failure):
            raise _Failure(*found.args)
        return found

    def _backends(self, command: WireMessage) -> _RankBackends:
        if (number := command.fields["backend"]) not in self._made:
            cpu, device = CpuBackend(self._rank_device.options.threads, repack=self._repack), self._rank_device.device
            own = device.backend() if device else cpu
            self._made[number] = _RankBackends(cpu, own, BackendScheduler([own, cpu] if device else [cpu]))
        backends: _RankBackends = self._made[number]
        return backends

    def _memory(self, _: WireMessage) -> WireMessage:
        return WireMessage({"memory": self._rank_device.memory()})

    def _open(self, command: WireMessage) -> None:
        fields, find = command.fields, self._rank_device.options.find_model
        paths = [find()] if find else fields["paths"]
        with self.link.working():
            file = Shards(paths, use_mmap=fields["use_mmap"])
            if copies.digest(file.tensors) != fields["digest"]:
                raise ModelFileError(f"its {file.path} is not the same model as rank 0's {fields['paths'][0]}")
        self._made[fields["number"]], self._repack = file.tensors, fields["repack"]

    def _load(self, command: WireMessage) -> None:
        sent, tensors, matrices = iter(command.arrays), {}, set()
        for number, shape, type, name, is_matrix, origin in command.fields["tensors"]:
            if origin:
                tensors[number] = replace(self._get(origin[0])[origin[1]], shape=tuple(shape))
            else:
                tensors[number] = stored(HostBuffer(next(sent).copy()), tuple(shape), GgmlType(type), name)
            if is_matrix:
                matrices.add(tensors[number])
        with self.link.working():
            loading = self._backends(command).own.load(list(tensors.values()), matrices)
        for number, source in tensors.items():
            with self.link.working():
                self._made[number] = next(loading).storage
            if self._rank_device.device:
                source.storage.release()

    def _zeros(self, command: WireMessage) -> None:
        fields, backend = command.fields, self._backends(command).own
        self._made[fields["number"]] = backend.zeros(tuple(fields["shape"]), GgmlType(fields["type"])).storage

    def _read(self, command: WireMessage) -> WireMessage:
        return WireMessage({}, [self._get(command.fields["buffer"]).read(*command.fields["span"])])

    def _write(self, command: WireMessage) -> None:
        self._get(command.fields["buffer"]).write(command.fields["start"], command.arrays[0])

    def _compile(self, command: WireMessage) -> None:
        graph = graphs.rebuild(command.fields["graph"], self._get)
        self._made[command.fields["number"]] = _ReceivedGraph(self._backends(command), graph)

    def _plan(self, command: WireMessage) -> None:
        fields, options = command.fields, self._rank_device.options
        threads = (options.threads_batch if fields["batched"] else options.threads) or fields["threads"]
        outputs = None if fields["outputs"] is None else tuple(fields["outputs"])
        planned = _Planned(self._get(fields["graph"]), fields["counts"], outputs, threads)
        self._made[fields["number"]] = planned
        with suppress(LlamaError):  # done now, while the ranks before this one compute; the run reports a failure
            planned.program()

    def _run(self, command: WireMessage) -> None:
        fields, sent = command.fields, iter(command.arrays)
        self.link.wait(lambda: all(number in self._values for number in fields["coming"] if number))
        values = [self._values[number] if number else WireMessage({}, [next(sent)]) for number in fields["coming"]]
        for number in [number for number in list(self._values) if number < fields["number"]]:
            del self._values[number]
        for value in values:
            if "failure" in value.fields:
                raise _Failure(*value.fields["failure"])
        planned: _Planned = self._get(fields["program"])
        feeds = {tensor: value.arrays[0] for tensor, value in zip(planned.inputs, values, strict=True)}
        with self.link.working():
            self._made[fields["number"]] = planned.program().run(feeds)

    def _give(self, command: WireMessage) -> WireMessage:
        return WireMessage({}, [self._get(command.fields["run"])[command.fields["index"]]])
