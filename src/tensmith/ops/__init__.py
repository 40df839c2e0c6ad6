"""What each operator means. These functions add to the graph that is being built; most are decompositions."""

from tensmith.ops.activations import clip, gelu, relu, sigmoid, silu, tanh
from tensmith.ops.arithmetic import add, div, equal, erf, exp, less, maximum, minimum, mul, neg, sqrt, sub, where
from tensmith.ops.control import cond, flat_nonzero, loop, read_sizes
from tensmith.ops.elementwise import as_value, cast, widen
from tensmith.ops.indexing import concat, gather
from tensmith.ops.products import matmul
from tensmith.ops.reductions import batch_norm, layer_norm, mean, reduce, softmax, standardize
from tensmith.ops.views import expand, full, iota, narrow, reshape, squeeze, swap_axes, transpose, unsqueeze
from tensmith.ops.windows import Window, conv, pool
