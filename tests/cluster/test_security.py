"""Who gets into a cluster, and what is refused. Nothing here leaves 127.0.0.1."""

import asyncio
import os
import shutil
import ssl
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("distributed")

import dask
import yaml
from clusters import Cluster, joined
from distributed import rpc
from manual import ROOT, blocks
from tunable import twin_layers

import tensmith as ts
from tensmith import autotune
from tensmith.autotune.record import Trial, load_from_file
from tensmith.cluster import certificate, security, worker
from tensmith.cluster.membership import Roster
from tensmith.cluster.scheduler import run_scheduler

MANUAL = blocks(ROOT / "docs/cluster.md")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        (cluster.device,) = joined(cluster.worker("--key", "safe"))
        yield cluster


@pytest.fixture
def newcomer(tmp_path, monkeypatch):
    """A user who has no certificate yet. The fixture is the file that it would be in."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "configuration"))
    monkeypatch.setattr(security, "CONNECT_SECONDS", 1)
    return certificate.location()


def works(address):
    with autotune.RPCRunner("safe", address).connect() as device:
        return device.call(len, "four") == 4


def test_the_same_user_gets_in_without_any_setting(cluster):
    assert works(cluster.address.removeprefix("tls://"))
    assert stat.S_IMODE(certificate.location().stat().st_mode) == 0o600


def test_another_user_gets_in_only_with_a_copy_of_the_certificate(cluster, request):
    owners, own = certificate.location(), request.getfixturevalue("newcomer")
    with pytest.raises(ts.ClusterError, match=r"this client has no certificate.*tensmith scheduler"):
        works(cluster.address)
    certificate.find_or_make()
    with pytest.raises(ts.ClusterError, match="certificate does not match"):
        works(cluster.address)
    shutil.copy(owners, own)
    assert works(cluster.address)


def test_neither_scheduler_nor_worker_answers_without_the_certificate(cluster, request):
    def answers(address, *identity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # so only the server can refuse
        if identity:
            context.load_cert_chain(*identity)
        try:
            return bool(asyncio.run(ask(address, context)))
        except OSError:
            return False

    async def ask(address, context):
        async with rpc(address, timeout=10, connection_args={"ssl_context": context}) as server:
            return await server.identity()

    owners = certificate.location()
    request.getfixturevalue("newcomer")
    for address in (cluster.address, cluster.device.address):
        assert answers(address, owners)
        assert not answers(address) and not answers(address, certificate.find_or_make())
        assert not answers(address.replace("tls", "tcp"))


def test_no_module_is_imported_from_a_folder_that_other_users_can_write(cluster):
    with cluster.client() as client:
        paths = [client.run_on_scheduler(lambda: sys.path), *client.run(lambda: sys.path).values()]
    for path in paths:
        (scratch,) = (Path(folder) for folder in path if "dask-scratch-space" in folder)
        own = cluster.folder / scratch.relative_to(cluster.folder).parts[0]
        assert stat.S_IMODE(own.stat().st_mode) == 0o700


def test_plain_tcp_has_to_be_asked_for(tmp_path, caplog):
    certificate.find_or_make()
    with Cluster(tmp_path, "--host", "tcp://127.0.0.1") as plain:
        bare = plain.address.removeprefix("tcp://")
        refused = plain.start("tensmith", "worker", bare, "--key", "safe")
        (worker,) = joined(plain.worker("--key", "safe"))
        with pytest.raises(ts.ClusterError, match="only if its address is given as tcp://"):
            works(bare)
        assert refused.wait(60) == 1 and "tcp://" in refused.log.read_text()
        assert works(plain.address) and works(plain.address) and caplog.text.count("every user of this machine") == 1
        for process in (worker, plain.scheduler):
            process.terminate()
            assert process.wait(60) == 0 and "every user of this machine" in process.log.read_text()
    assert not list(tmp_path.glob("tensmith-*"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_in_dasks_configuration_come_first_and_do_not_hide_the_users_own(cluster, tmp_path):
    (command,) = (block.code for block in MANUAL if block.code.startswith("openssl"))
    (text,) = (block.code.replace("/etc/tensmith", str(tmp_path)) for block in MANUAL if "file" in block.tags)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    (tmp_path / "tls.yaml").write_text(text)
    with Cluster(tmp_path, DASK_CONFIG=str(tmp_path)) as shared:
        joined(shared.worker("--key", "safe"))
        with pytest.raises(ts.ClusterError, match="certificate does not match"):
            works(shared.address)
        with dask.config.set(dask.config.merge(dask.config.config, yaml.safe_load(text))):
            assert works(shared.address) and works(cluster.address)
            (tmp_path / "cert.pem").unlink()
            with pytest.raises(ts.ClusterError, match="certificate files"):
                works(shared.address)


def test_a_port_that_is_taken_is_named(cluster):
    second = cluster.start("tensmith", "scheduler", "--port", cluster.address.rpartition(":")[2])
    assert second.wait(60) == 1 and f"error: cannot listen at {cluster.address}" in second.log.read_text()


def test_schedulers_that_start_at_once_agree_on_one_certificate(newcomer):
    with ThreadPoolExecutor(4) as threads:
        found = set(threads.map(lambda _: certificate.find_or_make().read_bytes(), range(4)))
    assert found == {newcomer.read_bytes()} and list(newcomer.parent.iterdir()) == [newcomer]


def test_a_certificate_that_is_not_the_users_alone_or_is_damaged_is_refused(newcomer, offline, monkeypatch):
    def refused(message):
        with pytest.raises(ts.ClusterError, match=message):
            security.reach("127.0.0.1:1", "client")

    newcomer.write_text("cut short")
    refused("Remove it, or copy it again")
    newcomer.chmod(0o640)
    refused("open to other users")
    monkeypatch.setattr(os, "geteuid", lambda: newcomer.stat().st_uid + 1)
    refused("belongs to another user")
    assert not offline.addresses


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
    asked = SimpleNamespace(addresses=[], answer="tls://127.0.0.1:1")
    certificate.find_or_make()

    async def identity(address, arguments):
        asked.addresses.append(address)
        return {"address": asked.answer}

    monkeypatch.setattr(security, "_identity", identity)
    monkeypatch.setattr(worker, "Worker", lambda *_, **__: pytest.fail("a worker was started"))
    return asked


@pytest.mark.parametrize("role", ["client", "worker"])
@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("tcp://scheduler.invalid:1", "without TLS"),
        ("tcp://0.0.0.0:1", "without TLS"),
        ("tcp://127.0.0.1.invalid:1", "without TLS"),
        ("tcp://127.0.0.1@scheduler.invalid:1", "without TLS"),
        ("ws://127.0.0.1:1", "not an address"),
        ("127.0.0.1:port", "not an address"),
        ("", "not an address"),
    ],
)
def test_beyond_loopback_nothing_is_contacted_without_tls(offline, role, address, message):
    with pytest.raises(ts.ClusterError, match=message):
        security.reach(address, role)
    assert not offline.addresses


def test_an_address_means_tls_unless_it_says_tcp():
    found = list(map(security.scheduler_address, ["localhost", "[::1]:2", "scheduler.invalid", "tcp://127.0.0.2:3"]))
    assert found == ["tls://127.0.0.1:8786", "tls://[::1]:2", "tls://scheduler.invalid:8786", "tcp://127.0.0.2:3"]


def test_a_scheduler_does_not_listen_beyond_loopback_without_tls(monkeypatch):
    monkeypatch.setattr("tensmith.cluster.scheduler.serve", lambda *_: pytest.fail("a scheduler was started"))
    with pytest.raises(ts.ClusterError, match="without TLS"):
        run_scheduler("tcp://0.0.0.0", 0, print)


@pytest.mark.parametrize(
    ("given", "answer"), [("tcp://127.0.0.1:1", "tcp://scheduler.invalid:1"), ("127.0.0.1:1", "tcp://127.0.0.1:2")]
)
def test_a_scheduler_that_also_has_an_open_port_is_refused(offline, given, answer):
    offline.answer = answer
    with pytest.raises(ts.ClusterError, match="without TLS"):
        worker.join(given, "key", False, ts.get_target(), None, print)


def test_a_worker_does_not_listen_beyond_loopback_without_tls(offline):
    with pytest.raises(ts.ClusterError, match=r"this worker .* without TLS"):
        worker.join("tcp://127.0.0.1:1", "key", False, ts.get_target(), "0.0.0.0", print)


def test_an_existing_client_is_held_to_the_same_rule():
    with pytest.raises(ts.ClusterError, match="without TLS"):
        Roster(SimpleNamespace(asynchronous=False, scheduler=SimpleNamespace(address="tcp://scheduler.invalid:1")))


@pytest.mark.parametrize(
    "options", [{"key": "pi"}, {"key": "", "host": "h"}, {"key": "pi", "host": "h", "priority": "high"}]
)
def test_a_runner_that_cannot_work_is_refused(options):
    with pytest.raises(ts.InputError):
        autotune.RPCRunner(**options)
