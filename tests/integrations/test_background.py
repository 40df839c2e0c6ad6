"""`run_async` queues its calls for one thread on each core."""

import os
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx_text import model

import tensmith as ts
from tensmith.integrations.background import Background
from tensmith.target import available_cores

NEGATION = model("(float[n] x) => (float[n] y) { y = Neg(x) }")
ONE = {"x": np.ones(1, np.float32)}


@pytest.fixture(scope="module")
def session():
    return ts.InferenceSession(NEGATION)


def test_calls_wait_for_one_thread_on_each_core_and_keep_their_own_inputs(session):
    sessions, cores = (session, ts.InferenceSession(NEGATION)), available_cores()
    answers, entered, go, feeds, names = queue.Queue(), threading.Semaphore(0), threading.Event(), {}, ["y"]

    def callback(results, number, problem):
        entered.release()
        go.wait()
        answers.put((number, results[0].item(), problem, threading.current_thread()))

    try:
        for number in range(count := cores + 100):
            feeds["x"] = np.full(1, number, np.float32)
            sessions[number % 2].run_async(names, feeds, callback, number)
        feeds.clear(), names.append("no such output")
        assert all(entered.acquire(timeout=600) for _ in range(cores)), "every core has a call"
    finally:
        go.set()
    found = sorted(answers.get(timeout=600) for _ in range(count))
    assert [answer[:3] for answer in found] == [(number, -number, "") for number in range(count)]
    assert len({answer[3] for answer in found}) == cores


def test_a_callback_that_raises_is_reported_and_holds_up_no_other(session, monkeypatch):
    reports, count = queue.Queue(), available_cores() + 3
    monkeypatch.setattr(threading, "excepthook", reports.put)
    for _ in range(count):
        session.run_async(None, ONE, lambda *_: 1 / 0, None)
    assert all(reports.get(timeout=600).exc_type is ZeroDivisionError for _ in range(count))


def test_any_failure_reaches_the_callback(session):
    class Unreadable:
        def __array__(self, *_, **__):
            raise OSError("the disk is gone")

    answers = queue.Queue()
    for feeds, text in [({}, "'x' is missing"), ({"x": Unreadable()}, "the disk is gone")]:
        session.run_async(None, feeds, lambda *answer: answers.put(answer), None)
        results, _, problem = answers.get(timeout=600)
        assert results == [] and text in problem


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own_and_none_of_the_parents_queue(session):
    go, answers = threading.Event(), queue.Queue()
    for _ in range(available_cores() + 1):
        session.run_async(None, ONE, lambda *_: (go.wait(), answers.put("parent")), None)
    if not (child := os.fork()):
        try:
            session.run_async(None, ONE, lambda *_: answers.put("child"), None)
            os._exit(answers.get(timeout=120) != "child")
        finally:
            os._exit(2)
    go.set()
    assert os.waitpid(child, 0)[1] == 0


def test_the_process_ends_only_after_the_queue_is_empty(tmp_path):
    onnx.save(NEGATION, tmp_path / "model.onnx")
    code = """
import os, threading, tensmith
session = tensmith.InferenceSession("model.onnx")

def again(results, left, problem):
    threading.main_thread().join()
    os.write(1, b".")
    if left:
        session.run_async(None, {"x": [1.0]}, again, left - 1)

for _ in range(20):
    session.run_async(None, {"x": [1.0]}, again, 1)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=300) == b"." * 40


def test_a_call_waits_for_a_running_thread_where_no_further_one_can_start(session, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("tensmith.integrations.background.available_cores", lambda: 2)
    monkeypatch.setattr("tensmith.integrations.session.background", Background())
    go, answers = threading.Event(), queue.Queue()
    with monkeypatch.context() as patch, pytest.raises(ts.RunError, match="no thread"):
        patch.setattr(threading.Thread, "start", refuse)
        session.run_async(None, ONE, print, None)
    try:
        session.run_async(None, ONE, lambda *_: go.wait(), None)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        session.run_async(None, ONE, lambda results, *_: answers.put(results[0].item()), None)
    finally:
        go.set()
    assert answers.get(timeout=600) == -1
