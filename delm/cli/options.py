"""Options that several commands share."""

import functools
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import click

import delm
from delm.data.secrets import without_secrets

Command = Callable[..., Any]

checkpoint = click.option(
    "--checkpoint", metavar="FOLDER", help="Save progress here, so that the same command resumes."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def with_options(command: Command, options: list[Any]) -> Command:
    return functools.reduce(lambda f, option: option(f), reversed(options), command)


def output(command: Command) -> Command:
    command = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")(command)
    return click.option("-o", "--output", required=True, metavar="PATH", help="Where to write.")(
        command
    )


_RESOURCE_OPTIONS = [
    click.option(
        "--log-level",
        type=click.Choice(["info", "warning", "error"], case_sensitive=False),
        help="At info, log each pass and round to standard error.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option("--tls", metavar="FOLDER", help="The scheduler's files from `delm certificates`."),
    click.option(
        "--workers", type=click.IntRange(1), metavar="N", help="Start N worker processes."
    ),
    click.option(
        "--wait-for",
        type=click.IntRange(1),
        metavar="N",
        help="Begin once the scheduler has N workers.",
    ),
    click.option(
        "--worker-timeout", metavar="TIME", help="Give up after this long with no worker."
    ),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Threads per process."),
    click.option("--memory-limit", metavar="SIZE", help="Memory per process, such as 4GB."),
    click.option("--scratch", metavar="PATH", help="A folder for caches too large for memory."),
    click.option("--device", metavar="NAME", help="Compute on this PyTorch device, such as cuda."),
]


def resources(command: Command) -> Command:
    """Add the resource options. The command gets `running`, to enter once its input is checked."""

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
        **arguments: Any,
    ) -> Any:
        if scheduler and workers:
            raise click.UsageError("Give --scheduler or --workers, not both.")
        if (tls or wait_for) and not scheduler:
            raise click.UsageError(f"{'--tls' if tls else '--wait-for'} goes with --scheduler.")
        if log_level:
            click.get_current_context().with_resource(_logging_to_stderr(log_level))
        running: AbstractContextManager[Any] = nullcontext()
        if scheduler:
            running = _connection(scheduler, tls, wait_for)
        elif workers:
            running = local_cluster(workers, threads, memory_limit, device)
        with delm.config(
            memory_limit=memory_limit,
            threads=threads,
            scratch=scratch,
            device=device,
            worker_timeout=worker_timeout,
        ):
            return command(running=running, **arguments)

    return with_options(with_resources, _RESOURCE_OPTIONS)


@contextmanager
def _connection(
    scheduler: Any, tls: str | None = None, n_workers: int | None = None
) -> Iterator[Any]:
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
        serve(client)  # files are converted on this machine, whose disk the workers may lack
        if n_workers:
            Workers(client).wait(count=n_workers)
        yield client


@contextmanager
def local_cluster(
    n_workers: int,
    threads: int | None = None,
    memory_limit: str | None = None,
    device: str | None = None,
) -> Iterator[Any]:
    with (
        start_workers(n_workers, threads, memory_limit, device) as cluster,
        _connection(cluster) as client,
    ):
        yield client


def start_workers(
    n_workers: int, threads: int | None, memory_limit: str | None, device: str | None = None
) -> Any:
    """Start worker processes that listen on loopback, and only to those who have their keys.

    With "cuda", they take GPUs in turn.
    """
    import dask
    from dask.system import CPU_COUNT
    from distributed import LocalCluster, Security
    from distributed.system import MEMORY_LIMIT

    # Dask would give up for good on a worker that takes over 15 s to restart on a busy machine.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "1 hour"})
    # The pages that Dask serves ask for no credentials, and show tasks and logs.
    dask.config.set({f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")})
    cards = _visible_cards() if device == "cuda" else []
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
        variables = {"CUDA_VISIBLE_DEVICES": cards[i % len(cards)]} if cards else {}
        options = cluster.new_spec["options"] | {"env": variables}
        cluster.worker_spec[i] = cluster.new_spec | {"options": options}
    cluster.scale(n_workers)
    cluster.wait_for_workers(n_workers)
    return cluster


def _visible_cards() -> list[str]:
    from delm.maths.torch_device import count_cards

    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else list(map(str, range(count_cards()))))[: count_cards()]


def note(message: str) -> None:
    click.echo(without_secrets(message), err=True)


def report(as_json: bool, facts: dict[str, Any], message: str) -> None:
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
    """Show delm's own records. A handler on the root logger would show all of Dask's too."""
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
