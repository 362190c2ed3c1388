"""Options and helpers that several commands share, including starting or joining a cluster."""

import functools
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import click

import delm
from delm.data.secrets import without_secrets
from delm.input_types import Json

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

Command = Callable[..., object]

checkpoint = click.option(
    "--checkpoint", metavar="FOLDER", help="Save progress; rerun the command to resume."
)
column = functools.partial(click.option, metavar="COLUMN")
keep = column("--keep", multiple=True, help="Copy this column, such as an id, to the output.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def with_options(command: Command, options: list[Any]) -> Command:
    return functools.reduce(lambda f, option: option(f), reversed(options), command)


def output(command: Command) -> Command:
    path = click.option("-o", "--output", required=True, metavar="PATH", help="The path to write.")
    return path(overwrite(command))


_RESOURCE_OPTIONS = [
    click.option(
        "--log-level",
        type=click.Choice(["info", "warning", "error"], case_sensitive=False),
        help="Log to standard error. 'info' shows each pass over the data and training round.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's cluster."),
    click.option("--tls", metavar="FOLDER", help="Connect with keys from `delm certificates`."),
    click.option(
        "--workers", type=click.IntRange(1), metavar="N", help="Run on N local worker processes."
    ),
    click.option(
        "--wait-for",
        type=click.IntRange(1),
        metavar="N",
        help="Wait until --scheduler has N workers before starting.",
    ),
    click.option(
        "--worker-timeout", metavar="TIME", help="Fail after TIME with no worker, e.g. 10min."
    ),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Threads per process."),
    click.option("--memory-limit", metavar="SIZE", help="Memory per process, such as 4GB."),
    click.option("--scratch", metavar="PATH", help="Folder for caches too large for memory."),
    click.option("--device", metavar="NAME", help="Compute on this PyTorch device, such as cuda."),
]


def resources(command: Command) -> Command:
    """Add the options for clusters, threads and memory to a command.

    The command receives `cluster`, a context manager to enter once its input has been checked.
    """

    @functools.wraps(command)
    def with_resources(
        scheduler: str | None,
        tls: str | None,
        workers: int | None,
        wait_for: int | None,
        worker_timeout: str | None,
        threads: int | None,
        memory_limit: str | None,
        scratch: str | None,
        device: str | None,
        log_level: str | None,
        **arguments: object,
    ) -> object:
        if scheduler and workers:
            raise click.UsageError("Give --scheduler or --workers, not both.")
        if (tls or wait_for) and not scheduler:
            raise click.UsageError(f"{'--tls' if tls else '--wait-for'} goes with --scheduler.")
        if log_level:
            click.get_current_context().with_resource(_logging_to_stderr(log_level))
        cluster: AbstractContextManager[object] = nullcontext()
        if scheduler:
            cluster = _connection(scheduler, tls, wait_for)
        elif workers:
            cluster = local_cluster(workers, threads, memory_limit, device)
        with delm.config(
            memory_limit=memory_limit,
            threads=threads,
            scratch=scratch,
            device=device,
            worker_timeout=worker_timeout,
        ):
            return command(cluster=cluster, **arguments)

    return with_options(with_resources, _RESOURCE_OPTIONS)


@contextmanager
def _connection(
    scheduler: "str | LocalCluster", tls: str | None = None, n_workers: int | None = None
) -> Iterator["Client"]:
    from distributed import Client, Security

    from delm.data.relay import serve
    from delm.engine.workers import Workers

    security = tls and Security(
        require_encryption=True,
        tls_ca_file=f"{tls}/ca.pem",
        tls_client_cert=f"{tls}/cert.pem",
        tls_client_key=f"{tls}/key.pem",
    )
    with Client(scheduler, security=security) as client:
        serve(client)  # relay converted files, since workers may not see this disk
        if n_workers:
            Workers(client).wait(count=n_workers)
        yield client


@contextmanager
def local_cluster(
    n_workers: int,
    threads: int | None = None,
    memory_limit: str | None = None,
    device: str | None = None,
) -> Iterator["Client"]:
    with (
        start_workers(n_workers, threads, memory_limit, device) as cluster,
        _connection(cluster) as client,
    ):
        yield client


def start_workers(
    n_workers: int, threads: int | None, memory_limit: str | None, device: str | None = None
) -> "LocalCluster":
    """Start a local cluster that listens only on loopback, and requires temporary TLS keys.

    If `device` is "cuda", the visible GPUs are assigned to the workers round-robin.
    """
    import dask
    from dask.system import CPU_COUNT
    from distributed import LocalCluster, Security
    from distributed.system import MEMORY_LIMIT

    # Dask would give up for good on a worker that takes over 15 s to restart on a busy machine.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "1 hour"})
    # Turn off Dask's web pages, which show tasks and logs without authentication.
    dask.config.set({f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")})
    gpus = _visible_gpus() if device == "cuda" else []
    cluster = LocalCluster(
        n_workers=0,
        threads_per_worker=threads or max(1, CPU_COUNT // n_workers),
        memory_limit=memory_limit or MEMORY_LIMIT // n_workers,
        host="127.0.0.1",
        security=Security.temporary(),  # since every user of the machine can reach loopback
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,  # a task's error reaches the user once, as an exception
    )
    for i in range(n_workers):
        variables = {"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}
        options = cluster.new_spec["options"] | {"env": variables}
        cluster.worker_spec[i] = cluster.new_spec | {"options": options}
    cluster.scale(n_workers)
    cluster.wait_for_workers(n_workers)
    return cluster


def _visible_gpus() -> list[str]:
    from delm.maths.torch_device import count_gpus

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else list(map(str, range(count_gpus()))))[: count_gpus()]


def note(message: str) -> None:
    """Print a message to standard error, with any credentials removed."""
    click.echo(without_secrets(message), err=True)


def report(as_json: bool, facts: Json, message: str) -> None:
    """Print `facts` as JSON to standard output, or else `message` to standard error."""
    if as_json:
        click.echo(json.dumps(facts))
    else:
        note(message)


def load_predictor(path: str) -> Any:
    model = delm.load(path)
    if not hasattr(model, "predict"):
        raise ValueError(
            f"{path} is a {type(model).__name__}, which only extracts features. Use delm transform."
        )
    return model


@contextmanager
def _logging_to_stderr(level: str) -> Iterator[None]:
    """Print delm's log records. A handler on the root logger would print Dask's too."""
    log, handler = logging.getLogger("delm"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    earlier = log.level
    log.setLevel(level.upper())
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(earlier)
