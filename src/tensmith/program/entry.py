"""Writes a Program's two native entry points in the loop IR. `runtime.abi` describes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from tensmith import sym
from tensmith.codegen.system import as_pointer, as_word, now_ns, words_at
from tensmith.dtypes import bool_, int32, int64, pointer
from tensmith.graph import TensorType
from tensmith.kernels.base import CACHE_LINE
from tensmith.loops import builder as b
from tensmith.loops import expr as e
from tensmith.loops.builder import Pointer, Register
from tensmith.loops.expr import Expr
from tensmith.loops.ir import Function
from tensmith.program import ir
from tensmith.program.ir import Argument, Buffer, Instruction, Place, Program
from tensmith.program.memory import Slot, assign_slots
from tensmith.program.weights import Weight
from tensmith.runtime import abi
from tensmith.runtime.abi import Context, Fault
from tensmith.sym import Dim, Symbol

_WORKSPACE, _SCRATCH, _FIRST_LATE = range(3)  # arenas
_STAGGER = 5 * CACHE_LINE  # a load waits behind a store whose address is the same modulo 4 KiB


def entry_points(program: Program) -> tuple[list[Function], int]:
    """The functions, and how many arenas they use."""
    slots = assign_slots(program)
    sizes = b.trace(abi.SIZES, dict.fromkeys(["inputs", "outputs"], pointer), partial(_sizes, program))
    params = dict.fromkeys(["context", "weights", "inputs", "outputs"], pointer)
    run = b.trace(abi.RUN, params, lambda *args: _Run(program, slots, *args).trace())
    return [sizes, run], _FIRST_LATE + len({slot for slot in slots.values() if slot.late})


def _fail_unless(condition: Expr, fault: Fault, site: int) -> None:
    with b.when(~condition):
        b.return_(e.const(fault | site << abi.SITE_SHIFT, int32))


def _descriptors(address: Expr, types: Sequence[TensorType]) -> list[Pointer]:
    """Each tensor's words: its address, then its dimensions."""
    starts = [sum(type.rank + 1 for type in types[:i]) for i in range(len(types))]
    return [words_at(address) + start for start in starts]


def _bind(symbol: Symbol, value: Expr, site: int) -> None:
    _fail_unless((value >= symbol.first) & (value <= symbol.last), Fault.BAD_SHAPE, site)
    b.bind(symbol, value)


def _check_inputs(program: Program, inputs: Expr) -> frozenset[Symbol]:
    tensors = zip(program.inputs, _descriptors(inputs, program.inputs), strict=True)
    given = [(dim, words[1 + axis]) for type, words in tensors for axis, dim in enumerate(type.shape)]
    firsts = {dim: value for dim, value in reversed(given) if isinstance(dim, Symbol)}
    for symbol, value in firsts.items():
        _bind(symbol, value, 0)
    for dim, value in given:
        _fail_unless(e.equal(value, dim), Fault.BAD_SHAPE, 0)
    for check in program.checks:
        _fail_unless(check.condition, Fault.BAD_SHAPE, check.site)
    return frozenset(firsts)


def _sizes(program: Program, inputs: Expr, outputs: Expr) -> None:
    known, types = _check_inputs(program, inputs), [type for type, _ in program.outputs]
    for type, words in zip(types, _descriptors(outputs, types), strict=True):
        for axis, dim in enumerate(type.shape):
            words[1 + axis] = dim if sym.free(dim) <= known else abi.UNKNOWN_SIZE


def _largest(sizes: Sequence[Dim]) -> Expr:
    """Rounded up to whole cache lines."""
    fixed = max((size for size in sizes if isinstance(size, int)), default=0)
    open_sizes = dict.fromkeys(size for size in sizes if not isinstance(size, int))
    return reduce(
        e.maximum,
        (sym.round_up(size, abi.ALIGNMENT) for size in open_sizes),
        e.as_expr(sym.round_up(fixed, abi.ALIGNMENT)),
    )


