"""Rounds a layer's weights to 8 or 7 bits. What samples show of its input makes the rounding of both cost less.

- Balancing moves the range of an input channel into its weights, so that a few large channels do not set the scale
  for all (SmoothQuant).
- Error feedback has later weights make up for the rounding of earlier ones, as far as their inputs are correlated
  (GPTQ). It works within each block of the sum, which keeps its cost linear in the number of weights.
  The inputs' mean counts as a correlation, so that also cancels the bias of the rounding. Adding a constant would do so
  too, but would drown an input that is much smaller than the samples.
"""

from dataclasses import dataclass, field

import numpy as np

from tensmith.dispatch.calibration import Quantized
from tensmith.dtypes import Array
from tensmith.sym import ceil_div

FEWEST_ROWS = 32  # that say anything of a channel's range
_MOST_MEAN = 16  # the length of the mean row, over that of a usual one
_LEAST_SPREAD = 0.25  # of the mean one. A channel that the samples hardly stirred may be lively in other inputs
_DAMPING = 0.01  # of the mean variance, besides what the number of rows calls for
_LEAST_VARIANCE = 0.05  # of the squared mean, since other inputs vary even where the samples do not
_BATCH = 16  # weights of a column whose errors are passed on together, as a GEMM


@dataclass
class InputStatistics:
    """Of the rows of a layer's left operand, in blocks of channels that are padded with zeros."""

    rows: int
    sums: Array  # [blocks, block]
    products: Array  # [blocks, block, block]
    largest: Array  # [blocks, block], in size
    lengths: list[float] = field(default_factory=list)  # of the rows that are not zero

    @classmethod
    def empty(cls, depth: int, block: int) -> "InputStatistics":
        shape = (ceil_div(depth, block), block)
        return cls(0, np.zeros(shape), np.zeros((*shape, block)), np.zeros(shape))

    def add(self, rows: Array) -> None:
        """[rows, depth]. Those that are not finite are left out."""
        x = _in_blocks(rows[np.isfinite(rows).all(1)].T.astype(np.float64), self.sums.shape[1])
        self.rows += x.shape[-1]
        self.sums += x.sum(-1)
        self.products += x @ x.swapaxes(1, 2)
        np.maximum(self.largest, np.abs(x).max(-1, initial=0), out=self.largest)
        self.lengths += filter(None, np.sqrt(np.square(x).sum((0, 1))).tolist())

    @property
    def is_telling(self) -> bool:
        """Not if a few huge rows outweigh the rest, since the rest would then be rounded worse."""
        if self.rows < FEWEST_ROWS or not self.lengths:
            return False
        return bool(np.linalg.norm(self.mean) <= _MOST_MEAN * np.median(self.lengths))

    @property
    def mean(self) -> Array:
        return self.sums / self.rows

    @property
    def spread(self) -> Array:
        """Between a channel's typical size and its largest."""
        spread: Array = np.sqrt(np.sqrt(np.diagonal(self.products, axis1=1, axis2=2) / self.rows) * self.largest)
        return spread


def quantize(weights: Array, block: int, bits: int, inputs: InputStatistics | None = None) -> Quantized:
    """`weights` are [taps, depth, columns]. The scale of a block that holds a NaN or an infinity is NaN."""
    taps, depth, columns = weights.shape
    inputs = inputs if inputs and inputs.is_telling else None
    w = _in_blocks(weights.swapaxes(0, 1).reshape(depth, taps * columns), block)
    largest = np.abs(w).max(1)
    w = w if (is_finite := np.isfinite(largest)).all() else np.where(is_finite[:, None], w, 0)
    factors = _factors(w, depth, inputs)
    with np.errstate(all="ignore"):
        balanced = w / factors[..., None]
        scales = np.abs(balanced).max(1) / np.float32(highest := 2 ** (bits - 1) - 1)
        balanced /= np.where(scales > 0, scales, 1)[:, None]
        balanced.clip(-highest, highest, out=balanced)  # a subnormal scale is far from exact
        codes = _with_feedback(balanced, _feedback(inputs, factors), highest) if inputs else np.rint(balanced)
        return Quantized(
            codes.astype(np.int8).reshape(-1, taps, columns)[:depth].swapaxes(0, 1),
            np.where(is_finite, scales, np.float32(np.nan)).reshape(-1, taps, columns).swapaxes(0, 1),
            factors.ravel()[:depth],
        )


def _in_blocks(x: Array, block: int) -> Array:
    """[depth, n] -> [blocks, block, n]"""
    padded = np.pad(x, [(0, -len(x) % block), (0, 0)]) if len(x) % block else np.ascontiguousarray(x)
    return padded.reshape(len(padded) // block, block, x.shape[1])


def _factors(w: Array, depth: int, inputs: InputStatistics | None) -> Array:
    """Each channel's input and its weights end up equally far from those of the others.

    Without samples, all inputs count as alike. One large weight then says too little to magnify an input for.
    """

    def relative(spread: Array) -> Array:
        mean = spread.sum(dtype=np.float64) / depth
        return np.maximum(spread / mean, _LEAST_SPREAD) if mean > 0 else np.ones(spread.shape)

    sizes = np.abs(w)
    with np.errstate(all="ignore"):
        of_columns = sizes.mean((0, 1))
        sizes *= np.where(of_columns > 0, 1 / of_columns, 0)
        of_weights = np.nan_to_num(sizes.max(-1) if inputs else sizes.mean(-1), nan=0, posinf=0)
    factors = np.sqrt(relative(of_weights) / (relative(inputs.spread) if inputs else 1))
    return np.asarray(factors / factors.max(), np.float32)


def _feedback(inputs: InputStatistics, factors: Array) -> Array:
    """[blocks, block, block]: in each row, how much of each earlier weight's error that weight takes on."""
    block, wide = factors.shape[1], factors.astype(np.float64)
    moments = inputs.products / inputs.rows * wide[:, :, None] * wide[:, None]
    of_mean = np.square(inputs.mean * wide).sum(1)
    variance = (
        np.maximum(np.trace(moments, axis1=1, axis2=2) - of_mean, _LEAST_VARIANCE * of_mean)[:, None, None] / block
    )
    unit = moments / np.where(variance > 0, variance, np.inf)
    # Backwards, a Cholesky factor says what is left of each input after the later ones have explained their part.
    damped = np.nan_to_num(unit, posinf=0, neginf=0) + (_DAMPING + block / inputs.rows) * np.eye(block)
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    return np.asarray((upper / np.diagonal(upper, axis1=1, axis2=2)[:, None]).swapaxes(1, 2), np.float32, order="C")


def _with_feedback(w: Array, feedback: Array, highest: int) -> Array:
    """Rounds [blocks, block, columns], which is counted in steps of its scales, and is overwritten."""
    errors = np.empty_like(w)
    for start in range(0, w.shape[1], _BATCH):
        batch = slice(start, start + _BATCH)
        wanted = w[:, batch] + feedback[:, batch, :start] @ errors[:, :start]
        for k, own in enumerate(wanted.swapaxes(0, 1), start):
            code = np.rint(own + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]).clip(-highest, highest)
            errors[:, k], w[:, k] = w[:, k] - code, code
    return w
