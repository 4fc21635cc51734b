"""A kernel's machine code, as NVIDIA's nvdisasm prints it, and which buffers its instructions touch."""

import re
import subprocess
import tempfile
from typing import NamedTuple

from pyllama.backends.cuda.compiler import machine_code
from pyllama.backends.cuda.renderer import CudaRenderer
from pyllama.backends.gpu.language.routine import Storage
from pyllama.ggml.types import round_up
from tests.gpu.cuda.emulation import toolkit

WAIT = "ACQBULK"  # griddepcontrol.wait
_FIRST_PARAMETER = {80: 0x160, 90: 0x210, 120: 0x380}  # in constant bank 0
_LINE = re.compile(r"^(\.L_\w+):|^\s+/\*[0-9a-f]{4,}\*/\s+(@!?\w+ )?([\w.]+) ?(.*?) ?;", re.MULTILINE)
_REGISTER = re.compile(r"(?<!desc\[)\b(U?R)(\d+)")
_CONSTANT = re.compile(r"c\[0x0\]\[(0x\w+)\]")


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, such as LDG.E.128
    operands: str
    is_predicated: bool

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    @property
    def nbytes(self):
        """That it moves, or gives."""
        sizes = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "WIDE": 8, "128": 16}
        return next((sizes[part] for part in self.opcode.split(".") if part in sizes), 4)


class Access(NamedTuple):
    instruction: Instruction
    buffers: set[Storage]  # whose addresses went into its own
    is_before_wait: bool


class MachineCode:
    def __init__(self, routine, architecture):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(machine_code(CudaRenderer(routine).source(), architecture))
            file.flush()
            self.text = subprocess.check_output([toolkit() / "bin/nvdisasm", "--print-code", file.name], text=True)
        self.instructions, self._labels = [], {}
        for label, predicate, opcode, operands in _LINE.findall(self.text):
            if label:
                self._labels[label] = len(self.instructions)
            else:
                self.instructions.append(Instruction(opcode, operands, bool(predicate)))
        self._buffers, offset = {}, _FIRST_PARAMETER[architecture]
        for parameter in routine.parameters:
            if isinstance(parameter, Storage):
                self._buffers[offset := round_up(offset, 8)] = parameter
            offset += 8 if isinstance(parameter, Storage) else 4

    def count(self, *prefixes):
        return sum(instruction.opcode.startswith(prefixes) for instruction in self.instructions)

    def accesses(self):
        """Those to global memory. The low half of each buffer's address is followed through registers, on every path."""
        states, pending = {0: {"unwaited": {True}}}, {0}
        while pending:
            pending.remove(at := min(pending))
            after = self._step(self.instructions[at], states[at])
            for following in self._successors(at):
                known = states.get(following)
                merged = after if known is None else known | {key: known.get(key, set()) | after[key] for key in after}
                if merged != known:
                    states[following] = merged
                    pending.add(following)
        return [
            Access(instruction, self._sources(instruction.operands.rpartition("[")[2].partition("]")[0], state), "unwaited" in state)
            for at, state in sorted(states.items())
            if (instruction := self.instructions[at]).name in ("LDG", "LDGSTS", "STG", "LD", "ST")
        ]

    def _successors(self, at):
        instruction = self.instructions[at]
        goes_on = instruction.is_predicated or instruction.name not in ("BRA", "EXIT", "RET")
        if instruction.name == "BRA":
            yield self._labels[re.search(r"\.L_\w+", instruction.operands)[0]]
            goes_on |= "," in instruction.operands  # it has a condition
        if goes_on:
            yield at + 1

    def _sources(self, operands, state):
        found = {self._buffers.get(int(offset, 16)) for offset in _CONSTANT.findall(operands)} - {None}
        return found.union(*(state.get((kind, int(number)), ()) for kind, number in _REGISTER.findall(operands)))

    def _step(self, instruction, state):
        if instruction.name == WAIT and not instruction.is_predicated:
            return {key: value for key, value in state.items() if key != "unwaited"}
        first, _, rest = re.sub(r"^U?P\w+, ", "", instruction.operands).partition(",")
        if instruction.name.endswith("SETP") or not (result := _REGISTER.fullmatch(first)):
            return state
        state, constant = dict(state), _CONSTANT.search(rest)
        for word in range(max(instruction.nbytes // 4, 1)):
            if instruction.name in ("LDC", "ULDC", "LDCU") and constant:
                held = {self._buffers.get(int(constant[1], 16) + 4 * word)} - {None}
            else:
                held = set() if word or instruction.name.startswith("LD") else self._sources(rest, state)
            register = result[1], int(result[2]) + word
            held |= state.pop(register, set()) if instruction.is_predicated else set()
            state.pop(register, None)
            if held:
                state[register] = held
        return state
