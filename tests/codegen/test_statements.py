import numpy as np
import pytest
from formulas import POINTS, I, J, N, formulas, symbolic, table
from hypothesis import given, settings
from hypothesis import strategies as st
from native import HOST, load, run, trace

from tensmith import sym
from tensmith.codegen import to_llvm
from tensmith.dtypes import float64, int32, int64, pointer
from tensmith.loops import builder as B
from tensmith.loops import expr as E
from tensmith.loops import ir


@settings(max_examples=25)
@given(st.lists(formulas, min_size=8, max_size=8))
def test_sizes_have_the_values_that_python_gives(chosen):
    points = np.array([[point[N], point[I], point[J]] for point in POINTS])
    out = np.zeros((len(POINTS), len(chosen)), np.int64)

    def body(points, out):
        with B.loop(len(POINTS)) as row:
            for column, symbol in enumerate((N, I, J)):
                B.bind(symbol, points[row * 3 + column])
            for column, formula in enumerate(chosen):
                out[row * len(chosen) + column] = symbolic(formula)

    run(body, points, out)
    assert out.T.tolist() == [table(formula) for formula in chosen]


def test_a_size_divides_by_zero_as_by_one():
    def body(a, d):
        B.return_(E.cast(B.index_from(a, -99, 99) // B.index_from(d), int32))

    assert [run(body, a, 0) for a in (-7, 7)] == [-7, 7]


def test_a_division_is_made_once_outside_the_loops_that_do_not_change_it():
    def body(out, width):
        width = B.index_from(width, 1)
        with B.loop(50) as i:
            for start in (0, 100):
                with B.loop(100) as j:
                    out[start + i // width + j] = i % width

    text = to_llvm([trace(body, np.zeros(1, np.int64), 0)], HOST)
    assert [part.count("udiv") for part in text.split(" phi ")] == [0, 1, 0, 0]


def test_a_symbol_can_be_bound_again():
    n, out = sym.symbol("n"), np.zeros(6, np.int64)
    third = E.as_expr(n // 3)

    def body(out, x):
        B.bind(n, x)
        out[0] = third
        for slot in (1, 2):
            with B.when(x > 0):
                B.bind(n, x * (slot + 1))
                out[slot] = third
        out[3] = third
        B.bind(n, x * 5)
        out[4] = third
        out[n - 145] = 1

    run(body, out, 30)
    assert out.tolist() == [10, 20, 30, 10, 50, 1]


def test_an_unbound_symbol_is_named():
    with pytest.raises(LookupError, match="stray"):
        run(lambda: B.return_(E.cast(sym.symbol("stray"), int32)))


def test_loops_branches_and_early_exits():
    def body(n):
        total = B.Register(E.const(0, int64))
        with B.loop(B.index_from(n, -9, 99), start=2) as i:
            with B.when(E.equal(i, 9)):
                B.break_()
                total.set(-1)
            with B.when(E.equal(i % 2, 0)):
                total.set(total.get() + i)
            with B.otherwise(), B.loop(i):
                total.set(total.get() + 100)
        with B.forever():
            with B.when(total.get() < 1000):
                B.break_()
            total.set(total.get() - 1000)
        with B.when(n > 0):
            B.return_(E.cast(total.get(), int32))
            B.return_(E.const(-1, int32))

    call = load([trace(body, 0)])
    for n in range(-2, 12):
        assert call(n) == sum(100 * i if i % 2 else i for i in range(2, min(n + 2, 9))) % 1000


def test_branches_that_are_known_or_empty_leave_nothing():
    def body(out, x):
        with B.when(E.FALSE):
            out[0] = 111
        with B.otherwise():
            out[0] = 222
        with B.when(x > 0), B.when(E.FALSE):
            out[0] = 333

    text = to_llvm([trace(body, np.zeros(1, np.int64), 0)], HOST)
    assert "222" in text and not any(word in text for word in ("111", "333", "br "))


def test_calls_by_name_and_through_pointers():
    twice = B.trace('odd "name" é', {"x": int64}, lambda x: B.return_(x * 2), int64)
    out = np.zeros(5, np.int64)

    def body(out):
        slot = B.local(pointer, 2)
        slot[0], slot[1] = E.address_of(twice.name), E.const(0, pointer)
        B.call_void("llvm.donothing")
        out[0] = B.call(twice.name, 4, result=int64)
        out[1] = B.call(E.select(E.equal(slot[1], 0), slot[0], slot[1]), 5, result=int64)
        out[2] = B.call(E.address_of("labs"), -6, result=int64)
        out[3] = E.cast(B.call("cbrt", E.const(344, float64), result=float64), int64)
        B.Pointer(E.bitcast(E.bitcast(out.address, int64) + 32, pointer), int64)[0] = 9

    load([trace(body, out), twice])(out)
    assert out.tolist() == [8, 10, 6, 7, 9]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_atomics_return_the_value_before(dtype):
    words = np.array([5, 0, 0, 0, 0, 0], dtype)

    def body(words):
        for i, step in enumerate([("add", 2), ("swap", 20), ("swap_if", 7, 30), ("swap_if", 20, 40), ("load",)]):
            words[i + 1] = words.atomic(*step)

    run(body, words)
    assert words.tolist() == [40, 5, 7, 20, 20, 40]


def test_names_from_a_model_stay_out_of_the_text():
    def text(name):
        size, x = sym.symbol(name), E.Var(int64, 1, name)
        return to_llvm([ir.Function("f", (x,), int64, (ir.Bind(size, x), ir.Return(E.as_expr(size // 3))))], HOST)

    assert text("batch") == text('"}\ndefine')
