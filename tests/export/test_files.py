"""What an export writes, how programs link with it, and when it is refused."""

import json
import platform
import subprocess
from dataclasses import astuple
from pathlib import Path

import numpy as np
import onnx
import onnx_text
import pytest
from emulated import STRICT, Program, exported, tool
from small_models import classifier, lookup

import tensmith as ts
from tensmith import te
from tensmith.cli import main

HOSTILE = 'a"\\ */ ??/\n#error é%s$name'
TWO_MODELS = """
#include <stdio.h>
#include "first.h"
#include "second.h"
#include "first.h"

#define LOOK_UP(name, row) { \\
    int64_t index = row; \\
    float value; \\
    name##_tensor in = {&index, sizeof index, 0, {1}}, out = {&value, sizeof value, 0, {0}}; \\
    name##_model *model; \\
    name##_context *context; \\
    if (name##_create(#name ".weights", 2, &model) || name##_create_context(model, &context)) return 1; \\
    int status = name##_run(context, &in, &out); \\
    if (status) puts(name##_message(status)); else printf("%g\\n", value); \\
    name##_destroy_context(context); \\
    name##_destroy(model); \\
}

int main(void) {
    LOOK_UP(first, 3) LOOK_UP(second, 8) LOOK_UP(first, 8)
    first_model *mixed_up;
    if (first_create("second.weights", 1, &mixed_up) != FIRST_BAD_WEIGHTS) return 2;
    printf("%s", second_inputs[0].name);
    return 0;
}
"""
LIFE_OF_THE_POOL = """
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "net.h"

#define CALL(function) ((__typeof__(&function))dlsym(library, #function))
enum { ROWS = 100000 };
static float x[ROWS][16], y[2][ROWS][8];
static void *library;
static net_model *model;
static net_context *context;

static int threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

/* A joined thread stays in /proc for a moment. */
static int threads_left(void) {
    for (int wait = 0; wait < 2000 && threads() > 1; wait++) usleep(1000);
    return threads();
}

static int run(void) {
    net_tensor in = {x, sizeof x, 0, {ROWS, 16}}, out[] = {{y[0], sizeof y[0], 0, {0}}, {y[1], sizeof y[1], 0, {0}}};
    return CALL(net_run)(context, &in, out) || y[0][ROWS - 1][7] != 0.125f ? -1 : threads();
}

static int start(void) {
    if (!library) library = dlopen("./libnet.so", RTLD_NOW);
    return CALL(net_create)("net.weights", 3, &model) || CALL(net_create_context)(model, &context) ? -1 : run();
}

static int stop(void) {
    CALL(net_destroy_context)(context);
    CALL(net_destroy)(model);
    return threads_left();
}

int main(void) {
    printf("started %d,", start());
    int status;
    if (fork() == 0) _exit(run() == 3 && stop() == 1);
    wait(&status);
    printf(" child %d, destroyed %d,", WEXITSTATUS(status), stop());
    printf(" again %d,", start());
    dlclose(library);
    library = dlopen("./libnet.so", RTLD_NOW | RTLD_NOLOAD);
    printf(" unloaded %d %d,", library == NULL, threads_left());
    printf(" left running %d", start());
    return 0;
}
"""


def output_of(source, folder, compiler, *options):
    (folder / "main.c").write_text(source)
    subprocess.run([tool(compiler), *options], cwd=folder, check=True)
    return subprocess.run(["./a.out"], cwd=folder, capture_output=True, check=True).stdout.decode()


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    exported(ts.compile(lookup(4)), folder, "first")
    exported(ts.compile(lookup(9, HOSTILE)), folder, "second")
    return folder


@pytest.fixture(scope="module")
def model():
    return ts.compile(classifier(), threads=3)


@pytest.mark.parametrize(
    "command",
    ["cc -std=c99 main.c first.o second.o -pthread -lm", "c++ -std=c++11 main.c -L. -lfirst -lsecond -Wl,-rpath,."],
)
def test_two_models_share_a_program_and_names_stay_text(two_models, command):
    printed = output_of(TWO_MODELS, two_models, *command.split(), *STRICT)
    assert printed == f"30\n80\nan index is out of range\n{HOSTILE}"


def test_a_library_shows_only_its_functions_and_needs_only_the_c_library(two_models):
    def lines(*command):
        return subprocess.check_output(
            [tool(command[0]), *command[1:], two_models / "libfirst.so"], text=True
        ).splitlines()

    names, header = (
        [line.split()[-1] for line in lines("nm", "-D", "--defined-only")],
        (two_models / "first.h").read_text(),
    )
    assert "first_run" in names and all(name.startswith("first_") and f"{name}(" in header for name in names)
    needed = {line.split("[")[1].split(".")[0] for line in lines("readelf", "-d") if "NEEDED" in line}
    assert needed <= {"libc", "libm", "libpthread"}
    assert [line.split()[-2] for line in lines("readelf", "-lW") if "GNU_STACK" in line] == ["RW"]


