import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensmith import sym
from tensmith.compute.regions import Cut, Span
from tensmith.compute.tensor import reindex
from tensmith.compute.view import Layout

shapes = st.lists(st.integers(1, 5), min_size=2, max_size=4).map(tuple)


@given(st.integers(0, 300), st.none() | st.integers(1, 100), st.integers(1, 20), st.booleans())
def test_pieces_cover_a_span_once_and_keep_their_bounds(extent, size, granule, is_open):
    n, cut = sym.symbol("n"), Cut(size, granule)
    span = Span.whole(n if is_open else extent)
    pieces = [cut.piece(span, number) for number in range(sym.substitute(cut.count(span), {n: extent}))]
    covered = []
    for start, count, most in ([sym.substitute(x, {n: extent}) for x in (p.start, p.size, p.most)] for p in pieces):
        assert start % granule == 0 and 0 < count <= most
        covered += range(start, start + count)
    assert covered == list(range(extent))


@given(st.integers(-20, 20), st.integers(0, 20), st.integers(0, 20))
def test_the_part_of_a_span_within_a_size(start, count, size):
    part = Span(start, count, count).within(size)
    assert list(range(part.start, part.stop)) == [i for i in range(start, start + count) if 0 <= i < size]
    assert start <= part.start <= part.stop <= start + count


@given(shapes, st.integers(0, 4), st.integers(0, 2), st.randoms())
def test_a_layout_gives_each_element_a_place_of_its_own(shape, block, pad, random):
    layout = Layout(tuple(random.sample(range(len(shape)), len(shape))), block, pad)
    offsets = [layout.offset(index, shape) for index in itertools.product(*map(range, shape))]
    assert len(set(offsets)) == len(offsets) and 0 <= min(offsets) <= max(offsets) < layout.size(shape)
    assert not layout.is_row_major(shape) or offsets == list(range(len(offsets)))


@given(shapes, st.randoms())
def test_reindexing_keeps_the_row_major_position(shape, random):
    first, second, *rest = random.sample(shape, len(shape))
    other = (*rest, first * second)
    for position, index in enumerate(np.ndindex(shape)):
        assert reindex(index, shape, other) == np.unravel_index(position, other)
