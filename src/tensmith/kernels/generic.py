"""The kernel that every operator with an index expression has."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from tensmith import sym
from tensmith.compute.digits import split_last_axis
from tensmith.compute.pieces import Piecewise, find_pieces
from tensmith.compute.schedule import Schedule
from tensmith.compute.tensor import Tensor
from tensmith.compute.view import Layout, View
from tensmith.dispatch.overrides import generic_func
from tensmith.dtypes import float32
from tensmith.graph import Kind, Op, TensorType
from tensmith.kernels.base import Kernel, Launch, Operands, Problem, Scratch, Space, require
from tensmith.sym import Dim
from tensmith.target import Target

TASK_WORK = 1 << 15  # about a microsecond, which is what handing a task to another thread costs
_TOO_FEW_TASKS = 4  # to repay moving their data to another core and back


@dataclass(frozen=True)
class GenericConfig:
    work: int  # scalar operations in a task


class Generic(Kernel[Op, GenericConfig]):
    name, runs = "generic", Op

    def __init__(self, problem: Problem[Op], config: GenericConfig) -> None:
        super().__init__(problem, config)
        require(config.work > 0, "a task needs some work")

    @classmethod
    def accepts(cls, problem: Problem[Op]) -> bool:
        return problem.op.kind != Kind.OPAQUE

    @classmethod
    def preference(cls, problem: Problem[Op]) -> int:
        return 0

    @classmethod
    def competes(cls, problem: Problem[Op]) -> bool:
        """It never beats a kernel that was written for the operator."""
        return False

    @classmethod
    def default(cls, problem: Problem[Op]) -> GenericConfig:
        return GenericConfig(TASK_WORK)

    @classmethod
    def space(cls, problem: Problem[Op]) -> Space:
        return {"work": [TASK_WORK // 4, TASK_WORK, TASK_WORK * 4, TASK_WORK * 16]}

    def launches(self, operands: Operands) -> Iterator[Launch]:
        result = operands.epilogue(self.op.tensor(self.problem.output, *operands.inputs))
        yield computing(result, operands.outputs[0], self.target, self.config.work)


def computing(tensor: Tensor, output: View, target: Target, work: int = TASK_WORK) -> Launch:
    """The launch that stores every element of `tensor` in `output`."""
    if 0 in tensor.shape:
        return Launch(0, lambda task, scratch: None)
    return generic_launch.for_target(target)(tensor, output, target, work)


def lined_up(tensor: Tensor, layout: Layout, operands: Operands, target: Target) -> Generator[Launch, None, Tensor]:
    """`tensor` with the layout's innermost axis side by side. Unless it is stored so, a launch copies it first."""
    if (stored := View.behind(tensor)) and stored.is_dense_along(layout.order[-1]):
        return tensor
    copy = layout.view(operands.temporary(TensorType(tensor.dtype, tensor.shape)).base, tensor.shape)
    yield computing(tensor, copy, target)
    return copy.tensor()


@generic_func
def generic_launch(tensor: Tensor, output: View, target: Target, work: int) -> Launch:
    """Vectors within a task, and tasks for the threads."""
    schedule = _schedule(tensor, output, target.lanes(float32))
    tiling = schedule.tiling(work)
    if sym.at_most(tiling.count(schedule.region), _TOO_FEW_TASKS):
        tiling = schedule.tiling(2 * _TOO_FEW_TASKS * work)

    def body(task: Dim, scratch: Scratch) -> None:
        schedule.compute(tiling.tile(schedule.region, task))

    return Launch(tiling.count(schedule.region), body)


def _schedule(tensor: Tensor, output: View, lanes: int) -> Schedule | Piecewise:
    plain = Schedule(tensor, output, lanes)
    if pieces := find_pieces(plain.formula, tensor):
        return Piecewise(tensor, output, lanes, pieces)
    split = split_last_axis(plain.formula, tensor, output)
    return min(plain, Schedule(*split, lanes), key=Schedule.cost) if split else plain
