"""What the graph tuner has to decide, and what it expects of each option before it has measured any."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tensmith.autotune.blocks import Layer
from tensmith.autotune.task import Task
from tensmith.compute.view import Layout
from tensmith.dispatch.queries import Place
from tensmith.dispatch.records import Trial
from tensmith.dispatch.workload import Choice, Knob
from tensmith.errors import ConfigError
from tensmith.ops.views import Transpose
from tensmith.ops.windows import Conv, Pool
from tensmith.plan.layouts import NAMES
from tensmith.sym import Shape
from tensmith.target.description import FP32, MIXED

_WORTH_A_TRY = 1.02  # of the default's time: one that merely ties may suit its neighbours better
_OF_A_KIND = 2  # trials with the same precision and the same division among threads
_NEARLY_CONFLICTING_PITCH = 512


@dataclass(frozen=True)
class Option:
    value: Choice | str  # a config, or the name of a layout
    change: float = 0.0  # in its task's time, as a part of it, by its trial or else its estimate
    precision: str = FP32
    redivides: bool = False  # threads share the work along another axis than by default


@dataclass(frozen=True, eq=False)
class Decision:
    """The config at a place, or the layout of its result. The first option is the default."""

    place: Place
    task: Task
    options: tuple[Option, ...]

    @property
    def is_layout(self) -> bool:
        return isinstance(self.options[0].value, str)

    def pick_in(self, choice: Choice | None) -> int:
        """The number of the option that a choice takes here. One that is not among them counts as the default."""
        values = [option.value for option in self.options]
        value = choice and (choice.layout if self.is_layout else replace(choice, layout=""))
        return values.index(value) if value in values else 0


def config_options(task: Task, trials: Collection[Trial], earlier: Iterable[Choice]) -> tuple[Option, ...]:
    """The default, the best of `trials`, what `earlier` verdicts chose, and the default of each lower precision."""
    ranked = sorted((trial for trial in trials if not trial.error), key=lambda trial: trial.score)
    failed = {trial.choice for trial in trials if trial.error}
    changes = {trial.choice: (trial.relative or 1) - 1 for trial in ranked}
    kinds: dict[tuple[object, ...], list[Choice]] = {}
    for choice in (x for x, change in changes.items() if 1 + change < _WORTH_A_TRY and x != task.default):
        kinds.setdefault((task.precision_of(choice), _division(choice)), []).append(choice)
    choices = [task.default, *(choice for kind in kinds.values() for choice in kind[:_OF_A_KIND])]
    if task.setting.machine.precision == MIXED:
        for choice in task.config_space.defaults:
            if task.precision_of(choice) != FP32 and choice not in failed:
                choices.append(choice)
                changes.setdefault(choice, (task.estimate(choice) or 1) - 1)
    choices += filter(task.steps, (replace(choice, layout="") for choice in earlier))
    return tuple(
        Option(
            choice, changes.get(choice, 0.0), task.precision_of(choice), _division(choice) != _division(task.default)
        )
        for choice in dict.fromkeys(choices)
    )


def _division(choice: Choice) -> tuple[Knob, ...]:
    """The knobs that say along which axis threads divide the work."""
    return tuple(value for knob, value in choice.config.items() if knob.startswith("by_"))


def layout_options(layer: Layer, readers: Sequence[Layer], earlier: Collection[str]) -> tuple[Option, ...]:
    """The usual layout of its result, and those that an earlier verdict chose or that a reader may gain from."""
    usual = layer.groups[-1].layout or Layout.row_major(layer.result.rank)
    names = {usual: ""}
    for name, layout in _named(layer):
        if name in earlier or any(_may_suit(layout, usual, layer, reader) for reader in readers):
            names.setdefault(layout, name)
    return tuple(map(Option, names.values()))


def _named(layer: Layer) -> Iterator[tuple[str, Layout]]:
    """Each layout that the layer's result may be given, with its name."""
    last = layer.groups[-1]
    for name in NAMES if last.choice and not layer.tasks[-1].is_chain else ():
        with suppress(ConfigError):
            steps = layer.sites[-1].steps(replace(layer.tasks[-1].default, layout=name))
            yield from ((name, x.layout) for x in steps[0].groups if x.anchor == last.anchor and x.layout)


def _may_suit(layout: Layout, usual: Layout, layer: Layer, reader: Layer) -> bool:
    """Whether the reader may gain from finding its input in this layout, and not in the usual one."""
    shape, size = layer.result.shape, layer.result.dtype.size
    run, op = shape[layout.order[-1]], reader.anchors[0].op
    if layout.block:  # a reader that pads its input stages it anyway, and can then take its own channels in one piece
        slices = isinstance(op, Pool) or (isinstance(op, Conv) and op.groups > 1)
        return slices and isinstance(run, int) and run > layout.block
    if layout.order == usual.order:
        return isinstance(run, int) and run * size % _NEARLY_CONFLICTING_PITCH == 0 and run != layer.result.type.size
    return _spares_conversion(layout, usual, shape, reader)


def _spares_conversion(layout: Layout, usual: Layout, shape: Shape, reader: Layer) -> bool:
    """A kernel likes its input as it stores its own result, unless a transposition comes between them."""
    own = reader.groups[0].layout
    wanted = own.order if own and own.order != tuple(sorted(own.order)) else tuple(range(len(shape)))
    before, after = ([axis for axis in x.order if shape[axis] != 1] for x in (usual, layout))
    return layout.order == wanted and before != after and not any(isinstance(x.op, Transpose) for x in reader.nodes)
