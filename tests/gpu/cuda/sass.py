"""A kernel's machine code, as NVIDIA's nvdisasm prints it, and which buffers its instructions touch."""

import re
import struct
import subprocess
import tempfile
from itertools import accumulate, pairwise
from typing import NamedTuple

from pyllama.backends.cuda.compiler import machine_code
from pyllama.backends.cuda.renderer import CudaRenderer
from pyllama.backends.gpu.language.routine import Storage
from pyllama.ggml.types import round_up
from tests.gpu.cuda.emulation import toolkit

WAIT = "ACQBULK"  # griddepcontrol.wait
PREFETCHES = ("CCTL", "UBLKPF")
_FIRST_PARAMETER = {80: 0x160, 90: 0x210, 120: 0x380}  # in constant bank 0
_INSTRUCTION_BYTES = 16
_EXECUTABLE = 4  # SHF_EXECINSTR
_LINE = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@(!?\w+) )?([\w.]+) ?(.*?) ?;", re.MULTILINE)
_REGISTER = re.compile(r"(?<!desc\[)\b(U?R)(\d+)")
_PREDICATE_RESULT = re.compile(r"(?:U?R\w+, )?(U?P\d)")
_UNWAITED = "unwaited"  # a key of the states that can be reached without the wait
_CONSTANT = re.compile(r"c\[0x0\]\[(0x\w+)\]")


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, such as LDG.E.128
    operands: str
    predicate: str  # such as !P0, or empty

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
    buffers: set[Storage]  # whose addresses may have gone into its own
    is_before_wait: bool


def _text_section(cubin):
    """The instructions of a 64-bit ELF file's only kernel."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + at * entry_bytes) for at in range(count)]
    [text] = [cubin[start : start + size] for flags, start, size in sections if flags & _EXECUTABLE]
    return text


def disassembled(routines, architecture):
    """Each one's `MachineCode`. nvdisasm is slow to start, so it gets them all end to end."""
    texts = [_text_section(machine_code(CudaRenderer(routine).source(), architecture)) for routine in routines]
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(texts))
        file.flush()
        command = [toolkit() / "bin/nvdisasm", "--binary", f"SM{architecture}", "--no-dataflow", file.name]
        lines = _LINE.findall(subprocess.check_output(command, text=True))
    instructions = [Instruction(opcode, operands, predicate) for predicate, opcode, operands in lines]
    starts = [0, *accumulate(len(text) // _INSTRUCTION_BYTES for text in texts)]
    assert starts[-1] == len(instructions)
    return [
        MachineCode(routine, architecture, instructions[start:stop], start)
        for routine, (start, stop) in zip(routines, pairwise(starts), strict=True)
    ]


class MachineCode:
    """A state gives each register the buffers that it may point into, each with the predicates that rule it out."""

    def __init__(self, routine, architecture, instructions, start):
        """Branches count the first instruction as number `start`."""
        self.instructions, self._start = instructions, start
        self._buffers, offset = {}, _FIRST_PARAMETER[architecture]
        for parameter in routine.parameters:
            if isinstance(parameter, Storage):
                self._buffers[offset := round_up(offset, 8)] = parameter
            offset += 8 if isinstance(parameter, Storage) else 4

    def count(self, *prefixes):
        return sum(instruction.opcode.startswith(prefixes) for instruction in self.instructions)

    def accesses(self):
        """Those to global memory, found by following the low half of each buffer's address along every path."""
        states, pending = {0: {_UNWAITED: set()}}, {0}
        while pending:
            pending.remove(at := min(pending))
            after = self._step(self.instructions[at], states[at])
            for following in self._successors(at):
                known = states.get(following)
                merged = after if known is None else known | {key: known.get(key, set()) | after[key] for key in after}
                if merged != known:
                    states[following] = merged
                    pending.add(following)
        found = []
        for at, state in sorted(states.items()):
            if (instruction := self.instructions[at]).name in ("LDG", "LDGSTS", "STG", "LD", "ST", *PREFETCHES):
                address = instruction.operands.rpartition("[")[2].partition("]")[0]
                found.append(Access(instruction, self._sources(instruction, address, state), _UNWAITED in state))
        return found

    def _successors(self, at):
        instruction = self.instructions[at]
        goes_on = instruction.predicate or instruction.name not in ("BRA", "EXIT", "RET")
        if instruction.name in ("BRA", "CALL"):
            yield int(instruction.operands.split()[-1], 16) // _INSTRUCTION_BYTES - self._start
        if goes_on or "P" in instruction.operands:  # which is a second condition
            yield at + 1

    def _sources(self, instruction, operands, state):
        named = {self._buffers.get(int(offset, 16)) for offset in _CONSTANT.findall(operands)} - {None}
        held = [one for kind, number in _REGISTER.findall(operands) for one in state.get((kind, int(number)), ())]
        return named | {buffer for buffer, unless in held if instruction.predicate not in unless}

    def _step(self, instruction, state):
        if instruction.name == WAIT and not instruction.predicate:
            return {key: value for key, value in state.items() if key != _UNWAITED}
        if changed := _PREDICATE_RESULT.match(instruction.operands):
            stale = {changed[1], f"!{changed[1]}"}
            state = {key: {(buffer, unless - stale) for buffer, unless in own} for key, own in state.items()}
        first, _, rest = re.sub(r"^U?P\w+, ", "", instruction.operands).partition(",")
        if instruction.name.endswith("SETP") or not (result := _REGISTER.fullmatch(first)):
            return state
        after, constant, predicate = dict(state), _CONSTANT.search(rest), instruction.predicate
        opposite = predicate[1:] if predicate.startswith("!") else f"!{predicate}"
        for word in range(max(instruction.nbytes // 4, 1)):
            if instruction.name in ("LDC", "ULDC", "LDCU") and constant:
                new = {self._buffers.get(int(constant[1], 16) + 4 * word)} - {None}
            else:
                new = () if word or instruction.name.startswith("LD") else self._sources(instruction, rest, state)
            old = after.pop(register := (result[1], int(result[2]) + word), ())
            kept = {(buffer, unless | {predicate}) for buffer, unless in old if predicate and opposite not in unless}
            if held := kept | {(buffer, frozenset()) for buffer in new}:
                after[register] = held
        return after
