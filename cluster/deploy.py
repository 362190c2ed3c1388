"""Where a job's workers come from. The jobs beside this file share its options."""

import argparse
import os
import sys
from contextlib import ExitStack, contextmanager

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security, SSHCluster
from distributed.system import MEMORY_LIMIT

import delm

ROLES = ("client", "scheduler", "worker")


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    group = parser.add_argument_group("workers (by default, processes on this machine)")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--scheduler", help="the address of a running Dask scheduler")
    where.add_argument("--batch", choices=["slurm", "pbs"], help="ask this system for workers")
    where.add_argument("--ssh", nargs="+", metavar="HOST", help="the first also runs the scheduler")
    group.add_argument("--ssh-config", metavar="FILE", help="in place of ~/.ssh/config")
    group.add_argument("--listen", metavar="ADDRESS", help="of the SSH scheduler; by default, all")
    group.add_argument("--tls", metavar="FOLDER", help="from `delm certificates`, on every host")
    group.add_argument("--workers", type=int, default=2, help="how many to start or ask for")
    group.add_argument("--wait-for", type=int, help="begin with this many; by default, with all")
    group.add_argument("--cores", type=int, default=1, help="for each batch or SSH worker")
    group.add_argument("--memory", default="4GB", help="for each batch or SSH worker")
    group.add_argument("--gpus", action="store_true", help="give each worker a GPU of its own")
    group.add_argument("--queue", help="the batch queue or partition")
    group.add_argument("--walltime", default="04:00:00", help="for each batch worker")
    group.add_argument("--interface", help="the network interface of batch jobs, such as ib0")
    group.add_argument("--render", action="store_true", help="print the batch script, and stop")
    parser.add_argument("--scratch", help="a shared folder for caches too large for memory")
    parser.add_argument("--checkpoint", help="a folder or URL that lets the same command resume")
    return parser


def security(folder):
    folder = os.path.abspath(folder)
    files = {f"tls_{r}_{kind}": f"{folder}/{kind}.pem" for r in ROLES for kind in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=f"{folder}/ca.pem", **files)


def one_gpu(arguments):
    if arguments.batch == "slurm":
        return {"job_extra_directives": ["--gres=gpu:1"]}
    from dask.utils import parse_bytes
    from dask_jobqueue.pbs import pbs_format_bytes_ceil

    # PBS refuses a resource of the node that stands outside the select statement.
    memory = pbs_format_bytes_ceil(parse_bytes(arguments.memory))
    return {"resource_spec": f"select=1:ncpus={arguments.cores}:mem={memory}:ngpus=1"}


def batch_cluster(arguments):
    import dask_jobqueue

    kind = {"slurm": dask_jobqueue.SLURMCluster, "pbs": dask_jobqueue.PBSCluster}[arguments.batch]
    return kind(
        cores=arguments.cores,
        processes=1,
        memory=arguments.memory,
        queue=arguments.queue,
        walltime=arguments.walltime,
        interface=arguments.interface,
        **(one_gpu(arguments) if arguments.gpus else {}),
        security=security(arguments.tls),
        protocol="tls://",
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
    )


def ssh_cluster(arguments):
    # The hosts get Dask's configuration from this process, and the files' paths with it.
    folder = os.path.abspath(arguments.tls)
    files = {f"{role}.{kind}": f"{folder}/{kind}.pem" for role in ROLES for kind in ("cert", "key")}
    files["ca-file"] = f"{folder}/ca.pem"
    # Key by key, since a dictionary would replace all of Dask's other settings for connections.
    dask.config.set({f"distributed.comm.tls.{key}": path for key, path in files.items()})
    dask.config.set({"distributed.comm.require-encryption": True})
    private = {"protocol": "tls", "dashboard_address": "127.0.0.1:0"}
    return SSHCluster(
        [arguments.ssh[0], *arguments.ssh],
        connect_options={"config": [arguments.ssh_config]} if arguments.ssh_config else {},
        scheduler_options={"host": arguments.listen, "port": 0, **private},
        worker_options={"nthreads": arguments.cores, "memory_limit": arguments.memory, **private},
        remote_python=sys.executable,
    )


def local_cluster(count, gpus):
    # Dask would give up for good on a worker that takes over 15 s to restart on a busy machine.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "1 hour"})
    cluster = LocalCluster(
        n_workers=0,
        threads_per_worker=max(1, CPU_COUNT // count),
        memory_limit=MEMORY_LIMIT // count,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    for i in range(count):
        variables = {"CUDA_VISIBLE_DEVICES": cards[i % len(cards)]} if gpus else {}
        options = cluster.new_spec["options"] | {"env": variables}
        cluster.worker_spec[i] = cluster.new_spec | {"options": options}
    cluster.scale(count)
    return cluster


@contextmanager
def workers(arguments):
    """Inside the block, delm's work goes to them."""
    if (arguments.batch or arguments.ssh) and not arguments.tls:
        sys.exit("Anyone who reaches a scheduler can run code on it. Pass --tls: see the README.")
    with ExitStack() as stack:
        count = len(arguments.ssh or ()) or arguments.workers
        if arguments.batch:
            cluster = stack.enter_context(batch_cluster(arguments))
            if arguments.render:
                print(cluster.job_script())
                sys.exit()
            cluster.adapt(minimum=count, maximum=count)  # which replaces the jobs that end
        elif arguments.ssh:
            cluster = stack.enter_context(ssh_cluster(arguments))
        else:
            cluster = arguments.scheduler or stack.enter_context(
                local_cluster(count, arguments.gpus)
            )
        is_remote = arguments.scheduler or arguments.batch or arguments.ssh
        tls = security(arguments.tls) if is_remote and arguments.tls else None
        client = stack.enter_context(Client(cluster, security=tls))
        client.wait_for_workers(arguments.wait_for or count)
        with delm.config(scratch=arguments.scratch, device="cuda" if arguments.gpus else None):
            yield client
