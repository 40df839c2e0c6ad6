"""A real Dask scheduler and its workers, in processes of their own, on 127.0.0.1 only."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise TimeoutError(condition)


class Cluster(ExitStack):
    def __init__(self, folder, *options, **environment):
        super().__init__()
        self.folder, self.environment = folder, {"DASK_TEMPORARY_DIRECTORY": str(folder), **environment}
        self.scheduler = self.start("tensmith", "scheduler", "--port", "0", *options)
        try:
            self.address = announced(self.scheduler, "Scheduler at")
        except BaseException:
            self.close()
            raise

    def client(self):
        from distributed import Client

        from tensmith.cluster.security import reach

        return Client(self.address, security=reach(self.address, "client")[1], set_as_default=False)

    def start(self, module, *arguments, path=()):
        """The process has its standard error in the file `log`. `path` goes before the usual places of modules."""
        log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        paths = {"PYTHONPATH": os.pathsep.join(map(str, [*path, *sys.path]))}
        with log.open("w") as file:
            command = [sys.executable, "-m", module, *arguments]
            process = subprocess.Popen(command, stderr=file, env=os.environ | self.environment | paths)
        process.log = log
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def worker(self, *options, path=()):
        """Pass it to `joined` before counting on it."""
        return self.start("tensmith", "worker", self.address, "--threads", "1", *options, path=path)


def announced(process, words):
    """The address that the process prints after these words, once it is up."""

    def found():
        assert process.poll() is None, process.log.read_text()
        return re.search(rf"{words}:? +(\w+://[\d.]+:\d+)\W", process.log.read_text())

    return wait_until(found)[1]


def joined(*workers):
    for worker in workers:
        worker.address = announced(worker, "joined as")
    return workers
