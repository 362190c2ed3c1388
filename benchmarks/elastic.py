"""Workers that join, lag or double, and what a pass costs the driver and the scheduler.

python benchmarks/elastic.py [join] [slow] [double] [overhead]
"""

import asyncio
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager

import dask
import numpy as np
from common import machine, seconds
from distributed import Client, Scheduler, Status, Worker

import delm
from delm.cli.options import local_cluster
from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine.cache import cached
from delm.engine.passes import Engine, Reduction
from delm.engine.plan import Cost

MODELS = {
    "ELM": delm.ELMClassifier(1500, alpha=1.0, random_state=0, verbose=False),
    "MO-ELMAE": delm.MOELMAutoencoder(
        500, start="random", max_iter=1, tol=0, random_state=0, verbose=False
    ),
}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}
REPEATS = 2


def set_status(status, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = False  # or Dask would undo it
    dask_worker.status = status


class Pair:
    """Two worker processes. The second can be withheld, so that starting it takes no core."""

    def __init__(self, client, data):
        self.client, self.data = client, data
        self.second, self.pid = max(client.run(os.getpid).items())

    def use_second(self, is_used):
        status = Status.running if is_used else Status.paused
        self.client.run(set_status, status, workers=[self.second])

    def fit(self, name, n_workers):
        self.use_second(n_workers == 2)
        time.sleep(0.2)
        return seconds(lambda: MODELS[name].fit(*self.data))

    def products(self, n_workers, count=40):
        def multiply(count):
            A = np.ones((1500, 1500), "f4")
            for _ in range(count):
                A @ (A + 1)

        workers = [self.second] if n_workers == 1 else None
        return seconds(lambda: self.client.run(multiply, count // n_workers, workers=workers))

    @contextmanager
    def slowed(self):
        """Stop the second worker for two thirds of every 30 ms."""
        is_over = threading.Event()

        def throttle():
            while not is_over.wait(0.01):
                os.kill(self.pid, signal.SIGSTOP)
                time.sleep(0.02)
                os.kill(self.pid, signal.SIGCONT)

        (thread := threading.Thread(target=throttle)).start()
        try:
            yield
        finally:
            is_over.set(), thread.join()


def report(name, ratios, target):
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{name}: {statistics.median(ratios):.2f} ({spread}; target {target})", flush=True)


def join(pair):
    """Ideally the first quarter is done alone, and the rest twice as fast."""
    for name in MODELS:
        ratios = []
        for _ in range(REPEATS):
            alone = pair.fit(name, 1)
            threading.Timer(0.2 + alone / 4, pair.use_second, [True]).start()
            ratios.append(pair.fit(name, 1) / (alone * (1 / 4 + 3 / 8)))
        report(f"{name}, joined after a quarter, over the ideal time", ratios, "1.15")


def slow(pair):
    for name in MODELS:
        ratios = []
        for _ in range(REPEATS):
            alone = pair.fit(name, 1)
            unhindered = pair.products(1, 12)
            with pair.slowed():
                speed = unhindered / pair.products(1, 12)
                ratios.append(pair.fit(name, 2) / (alone / (1 + speed)))
        report(
            f"{name}, one worker at {speed:.2f} of its speed, over the ideal time", ratios, "1.15"
        )


def double(pair):
    for name in MODELS:
        ratios = [
            pair.fit(name, 1) / pair.fit(name, 2) / (pair.products(1) / pair.products(2))
            for _ in range(REPEATS)
        ]
        report(f"{name}, gain from two workers over that of bare products", ratios, "0.95")


class Evaluation(Reduction):
    """Has the weights and the state of a small layer, and only claims to do the arithmetic."""

    def __init__(self, row_flops):
        self.weights = np.ones((128, 200), "f4")
        self.row_flops = row_flops

    def cost(self, width, itemsize):
        return Cost(self.weights.nbytes, row_flops=self.row_flops, tile_rows=2**20)

    def start(self):
        return np.zeros_like(self.weights)

    def accumulate(self, state, block):
        state += len(block)

    def merge(self, state, other):
        state += other


def serve(addresses, count):
    """Run a scheduler, or `count` workers of one, in this process."""

    async def forever():
        if count:
            address = addresses.get()
            options = {"nthreads": 1, "memory_limit": 0}
            for _ in range(count):
                await Worker(address, silence_logs=50, **options, **LOOPBACK)
        else:
            addresses.put((await Scheduler(**LOOPBACK)).address)
        await asyncio.Event().wait()

    quiet = {"worker.profile.enabled": False, "admin.system-monitor.interval": "1h"}
    quiet |= {"admin.tick.interval": "1s", "admin.system-monitor.gil.enabled": False}
    dask.config.set({f"distributed.{name}": value for name, value in quiet.items()})
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    asyncio.run(forever())


@contextmanager
def light_workers(count):
    context = multiprocessing.get_context("spawn")
    addresses = context.Queue()
    processes = [context.Process(target=serve, args=(addresses, n)) for n in (0, count)]
    processes[0].start()
    addresses.put(address := addresses.get())
    processes[1].start()
    try:
        with Client(address) as client:
            client.wait_for_workers(count)
            yield client
    finally:
        for process in processes:
            process.kill()


def overhead(repeats=5):
    def spent(client):
        return np.array([time.process_time(), client.run_on_scheduler(time.process_time)])

    rows = rows_in_memory(Block(np.ones((2**21, 1), "u1")))
    counts = [8, 32, 128, 256]
    totals = []
    for count in counts:
        # Long enough to be worth every worker, and short enough to be one task on each.
        evaluation = Evaluation(int(count * max(0.2, 0.008 * count) * 3e10 / rows.n_rows))
        with (
            light_workers(count) as client,
            Engine() as engine,
            cached(engine, rows, 0, None) as kept,
        ):
            for _ in range(2):
                engine.reduce(kept, evaluation, None)
            resting = spent(client)
            time.sleep(5)  # to learn what heartbeats take, which go on whatever the work
            before, started = spent(client), time.perf_counter()
            for _ in range(repeats):
                assert engine.reduce(kept, evaluation, None)[0, 0] == rows.n_rows
            idling = (before - resting) / 5 * (time.perf_counter() - started)
            driver, scheduler = (spent(client) - before - idling) / repeats * 1000
        totals.append(driver + scheduler)
        print(f"{count} workers: driver {driver:.0f} ms, scheduler {scheduler:.0f} ms", flush=True)
    slope, intercept = np.polyfit(counts, totals, 1, w=1 / np.array(totals))
    print(f"An evaluation takes {intercept:.0f} ms + {slope:.1f} ms a worker of their processors.")


def main(names):
    print(machine())
    warnings.simplefilter("ignore")
    X = np.random.default_rng(0).standard_normal((200_000, 100), np.float32)
    if on_pair := [globals()[name] for name in names if name != "overhead"]:
        with tempfile.TemporaryDirectory() as folder, local_cluster(2, threads=1) as client:
            delm.write_dataset(f"{folder}/data", X, (X[:, :5] * X[:, 5:10]).argmax(axis=1))
            pair = Pair(client, delm.open_dataset(f"{folder}/data"))
            pair.fit("ELM", 2)
            for measure in on_pair:
                measure(pair)
    if "overhead" in names:
        overhead()


if __name__ == "__main__":
    main(sys.argv[1:] or ["join", "slow", "double", "overhead"])
