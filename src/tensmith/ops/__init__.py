"""What each operator means. These functions add to the graph that is being built; most are decompositions."""

from tensmith.ops.activations import (
    clamp,
    clip,
    elu,
    gelu,
    gelu_tanh,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    mish,
    relu,
    sigmoid,
    silu,
    softplus,
    softsign,
    tanh,
)
from tensmith.ops.arithmetic import (
    abs_,
    add,
    and_,
    ceil,
    div,
    equal,
    erf,
    exp,
    floor,
    fmod,
    is_nan,
    less,
    less_equal,
    maximum,
    minimum,
    mod,
    mul,
    neg,
    not_,
    or_,
    power,
    reciprocal,
    round_,
    scaled,
    shift_left,
    shift_right,
    sign,
    sqrt,
    sub,
    where,
    xor,
)
from tensmith.ops.arranging import (
    arange,
    compress,
    depth_to_space,
    eye,
    flatten,
    flip,
    move_axis,
    nonzero,
    one_hot,
    repeat,
    reverse_sequences,
    slice_,
    space_to_depth,
    split,
    tile,
    triangle,
)
from tensmith.ops.control import cond, flat_nonzero, loop, read_sizes, rename_size
from tensmith.ops.cumulative import accumulate
from tensmith.ops.detection import non_max_suppression, roi_align, roi_pool
from tensmith.ops.determinants import determinant
from tensmith.ops.einstein import einsum
from tensmith.ops.elementwise import as_result, as_value, bitcast, cast, widen
from tensmith.ops.fourier import dft, mel_weights, stft
from tensmith.ops.indexing import concat, gather, gather_elements, gather_nd
from tensmith.ops.normalization import group_norm, local_response_norm, rms_norm, unit_norm
from tensmith.ops.padding import pad
from tensmith.ops.pooling import average_pool, max_pool_indices, norm_pool
from tensmith.ops.products import matmul
from tensmith.ops.quantization import dequantize, dynamic_quantize, quantize
from tensmith.ops.randomness import bernoulli, dropout, multinomial, random_normal, random_uniform
from tensmith.ops.recurrent import Recurrence
from tensmith.ops.reductions import (
    arg_extreme,
    batch_norm,
    layer_norm,
    log_softmax,
    log_sum_exp,
    mean,
    norm,
    reduce,
    softmax,
    standardize,
)
from tensmith.ops.resizing import Resampling, Resized, resize, scaled_size
from tensmith.ops.scaled_attention import attention, band_mask, join_heads, rotary_embedding, split_heads
from tensmith.ops.scattering import scatter_elements, scatter_nd, splice
from tensmith.ops.sorting import top_k, unique
from tensmith.ops.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    expm1,
    log,
    log1p,
    sin,
    sinh,
    tan,
)
from tensmith.ops.transposed_windows import conv_transpose, fold_columns
from tensmith.ops.views import (
    expand,
    full,
    iota,
    iota_along,
    narrow,
    require,
    reshape,
    squeeze,
    swap_axes,
    transpose,
    unsqueeze,
)
from tensmith.ops.warping import affine_grid, deform_conv, grid_sample
from tensmith.ops.windows import Window, conv, pool
