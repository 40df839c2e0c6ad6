import pickle

import numpy as np
from formulas import POINTS, I, J, N, formulas, plain, symbolic, table
from hypothesis import given, settings

from tensmith import sym

COLUMNS = {symbol: np.array([point[symbol] for point in POINTS]) for symbol in (N, I, J)}
many = settings(max_examples=400)


def values(x):
    return np.broadcast_to(sym.evaluate(x, COLUMNS.__getitem__), len(POINTS)).tolist()


@many
@given(formulas)
def test_simplifying_keeps_values_and_bounds_hold(formula):
    x, expected = symbolic(formula), table(formula)
    assert values(x) == expected
    low, high = sym.interval(x)
    assert low <= min(expected) and max(expected) <= high
    assert sym.possible_values(x) == sorted(set(expected))
    assert pickle.loads(pickle.dumps(x)) == x


@many
@given(formulas, formulas)
def test_nothing_false_is_proved(a, b):
    gaps = table(("-", b, a))
    assert not sym.at_most(symbolic(a) + min(gaps) + 1, symbolic(b))
    assert not sym.at_most(symbolic(b), symbolic(a) + max(gaps) - 1)


@given(formulas)
def test_substitution(formula):
    x = symbolic(formula)
    for point in POINTS[::37]:
        assert sym.substitute(x, point) == plain(formula, point)
    assert values(sym.substitute(x, {J: N - I})) == [plain(formula, p | {J: p[N] - p[I]}) for p in POINTS]


@given(formulas)
def test_a_stride_is_the_same_at_every_step(formula):
    if (stride := sym.stride(symbolic(formula), J)) is not None:
        for point, step in zip(POINTS, values(stride), strict=True):
            assert plain(formula, point) == plain(formula, point | {J: 0}) + point[J] * step


def test_index_arithmetic_folds():
    width, rows = sym.symbol("width", 1), sym.symbol("rows")
    row, column = sym.symbol("row", 0, rows - 1), sym.symbol("column", 0, width - 1)
    flat = row * width + column
    assert (flat // width, flat % width) == (row, column)
    assert flat // 16 * 16 + flat % 16 == flat
    assert flat // 4 // 3 == flat // 12
    assert sym.at_most(flat + 1, rows * width)
    assert sym.at_most(sym.symbol("tile", 0, sym.ceil_div(rows, 6) - 1) * 6 + 1, rows)
    assert sym.stride(flat, row) == width
    assert sym.stride(flat // 2, column) is None
    assert sym.possible_values(flat) is None


def test_fresh_names_restart_in_each_block():
    def names():
        with sym.fresh_names():
            return [sym.fresh_name("v"), sym.fresh_name("v")]

    assert names() == names() == ["v0", "v1"]
    assert sym.fresh_name("v") not in (sym.fresh_name("v"), *names())