def test_workers_are_joined_on_destroying_and_unloading_and_come_back_after_fork(model, tmp_path):
    exported(model, tmp_path)
    printed = output_of(LIFE_OF_THE_POOL, tmp_path, "cc", "main.c", "-ldl")
    assert printed == "started 3, child 1, destroyed 1, again 3, unloaded 1 1, left running 3"


def test_a_model_without_inputs_or_with_scalars_exports(tmp_path):
    proto = onnx_text.model("() => (float y, bool z) { y = Constant <value_float = 2.5> () z = IsNaN (y) }")
    assert [y.tolist() for y in Program(ts.compile(proto), tmp_path).run({})] == [2.5, False]


def test_a_file_of_format_1_exports(tmp_path):
    """Its code then runs on today's pool and allocator."""
    loaded, x = ts.load(Path(__file__).parents[1] / "runtime/format1.tsm"), onnx_text.floats(5, 16)
    np.testing.assert_array_equal(Program(loaded, tmp_path).run({"x": x}), loaded(x))


def test_the_command_exports(tmp_path, capsys):
    tool("cc")
    onnx.save(classifier(), tmp_path / "model.onnx")
    with pytest.raises(SystemExit) as ended:
        main(["export", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "new/out"), "--name", "net", "--json"])
    written = {str(path) for path in (tmp_path / "new/out").iterdir()}
    assert ended.value.code == 0 and set(json.loads(capsys.readouterr().out).values()) == written
    assert {path.rpartition("/")[2] for path in written} == {"libnet.so", "net.o", "net.h", "net.weights"}


def test_the_command_exports_a_file_that_was_saved_for_another_machine(tmp_path, monkeypatch):
    tool("aarch64-linux-gnu-gcc")
    monkeypatch.delenv("CC", raising=False)
    ts.compile(classifier(), target="cortex-a72").save(tmp_path / "board.tsm")
    with pytest.raises(SystemExit) as ended:
        main(["export", str(tmp_path / "board.tsm"), "-o", str(tmp_path)])
    assert ended.value.code == 0 and "Linux on aarch64" in (tmp_path / "net.h").read_text()


@pytest.mark.parametrize("name", ["", "1st", "a-b", "../a", "a\n", "é", "a" * 65, None, "pthread"])
def test_a_name_that_c_cannot_use_is_refused(model, name, tmp_path):
    with pytest.raises(ts.InputError, match="the name"):
        exported(model, tmp_path / "out", name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "needs a C compiler, and none of cc, gcc"),
        ("CC", "no-such-compiler", "cannot be run"),
        ("CC", "'cc", "CC is not a command"),
        ("CC", "cc -Wl,--no-such-option", "failed to link"),
    ],
)
def test_a_toolchain_that_fails_leaves_the_old_files(model, variable, value, message, tmp_path, monkeypatch):
    tool("cc")
    (tmp_path / "net.h").write_text("old")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ts.TargetError, match=message):
        model.export(tmp_path, name="net")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_compiler_for_another_architecture_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", tool("cc"))
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64"
    with pytest.raises(ts.TargetError, match=r"Set CC to one such as \w+-linux-gnu-gcc"):
        ts.compile(lookup(), target=other).export(tmp_path)


def test_no_file_is_replaced_unless_all_can_be(model, tmp_path):
    files = exported(model, tmp_path)
    files.header.unlink()
    files.header.mkdir()
    files.weights.write_text("old")
    with pytest.raises(ts.InputError, match=r"cannot write .*net\.h"):
        exported(model, tmp_path)
    assert files.weights.read_text() == "old" and set(tmp_path.iterdir()) == set(astuple(files))
    with pytest.raises(ts.InputError, match="cannot write"):
        exported(model, files.weights)


def calling(function, library=""):
    x = te.placeholder((5,), name="x")
    y = te.extern((5,), [x], lambda ins, outs: te.call_extern("int64", function, outs[0], ins[0], 8, library=library))
    return te.build(te.create_schedule(y.op), [x, y]).model


def test_a_model_may_call_the_c_library_and_no_other(tmp_path):
    x = np.arange(1, 6, dtype=np.float32)
    assert Program(calling("memmove", "libc.so.6"), tmp_path).run({"x": x})[0][:2].tolist() == [1, 2]
    with pytest.raises(ts.UnsupportedError, match=r"calls adler32 from libz\.so\.1"):
        exported(calling("adler32", "libz.so.1"), tmp_path)
    with pytest.raises(ts.TargetError, match=r"undefined .*PyLong_FromLong"):
        exported(calling("PyLong_FromLong"), tmp_path)


def test_a_model_for_a_gpu_is_refused(tmp_path):
    with pytest.raises(ts.TargetError, match="only a model for a CPU"):
        ts.compile(classifier(), {"x": (1, 16)}, target="sm_80").export(tmp_path)


def test_a_model_whose_structure_an_input_decides_is_refused(tmp_path):
    model = ts.compile(onnx_text.model("(float[2, 3] x, int64[1] axes) => (float[] y) { y = Unsqueeze (x, axes) }"))
    assert model(np.zeros((2, 3), np.float32), [0]).shape == (1, 2, 3)
    with pytest.raises(ts.UnsupportedError, match="axes"):
        model.export(tmp_path)
