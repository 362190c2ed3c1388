"""What the benchmarks share: timing, memory, clusters and a description of the machine."""

import json
import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from scipy.linalg import blas, lapack
from threadpoolctl import threadpool_info


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    kernels = {pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas"}
    return (
        f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, "
        f"NumPy {np.__version__}, BLAS kernel {'/'.join(map(str, kernels))}"
    )


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def report_ratio(name, function, floor, repeats, target, warms_up=True):
    """Time the two in turn, so that a noisy machine slows both."""
    if warms_up:
        function()
    times = []
    for _ in range(repeats):
        bare = seconds(floor)
        time.sleep(0.3)  # BLAS threads spin for a moment after a call
        times.append((seconds(function), bare))
    ratios = [own / bare for own, bare in times]
    own, bare = map(statistics.median, zip(*times, strict=True))
    print(
        f"{name:<34} {own:6.3g} s, floor {bare:5.3g} s: {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}; target {target}x)",
        flush=True,
    )


@contextmanager
def local_workers(n_workers=2, memory_limit="8GB"):
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def peak_memory(pid="self"):
    """A process's highest resident size, in bytes. Linux only."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def in_fresh_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


class Remembered:
    """Calls functions, each in a fresh process. A file lets an interrupted benchmark go on."""

    def __init__(self, path):
        self._path = Path(path)

    def _results(self):
        return json.loads(self._path.read_text()) if self._path.exists() else {}

    def __call__(self, function, *arguments, **options):
        key = " ".join(f"{function.__name__}{arguments} {options or ''}".split())
        if key not in self._results():
            result = in_fresh_process(function, *arguments, **options)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._results() | {key: result}, indent=1))
            print(f"{key}: {result}", file=sys.stderr, flush=True)
        return self._results()[key]


def blas_floor(n_rows, n_inputs, n_units):
    """sgemm, ssyrk and dpotrf on all cores, into memory that is already mapped."""
    rng = np.random.default_rng(0)
    n_parts = -(-n_rows * n_units // 250_000_000)
    X = rng.standard_normal((n_inputs, n_rows // n_parts), np.float32).T
    W = rng.standard_normal((n_units, n_inputs), np.float32).T
    H = np.ones((len(X), n_units), "f4", "F")
    G = np.ones((n_units, n_units), "f4", "F")
    A = np.asfortranarray(np.eye(n_units))  # its own factor, so it needs no resetting

    def floor():
        for _ in range(n_parts):
            blas.sgemm(1, X, W, c=H, overwrite_c=True)
            blas.ssyrk(1, H, c=G, trans=1, overwrite_c=True)
        lapack.dpotrf(A, lower=True, clean=False, overwrite_a=True)

    return floor
