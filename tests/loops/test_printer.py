import ast

from tensmith.dtypes import float32, int32, int64, pointer
from tensmith.loops import builder as B
from tensmith.loops import expr as E
from tensmith.loops.printer import format_function


def test_a_kernel_reads_like_python():
    def body(x, y, count):
        n = B.index_from(count)
        with B.loop(n) as i:
            value = B.Pointer(x, float32, i * 4).load(4, mask=E.const((0, 1, 2, 3), int64) < n - i) + 1
            B.Pointer(y, float32)[i * 4] = E.maximum((value - 2) * value, 0)
        with B.when(count > 9):
            B.return_(E.cast(count, int32))
        with B.otherwise():
            B.call_void("report", count)

    assert format_function(B.trace("f", {"x": pointer, "y": pointer, "count": int64}, body)).splitlines() == [
        "def f(x: pointer, y: pointer, count: int64) -> int32:",
        "    n0 = count",
        "    for i1 in range(n0):",
        "        v2: float32x4 = x[4*i1, mask=int64x4(0, 1, 2, 3) < (n0 - i1)]",
        "        t0 = v2 + 1.0",
        "        y[4*i1] = max((t0 - 2.0) * t0, 0.0)",
        "    if 9 < count:",
        "        return int32(count)",
        "    else:",
        "        report(count)",
    ]


def test_shared_and_deep_expressions_stay_short():
    def body(x):
        total = B.Register(E.const(1, int64, 2))
        with B.forever():
            value = total.get()
            for step in range(2000):
                value = value * value if step < 50 else -(value + step)
            total.set(E.shuffle(value, value, [1, 0]))
            B.Pointer(x, int64).prefetch(2)
            with B.when(B.Pointer(x, int64).atomic("add", 1) > 0):
                B.break_()

    text = format_function(B.trace("f", {"x": pointer}, body))
    assert ast.parse(text).body[0].name == "f"
    assert max(map(len, text.splitlines())) <= 120


def test_a_broadcast_differs_from_a_load():
    def body(x):
        B.Pointer(x, float32).store(B.Pointer(x, float32, 5).broadcast(4))

    assert "float32x4 = broadcast(x[5])" in format_function(B.trace("f", {"x": pointer}, body))
