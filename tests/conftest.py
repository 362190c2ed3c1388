import os
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from hypothesis import HealthCheck, settings

from delm.cli.options import start_workers
from delm.engine import plan
from delm.engine.passes import Engine
from delm.engine.plan import power_of_two
from delm.fitting import fit
from delm.fitting.reductions import Collect
from delm.fitting.training_data import computed
from delm.training.minibatches import Stepping

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    np.random.seed(0)  # noqa: NPY002 - what random_state=None draws from


@pytest.fixture(scope="session")
def cluster():
    with start_workers(2, 1, None) as cluster:
        yield cluster


@pytest.fixture
def connection(cluster, tmp_path_factory):
    """The options by which a command reaches the cluster."""
    folder, keys = tmp_path_factory.mktemp("tls"), cluster.security
    files = {"ca": keys.tls_ca_file, "cert": keys.tls_client_cert, "key": keys.tls_client_key}
    for name, content in files.items():
        (folder / f"{name}.pem").write_text(content)
    return f"--scheduler {cluster.scheduler_address} --tls {folder}"


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture
def many_tasks(monkeypatch):
    """Cut small data as large data is cut: into several lanes, segments and tiles."""
    monkeypatch.setattr(plan, "_LANE_FLOPS", 1)
    monkeypatch.setattr(plan, "_SEGMENT_FLOPS", 1)
    monkeypatch.setattr(plan, "_TILE_BYTES", 100_000)
    monkeypatch.setattr(plan, "power_of_two", lambda most: power_of_two(min(most, 4)))  # of lanes


@pytest.fixture
def passes(monkeypatch):
    """Every pass, as (the reduction's name, the rows that it read)."""
    made = []
    reduce, running = Engine.reduce, Engine.running
    names = []

    def naming(self, dataset, reduction, *arguments, **options):
        kind = Stepping if isinstance(reduction, Stepping) else type(reduction)
        names.append(kind.__name__.lower().replace("backpropagate", "evaluate"))
        return reduce(self, dataset, reduction, *arguments, **options)

    def recording(self, plan, label):
        made.append((names.pop() if names else "cache", plan.n_rows))
        return running(self, plan, label)

    monkeypatch.setattr(Engine, "reduce", naming)
    monkeypatch.setattr(Engine, "running", recording)
    return made


@pytest.fixture
def real_data():
    def require(folder):
        home = os.environ.get("DELM_DATA")
        if not home or not (Path(home) / folder).is_dir():
            pytest.skip(f"DELM_DATA names no folder with {folder}/")
        return Path(home) / folder

    return require


@pytest.fixture
def s3():
    """A filesystem with an empty "bucket", on a server that listens on loopback."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    filesystem = s3fs.S3FileSystem(key="dummy-key", secret="dummy-secret", endpoint_url=url)
    filesystem.mkdir("bucket")
    yield filesystem
    filesystem.rm("bucket", recursive=True)
    server.stop()


@pytest.fixture
def folds(monkeypatch):
    """The X of every fold that a fit makes, as (training rows, validation rows)."""
    made, survey_and_split = [], fit.survey_and_split

    def recording(job, *arguments):
        data = survey_and_split(job, *arguments)
        for fold in data.folds:
            train = job.engine.reduce(fold.train, Collect(fold.train.n_rows), None).joined()
            made.append((train.X, computed(fold.validation).X))
        return data

    monkeypatch.setattr(fit, "survey_and_split", recording)
    return made
