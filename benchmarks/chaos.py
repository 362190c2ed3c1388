"""Kill, pause and add workers, and kill drivers, at random. Compare with an unbroken run.

    python benchmarks/chaos.py --kills 50

Each job is a `delm` command on a local cluster. After its driver is killed, it is run again.
"""

import argparse
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import numpy as np
from distributed import Client, Status

import delm
from delm.cli import commands
from delm.cli.options import start_workers
from delm.engine import plan
from delm.storage import checkpoints
from delm.training import minibatches

JOBS = {
    "ELM": "fit data --hidden 700 --seed 0",
    "MLMO-ELM": "fit data --model mlmo-elm --hidden 30,60 --seed 0 --set max_iter=2",
    "replicas": "fit data --model mlmo-elm --seed 0 --set max_iter=8",
    "extraction": "transform ELM.unbroken data",
    "save": None,
}
# Drivers are forked from a process that has done the imports, so that kills land in the work.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["__main__", "delm.loading", "delm.storage.datasets"])


def drive(folder, job, output, address, is_ready):
    os.chdir(folder)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    # Cut these short passes into stages, as long ones are.
    plan._SEGMENT_FLOPS, plan._SAVED_STAGE_FLOPS, plan._STAGE_FLOPS_PER_STATE_BYTE = 3e8, 2e9, 0
    plan._LANE_FLOPS_PER_STATE_BYTE, plan._LANE_FLOPS_PER_CHUNK_BYTE = 200, 0
    checkpoints._LEAST_SECONDS = 0.1
    if job == "replicas":  # as many as a far longer run has
        minibatches._MOST_BATCHES_ALONE = 500
    if job == "save":
        model = delm.load("ELM.unbroken")
        is_ready.set()
        for _ in range(5):
            model.save(output, overwrite=True)
        return
    is_ready.set()
    flags = (
        f"-o {output} --overwrite --checkpoint {output}.checkpoint --scheduler {address} --tls ."
    )
    commands(f"{JOBS[job]} {flags} --scratch scratch".split())


def content(job, path):
    """All that the output holds, or None if it does not open."""
    try:
        if job == "extraction":
            X, _ = delm.open_dataset(path)
        else:
            model = delm.load(path)
    except (FileNotFoundError, ValueError):
        return None
    if job == "extraction":
        return X.compute(scheduler="threads")
    arrays = [a for layer in model._network.layers() for a in layer.arrays().values()]
    return np.concatenate(
        [array.ravel() for array in (*arrays, model.output_weights_, model.intercept_)]
    )


def start(job, output, address):
    is_ready = FORKS.Event()
    driver = FORKS.Process(target=drive, args=(os.getcwd(), job, output, address, is_ready))
    driver.start()
    is_ready.wait()
    return driver


def finish(driver):
    driver.join(300)
    if driver.exitcode != 0:
        driver.kill()
        raise AssertionError(f"A run failed:\n{Path('log').read_text()[-3000:]}")


def pause_briefly(dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = False  # or Dask would undo it
    dask_worker.status = Status.paused
    dask_worker.loop.call_later(1, setattr, dask_worker, "status", Status.running)


def disturb(cluster, client, rng):
    """Pause a worker for a second, or add one. Gives which."""
    if rng.random() < 0.25:
        cluster.scale(3)
        return "join"
    client.run(pause_briefly, workers=list(client.nthreads())[:1], on_error="ignore")
    return "pause"


def two_live_workers(cluster, client):
    """Their process ids. Now and then a nanny gives up, and the cluster must replace it."""
    while True:
        with suppress(OSError):  # a worker is still dying
            if len(workers := client.run(os.getpid)) == 2:
                return sorted(workers.values())
        cluster.scale(2)
        time.sleep(0.2)


def run(n_kills, seed=0):
    """Returns how often each job's workers and driver were killed, and the joins and pauses."""
    rng, kills, others = random.Random(seed), Counter(), Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        start_workers(2, 1, None) as cluster,
        Client(cluster) as client,
    ):
        X = np.random.default_rng(0).standard_normal((40_000, 20), np.float32)
        delm.write_dataset("data", X, (X[:, :4] * X[:, 4:8]).argmax(axis=1))
        keys = cluster.security
        for name, key in {
            "ca": keys.tls_ca_file,
            "cert": keys.tls_client_cert,
            "key": keys.tls_client_key,
        }.items():
            Path(f"{name}.pem").write_text(key)
        address, seconds, expected = cluster.scheduler_address, {}, {}
        for job in JOBS:
            driver = start(job, f"{job}.unbroken", address)
            started = time.perf_counter()
            finish(driver)
            seconds[job] = time.perf_counter() - started
            expected[job] = content(job, f"{job}.unbroken")

        for n_runs in range(10 * n_kills):
            job, output = list(JOBS)[n_runs % len(JOBS)], f"out-{n_runs}"
            workers = two_live_workers(cluster, client)
            driver = start(job, output, address)
            victims = ["driver"] * 2 if job == "save" else rng.sample(["worker", "driver"], 2)
            for victim in victims:
                driver.join(rng.uniform(0.05, 0.35) * seconds[job])
                if job != "save" and driver.is_alive():
                    others[disturb(cluster, client, rng)] += 1
                driver.join(rng.uniform(0.05, 0.35) * seconds[job])
                if not driver.is_alive():
                    break
                kills[job, victim] += 1
                with suppress(ProcessLookupError):
                    os.kill(
                        driver.pid if victim == "driver" else rng.choice(workers), signal.SIGKILL
                    )
                if victim == "driver":
                    driver.join()
                    found = content(job, output)
                    assert found is None or np.array_equal(found, expected[job]), "half written"
                    driver = start(job, output, address)
            finish(driver)
            assert np.array_equal(content(job, output), expected[job]), f"{job} ended otherwise"
            assert not [*Path().glob("*.delm-*"), *Path().glob("scratch/*")], "something was left"
            if kills.total() >= n_kills:
                return kills, others
    raise AssertionError("The jobs end too soon to be killed.")


def damage():
    """Run an extraction into a full disk, and from data that has lost or garbled a chunk."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        X = np.random.default_rng(0).standard_normal((200_000, 20), np.float32)
        delm.write_dataset("data", X)
        features = delm.RandomFeatures(50).fit(X).transform(delm.open_dataset("data")[0])
        chunk = Path("data/X/c/2/0")
        whole = chunk.read_bytes()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        faults = {
            "No room to write": lambda: resource.setrlimit(
                resource.RLIMIT_FSIZE, (2**20, limits[1])
            ),
            "A deleted chunk": chunk.unlink,
            "A corrupted chunk": lambda: chunk.write_bytes(whole[:999] + b"?" + whole[1000:]),
        }
        for i, (fault, cause) in enumerate(faults.items()):
            write = partial(delm.write_array, f"out{i}", features, checkpoint=f"checkpoint{i}")
            cause()
            try:
                write()
            except OSError as error:
                failure = error
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert content("extraction", f"out{i}") is None, "it opened as complete"
            chunk.write_bytes(whole)
            write()
            assert np.allclose(content("extraction", f"out{i}"), features.compute(), atol=1e-5)
            print(f"{fault}: stopped with {str(failure)[:50]!r}, and then resumed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    damage()
    counts, others = run(arguments.kills, arguments.seed)
    for (name, killed), count in sorted(counts.items()):
        print(f"{name}: {count} kills of a {killed}")
    print(
        f"With those {counts.total()} kills, {others['join']} joins and {others['pause']} pauses,"
    )
    print("every run ended bit for bit as the unbroken one.")
