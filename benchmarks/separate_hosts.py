"""A scheduler and workers in network namespaces of their own, over TLS, reading from S3.

It needs root, iproute2 and the test extras. Each worker has a /tmp of its own, so no disk is shared
but the one that holds Python. One worker's link is cut in mid-run. Then a table is fitted from
Parquet, by the command and from Python, while one worker is killed and another joins.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd

import delm

HUB = f"delm{os.getpid()}hub"
WORKERS = [f"delm{os.getpid()}w{i}" for i in range(5)]
N_AT_FIRST = 3
SUBNET = "10.213.0"
SCHEDULER = f"tls://{SUBNET}.1:8786"
SECRET = "dummy-secret-5f3a"
ENVIRONMENT = os.environ | {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "FSSPEC_S3_ENDPOINT_URL": f"http://{SUBNET}.1:5000",
    "NO_PROXY": "*",
    "no_proxy": "*",
    "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "10s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "8s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "15s",
}
PYTHON = shlex.quote(sys.executable)
FIT = (
    f"{PYTHON} -m delm fit s3://bucket/data --model mlmo-elm --hidden 30,60 --seed 0 "
    f"--set max_iter=4 --scheduler {SCHEDULER}"
)
PUT = """
import delm, fsspec, dask.dataframe as dd, numpy as np, pandas as pd
fsspec.filesystem("s3").mkdir("bucket")
X = np.random.default_rng(0).standard_normal((200_000, 20), "f4")
delm.write_dataset("s3://bucket/data", X, (X[:, :4] * X[:, 4:8]).argmax(axis=1))
table = pd.DataFrame(X).add_prefix("x")
table = table.assign(shop=np.where(table.x3 > 0, "n", "s"), y=table.x0 * table.x1 + table.x2)
dd.from_pandas(table, 8).to_parquet("s3://bucket/table", write_index=False)
table[:5000].to_parquet("some.parquet")
"""
TABLE_FITS = {
    "The command": f"{PYTHON} -m delm fit s3://bucket/table --target y --model mlmo-elm --seed 0 "
    f"--scheduler {SCHEDULER} --tls tls --log-level info -o table --overwrite",
    "Python": f"{PYTHON} -c "
    + shlex.quote(f"""
import logging, delm, dask.dataframe as dd
from distributed import Client, Security
logging.basicConfig(), logging.getLogger("delm").setLevel("INFO")
files = dict(tls_ca_file="tls/ca.pem", tls_client_cert="tls/cert.pem", tls_client_key="tls/key.pem")
with Client({SCHEDULER!r}, security=Security(require_encryption=True, **files)):
    model = delm.MLMOELMRegressor(random_state=0).fit(dd.read_parquet("s3://bucket/table"), "y")
model.save("table", overwrite=True)
"""),
}


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def build_network(stack):
    for name in (HUB, *WORKERS):
        ip(f"netns add {name}")
        stack.callback(ip, f"netns delete {name}")
        ip(f"-n {name} link set lo up")
    ip(f"-n {HUB} link add bridge up type bridge")
    ip(f"-n {HUB} address add {SUBNET}.1/24 dev bridge")
    for i, name in enumerate(WORKERS):
        ip(f"-n {HUB} link add port{i} up master bridge type veth peer eth0 netns {name}")
        ip(f"-n {name} address add {SUBNET}.{i + 2}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that it cleans up
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        log = stack.enter_context(open(folder / "log", "w"))
        build_network(stack)

        def start(namespace, command):
            process = subprocess.Popen(
                ["ip", "netns", "exec", namespace, "sh", "-c", command],
                env=ENVIRONMENT,
                cwd=folder,
                stdout=log,
                stderr=log,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def succeed(process):
            if process.wait(600):
                sys.exit((folder / "log").read_text()[-4000:])

        succeed(start(HUB, f"{PYTHON} -m delm certificates tls"))
        dask = f"exec {PYTHON} -m dask"
        tls = "--tls-ca-file {0}/ca.pem --tls-cert {0}/cert.pem --tls-key {0}/key.pem"
        tls += " --dashboard-address 127.0.0.1:0"
        start(HUB, f"exec {PYTHON} -m moto.server -H {SUBNET}.1 -p 5000")
        start(HUB, f"{dask} scheduler --host {SCHEDULER} {tls.format('tls')}")

        def start_worker(name):  # `ip netns exec` gives each its own mounts
            own_disk = "mount -t tmpfs none /mnt && cp tls/* /mnt && mount -t tmpfs none /tmp"
            worker = f"{dask} worker {SCHEDULER} --nthreads 1 --no-nanny {tls.format('/mnt')}"
            return start(name, f"{own_disk} && cd /mnt && TMPDIR=/mnt {worker}")

        def count_logged(words):
            return (folder / "log").read_text().count(words)

        def await_log(words, count):
            deadline = time.monotonic() + 120
            while count_logged(words) < count:
                assert time.monotonic() < deadline, (folder / "log").read_text()[-4000:]
                time.sleep(0.1)

        workers = list(map(start_worker, WORKERS[:N_AT_FIRST]))
        await_log("Registered to", N_AT_FIRST)
        succeed(start(HUB, f"{PYTHON} -c {shlex.quote(PUT)}"))

        for name, address in [("TLS", SCHEDULER), ("plain TCP", SCHEDULER.replace("tls", "tcp"))]:
            trusting = "Security(tls_ca_file='tls/ca.pem')"
            code = f"from distributed import *; Client({address!r}, security={trusting}, timeout=3)"
            assert start(HUB, f"{PYTHON} -c {shlex.quote(code)}").wait(60), "a stranger got in"
            print(f"A client with no certificate, over {name}: refused")

        started = time.perf_counter()
        succeed(start(HUB, f"{FIT} --tls tls -o unbroken"))
        print(f"Unbroken: {time.perf_counter() - started:.0f} s")
        started = time.perf_counter()
        job = start(HUB, f"{FIT} --tls tls -o cut --checkpoint checkpoint")
        while not (folder / "checkpoint/progress-0.npz").exists() and job.poll() is None:
            time.sleep(0.05)
        assert job.poll() is None
        ip(f"-n {HUB} link set port1 down")
        succeed(job)
        print(f"With a link cut in the first layer: {time.perf_counter() - started:.0f} s")
        assert np.array_equal(
            delm.load(folder / "cut").output_weights_,
            delm.load(folder / "unbroken").output_weights_,
        )
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert not any(SECRET.encode() in path.read_bytes() for path in files)
        print("The models are the same, bit for bit. No model, checkpoint or log holds the secret.")

        some = pd.read_parquet(folder / "some.parquet")
        changes = zip(TABLE_FITS.items(), workers[::2], WORKERS[N_AT_FIRST:], strict=True)
        for (name, command), victim, newcomer in changes:
            n_surveys, n_joined = count_logged("Surveying"), count_logged("Registered to")
            job = start(HUB, command)
            await_log("Surveying", n_surveys + 1)
            victim.kill()
            start_worker(newcomer)
            await_log("Registered to", n_joined + 1)
            assert job.poll() is None, (folder / "log").read_text()[-4000:]
            succeed(job)
            score = delm.load(folder / "table").score(some, "y")
            assert score > 0.99
            print(f"{name}, from Parquet, with a worker killed and one joining: R² {score:.4f}")


if __name__ == "__main__":
    main()
