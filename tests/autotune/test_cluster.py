"""The sweep on real Ray clusters, which listen on loopback only. Their GPUs are simulated."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import tkernels
from autotune import log
from tests.autotune.benches import FLAT, SimulatedBench, hang_and_tell, shapes_file, wait_for
from tests.tuning.simulated import FAVOURITE
from tkernels.tuning import catalog, store
from tkernels.tuning.space import spell

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.thorough

CANDIDATES = [spell(each) for each in catalog.spaces()["elementwise_flat"].candidates()]
PATIENT = ("--timeout", 120)


@pytest.fixture(autouse=True)
def _rays_own_files(monkeypatch):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a short socket path
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("HOME", folder)
        yield


@pytest.fixture
def cluster(monkeypatch):
    """A head with no GPU. `cluster.add_gpu(model)` adds a node."""
    from ray.cluster_utils import Cluster

    from autotune.cluster import keeping_to_this_machine

    def add_gpu(model):
        with mock.patch.dict(os.environ, SIMULATED_GPU=model):
            return started.add_node(num_gpus=1, resources={"TPU": 0})

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # for the benches
    with keeping_to_this_machine():
        started = Cluster(shutdown_at_exit=False)
        try:
            started.add_node(num_cpus=0, num_gpus=0, resources={"TPU": 0}, include_dashboard=False)
            assert started.address.startswith("127.0.0.1:")
            started.add_gpu = add_gpu
            yield started
        finally:
            started.shutdown()


class NodeBench(SimulatedBench):
    """Takes its node's GPU, which Ray must have set aside for it."""

    gpus = 1

    @contextlib.contextmanager
    def device(self):
        assert os.environ["CUDA_VISIBLE_DEVICES"].isdecimal()
        assert "working_dir" in tkernels.__file__, "this is not the code that the driver sent"
        named = dataclasses.replace(self, name=os.environ["SIMULATED_GPU"])
        with SimulatedBench.device(named) as device:
            yield device


def kill_the_task_once(marker):
    with contextlib.suppress(FileExistsError):
        marker.touch(exist_ok=False)
        os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
        signal.pause()


def screened_on(autotune, gpu):
    records = [each for each in autotune.records(log.SCREEN) if each.subject.gpu == gpu]
    return sorted(spell(each.config) for record in records for each in record.outcomes)


def test_models_are_kept_apart_and_a_dead_workers_task_is_resumed(autotune, cluster, tmp_path):
    options = "--ray", cluster.address, "--shapes", shapes_file(tmp_path / "shapes.json", 64)
    assert autotune("sweep", *options) == 1
    assert "the Ray cluster has no GPU" in autotune.err

    for model in ("GPU A", "GPU B"):
        cluster.add_gpu(model)
    marker = tmp_path / "killed"
    bench = NodeBench(faults={CANDIDATES[5]: functools.partial(kill_the_task_once, marker)})
    assert autotune("sweep", *options, *PATIENT, bench=bench) == 0
    assert marker.exists()
    assert "2 of 2 cases are done" in autotune.out
    assert autotune("export") == 0
    for model in ("GPU A", "GPU B"):
        assert screened_on(autotune, model) == sorted(CANDIDATES)
        assert [(each.gpu, each.config) for each in store.shipped(model)] == [(model, FAVOURITE)]


def test_losing_a_models_last_node_ends_its_cases_and_keeps_its_results(
    autotune, cluster, tmp_path
):
    node, told = cluster.add_gpu("GPU A"), tmp_path / "worker"
    options = "--ray", cluster.address, "--shapes", shapes_file(tmp_path / "shapes.json", 64)
    bench = NodeBench(faults={CANDIDATES[5]: functools.partial(hang_and_tell, told)})

    def pull_the_plug():
        wait_for(lambda: told.exists() or ended)
        node.kill_all_processes(check_alive=False, allow_graceful=False)

    ended = False
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pull_the_plug)
        try:
            assert autotune("sweep", *options, *PATIENT, bench=bench) == 1
        finally:
            ended = True
    assert "FAILED: no node with this GPU is left" in autotune.out
    assert screened_on(autotune, "GPU A") == sorted(CANDIDATES[:5])


@pytest.mark.parametrize("command", ["sweep", "verify"])
@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "auto"])
def test_ray_client_is_refused_before_connecting(autotune, monkeypatch, capsys, command, address):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001" if address == "auto" else "")
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("it tried to connect"))
    with pytest.raises(SystemExit, match="2"):
        autotune(command, "--ray", address)
    assert "ray://127.0.0.1:10001 is a Ray Client address" in capsys.readouterr().err
    assert not autotune.results.exists()


def test_with_no_address_a_cluster_is_started_and_stopped(autotune):
    assert autotune("sweep", *FLAT, *PATIENT, "--interpret", "--ray") == 0
    assert screened_on(autotune, "interpreter") == sorted(CANDIDATES)
    assert not ray.is_initialized()
