"""Every writer of a user's file goes through `replacing`."""

import errno
import fcntl
import signal
import subprocess
import sys

from tensmith.runtime import files
from tensmith.runtime.files import replacing

KILLED_WRITER = """
import os, signal, sys
from tensmith.runtime.files import replacing
with replacing(sys.argv[1]) as file:
    file.write(bytes(1 << 16))
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write(path, contents=b"new"):
    with replacing(path) as file:
        file.write(contents)


def test_the_drafts_of_killed_writers_do_not_pile_up(tmp_path):
    kept = [tmp_path / "0.tsm", tmp_path / ".another program's.partial"]
    for path in kept:
        path.write_text("old")
    for number in range(3):
        killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / f"{number}.tsm"])
        assert killed.returncode == -signal.SIGKILL and len(list(tmp_path.iterdir())) == len(kept) + 1
    assert kept[0].read_text() == "old"
    write(kept[0])
    assert set(tmp_path.iterdir()) == set(kept)


def test_a_living_writer_keeps_its_draft(tmp_path):
    with replacing(path := tmp_path / "file") as slow:
        slow.write(b"slow")
        write(path, b"quick")
    assert path.read_bytes() == b"slow" and list(tmp_path.iterdir()) == [path]


def test_a_draft_that_is_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    def lock_too_late(*arguments):
        monkeypatch.undo()
        files._remove_abandoned_drafts(tmp_path)
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", lock_too_late)
    write(path := tmp_path / "file")
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    test_a_living_writer_keeps_its_draft(tmp_path)
