"""Mutual TLS as the manual sets it up, and what is refused without it. Nothing here leaves 127.0.0.1."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

pytest.importorskip("distributed")

import dask
import yaml
from clusters import Cluster, joined
from manual import ROOT, blocks
from tunable import twin_layers

import tensmith as ts
from tensmith import autotune
from tensmith.autotune.record import Trial, load_from_file
from tensmith.cluster import joining, security
from tensmith.cluster.roster import Roster

MANUAL = blocks(ROOT / "docs/cluster.md")


def certificate(folder):
    """Follows the manual, and gives Dask's configuration."""
    folder.mkdir()
    (command,) = (block.code for block in MANUAL if block.code.startswith("openssl"))
    (text,) = (block.code.replace("/etc/tensmith", str(folder)) for block in MANUAL if "file" in block.tags)
    subprocess.run(command, shell=True, cwd=folder, check=True)
    (folder / "tls.yaml").write_text(text)
    return dask.config.merge(dask.config.config, yaml.safe_load(text))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_only_clients_with_the_certificate_get_in(tmp_path):
    ours, theirs = certificate(tmp_path / "ours"), certificate(tmp_path / "theirs")

    def trusting(file):
        return dask.config.merge(theirs, {"distributed": {"comm": {"tls": {"ca-file": str(tmp_path / file)}}}})

    with Cluster(tmp_path, "--protocol", "tls", DASK_CONFIG=str(tmp_path / "ours")) as cluster:
        joined(cluster.worker("--key", "safe"))
        for address, settings, message in [
            (cluster.address, {}, "this client has no certificate"),
            (cluster.address.replace("tls", "tcp"), {}, "use tls://"),
            (cluster.address, theirs, "certificate"),
            (cluster.address, trusting("ours/cert.pem"), "certificate"),
            (cluster.address, trusting("nothing.pem"), "certificate files"),
        ]:
            with dask.config.set(settings), pytest.raises(ts.ClusterError, match=message):
                autotune.RPCRunner("safe", address).target()
        with dask.config.set(ours), autotune.RPCRunner("safe", cluster.address).connect() as device:
            assert device.call(len, "four") == 4


def test_after_a_lost_scheduler_the_run_stops_and_resumes_from_its_log(tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "log.jsonl"

    def trials():
        return [(x.setting, x.choice, x.error) for x in load_from_file(log) if isinstance(x, Trial)]

    def tune(cluster, progress):
        ts.tune(twin_layers(), 600, log, cluster=cluster.address, key="one", progress=progress)

    with Cluster(tmp_path_factory.mktemp("first")) as cluster:
        (worker,) = joined(cluster.worker("--key", "one"))
        with pytest.raises(ts.ClusterError, match=r"scheduler at .* was lost.*same log"):
            tune(cluster, lambda state: state.trials and cluster.scheduler.kill())
        assert worker.wait(30) == 1 and "has ended" in worker.log.read_text()
    before = trials()

    def interrupt(state):
        if state.trials:
            raise KeyboardInterrupt

    with Cluster(tmp_path_factory.mktemp("second")) as cluster:
        joined(cluster.worker("--key", "one"))
        with pytest.raises(KeyboardInterrupt):
            tune(cluster, interrupt)
    after = trials()
    assert after[: len(before)] == before != [] and len(before) < len(after) == len({x[:2] for x in after})
    assert not any(error for *_, error in after)


@pytest.fixture
def offline(monkeypatch):
    """Stands in for the scheduler's answer, so that no socket is opened."""
    asked = SimpleNamespace(addresses=[], answer="tcp://127.0.0.1:1")

    async def identity(address, arguments):
        asked.addresses.append(address)
        return {"address": asked.answer}

    monkeypatch.setattr(security, "_identity", identity)
    monkeypatch.setattr(joining, "Worker", lambda *_, **__: pytest.fail("a worker was started"))
    return asked


@pytest.mark.parametrize("role", ["client", "worker"])
@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("tcp://scheduler.invalid:1", "without TLS"),
        ("tcp://0.0.0.0:1", "without TLS"),
        ("tcp://127.0.0.1.invalid:1", "without TLS"),
        ("tcp://127.0.0.1@scheduler.invalid:1", "without TLS"),
        ("scheduler.invalid", "no certificate"),
        ("ws://127.0.0.1:1", "not an address"),
        ("127.0.0.1:port", "not an address"),
        ("", "not an address"),
    ],
)
def test_beyond_loopback_nothing_is_contacted_without_tls(offline, role, address, message):
    with pytest.raises(ts.ClusterError, match=message):
        security.reach(address, role)
    assert not offline.addresses


def test_loopback_goes_by_several_names(offline):
    found = [security.reach(address, "client") for address in ("localhost", "[::1]:2", "tcp://127.0.0.2:3")]
    assert found == ["tcp://127.0.0.1:8786", "tcp://[::1]:2", "tcp://127.0.0.2:3"]


def test_an_open_scheduler_is_refused_even_through_loopback(offline):
    offline.answer = "tcp://scheduler.invalid:1"
    with pytest.raises(ts.ClusterError, match="without TLS"):
        joining.join("127.0.0.1:1", "key", False, ts.get_target(), None, print)


def test_a_worker_does_not_listen_beyond_loopback_without_tls(offline):
    with pytest.raises(ts.ClusterError, match=r"this worker .* without TLS"):
        joining.join("127.0.0.1:1", "key", False, ts.get_target(), "0.0.0.0", print)


def test_an_existing_client_is_held_to_the_same_rule():
    with pytest.raises(ts.ClusterError, match="without TLS"):
        Roster(SimpleNamespace(asynchronous=False, scheduler=SimpleNamespace(address="tcp://scheduler.invalid:1")))


@pytest.mark.parametrize(
    "options", [{"key": "pi"}, {"key": "", "host": "h"}, {"key": "pi", "host": "h", "priority": "high"}]
)
def test_a_runner_that_cannot_work_is_refused(options):
    with pytest.raises(ts.InputError):
        autotune.RPCRunner(**options)
