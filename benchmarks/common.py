"""What the benchmarks share: timing, memory, clusters and a description of the machine."""

import multiprocessing
import os
import platform
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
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


def report_ratio(name, function, floor, repeats, target):
    """Time the two in turn, so that a noisy machine slows both."""
    function()
    times = []
    for _ in range(repeats):
        bare = seconds(floor)
        time.sleep(0.3)  # BLAS threads spin for a moment after a call
        times.append((seconds(function), bare))
    ratios = [own / bare for own, bare in times]
    own, bare = map(statistics.median, zip(*times, strict=True))
    print(
        f"{name:<34} {own:6.2f} s, floor {bare:5.2f} s: {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}; target {target}x)",
        flush=True,
    )


@contextmanager
def two_workers(memory_limit="8GB"):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def peak_memory():
    """This process's highest resident size, in bytes. Linux only."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_fresh_process(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()