class _Run:
    def __init__(
        self, program: Program, slots: dict[Buffer, Slot], context: Expr, weights: Expr, inputs: Expr, outputs: Expr
    ) -> None:
        self.program, self.slots, self.context, self.weights = program, slots, context, weights
        self.known = _check_inputs(program, inputs)
        self.fields = words_at(context)
        self.inputs = _descriptors(inputs, program.inputs)
        self.outputs = _descriptors(outputs, [type for type, _ in program.outputs])
        instructions = list(ir.walk(program.body))
        self.runs = [x for x in instructions if isinstance(x, ir.Run)]
        self.arguments = b.local(int64, max((len(x.places) + len(x.sizes) for x in self.runs), default=1))
        self.sizes = {
            s: Register(0) for s in dict.fromkeys(x.symbol for x in instructions if isinstance(x, ir.SetSize))
        }
        self.arenas = [slot for slot in dict.fromkeys(slots.values()) if slot.late]
        self.late = {slot: Register(e.const(0, pointer)) for slot in self.arenas}
        self.early = self._workspace()

    def trace(self) -> None:
        if fixed := [run.scratch for run in self.runs if isinstance(run.scratch, int) and run.scratch]:
            self._reserve_scratch(_largest(fixed))
        self._block(self.program.body)
        for (type, place), words in zip(self.program.outputs, self.outputs, strict=True):
            if isinstance(place, Buffer):
                words[0] = as_word(self._address(place))
            for axis, dim in enumerate(type.shape):
                words[1 + axis] = dim

    def _reserve(self, arena: int, size: e.Operand, keep: Dim = 0) -> Expr:
        memory = b.call(as_pointer(self.fields[Context.RESERVE]), self.context, arena, size, keep, result=pointer)
        _fail_unless(~e.equal(memory, 0), Fault.NO_MEMORY, 0)
        return memory

    def _workspace(self) -> dict[Slot, Expr]:
        offsets, end = dict[Slot, Expr](), e.as_expr(0)
        for slot in dict.fromkeys(self.slots.values()):
            if not slot.late:
                offsets[slot] = end + _STAGGER if offsets else end
                end = offsets[slot] + _largest(slot.sizes)
        workspace = self._reserve(_WORKSPACE, end) if offsets else end
        return {slot: e.offset_by(workspace, offset) for slot, offset in offsets.items()}

    def _reserve_scratch(self, size: Expr) -> None:
        """A thread's scratch keeps its place from kernel to kernel, and so stays in that thread's cache."""
        stride = e.maximum(size, self.fields[Context.SCRATCH_STRIDE])
        self.fields[Context.SCRATCH] = as_word(self._reserve(_SCRATCH, stride * self.fields[Context.THREADS]))
        self.fields[Context.SCRATCH_STRIDE] = stride

    def _address(self, place: Place) -> Expr:
        match place:
            case Weight():
                return e.offset_by(self.weights, place.offset)
            case Argument():
                return as_pointer((self.outputs if place.is_output else self.inputs)[place.number][0])
        slot = self.slots[place]
        return self.late[slot].get() if slot.late else self.early[slot]

    def _block(self, block: Sequence[Instruction]) -> None:
        for instruction in block:
            self._instruction(instruction)

    def _instruction(self, x: Instruction) -> None:
        match x:
            case ir.Require():
                _fail_unless(x.condition, Fault.BAD_SHAPE, x.site)
            case ir.Allocate() if (slot := self.slots[x.buffer]).late:
                self.late[slot].set(self._reserve(_FIRST_LATE + self.arenas.index(slot), x.size, x.keep))
            case ir.Run():
                # The size of an empty launch's scratch means nothing, and may be negative.
                with self._timing(x.clock), b.when(e.less(0, x.tasks)):
                    self._launch(x)
            case ir.Copy():
                destination = e.offset_by(self._address(x.destination), x.offset)
                b.call("memcpy", destination, self._address(x.source), x.size, result=pointer)
            case ir.LoadSizes():
                for position, symbol in enumerate(x.symbols):
                    _bind(symbol, words_at(self._address(x.place))[position], x.site)
            case ir.StoreSize():
                words_at(self._address(x.place))[0] = x.size
            case ir.SetSize():
                self.sizes[x.symbol].set(x.size)
            case ir.UseSizes():
                for symbol in x.symbols:
                    b.bind(symbol, self.sizes[symbol].get())
            case ir.Branch():
                with b.when(Pointer(self._address(x.condition), bool_).load()):
                    self._block(x.then)
                with b.otherwise():
                    self._block(x.otherwise)
            case ir.Repeat():
                self._repeat(x)

    def _repeat(self, x: ir.Repeat) -> None:
        with b.forever():
            self._instruction(ir.UseSizes(x.symbols))
            limit = e.minimum(words_at(self._address(x.limit))[0], x.trips.last)
            with b.when((limit <= x.trips) | ~Pointer(self._address(x.condition), bool_).load()):
                b.break_()
            self._block(x.body)

    def _launch(self, run: ir.Run) -> None:
        if not isinstance(run.scratch, int):
            self._reserve_scratch(_largest([run.scratch]))
        words: list[Dim | Expr] = [*run.sizes, *(as_word(self._address(place)) for place in run.places)]
        for position, word in enumerate(words):
            self.arguments[position] = word
        if run.tasks == 1 and run.scratch == 0:
            status = b.call(run.function, self.arguments.address, 0, e.const(0, pointer))
        else:
            launch = as_pointer(self.fields[Context.LAUNCH])
            status = b.call(launch, self.context, e.address_of(run.function), self.arguments.address, run.tasks)
        with b.when(~e.equal(status, 0)):
            b.return_(status | run.site << abi.SITE_SHIFT)

    @contextmanager
    def _timing(self, clock: int) -> Iterator[None]:
        self._tick(clock, -1)
        yield
        self._tick(clock, 1)

    def _tick(self, clock: int, sign: int) -> None:
        clocks = self.fields[Context.CLOCKS]
        with b.when(~e.equal(clocks, 0)):
            counter = words_at(as_pointer(clocks)) + clock
            counter.store(counter.load() + now_ns() * sign)
