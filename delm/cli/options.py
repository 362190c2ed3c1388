"""Options that several commands share."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import click

import delm

Command = Callable[..., Any]

features = click.option(
    "--x", metavar="NAME", default="X", show_default=True, help="The array of features in DATA."
)
target = click.option(
    "--target", metavar="NAME", default="y", show_default=True, help="The array of targets in DATA."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")


def output(command: Command) -> Command:
    command = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")(command)
    return click.option("-o", "--output", required=True, metavar="PATH", help="Where to write.")(
        command
    )


_RESOURCE_OPTIONS = [
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option(
        "--workers", type=click.IntRange(1), metavar="N", help="Start N worker processes."
    ),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="Threads per process."),
    click.option("--memory-limit", metavar="SIZE", help="Memory per process, such as 4GB."),
    click.option("--scratch", metavar="PATH", help="A folder for caches too large for memory."),
]


def resources(command: Command) -> Command:
    """Add the resource options. The command gets `running`, to enter once its input is checked."""

    @functools.wraps(command)
    def with_resources(
        scheduler: str | None,
        workers: int | None,
        threads: int | None,
        memory_limit: str | None,
        scratch: str | None,
        **arguments: Any,
    ) -> Any:
        if scheduler and workers:
            raise click.UsageError("Give --scheduler or --workers, not both.")
        running: AbstractContextManager[Any] = nullcontext()
        if scheduler:
            running = _connection(scheduler)
        elif workers:
            running = local_cluster(workers, threads, memory_limit)
        with delm.config(memory_limit=memory_limit, threads=threads, scratch=scratch):
            return command(running=running, **arguments)

    return functools.reduce(
        lambda f, option: option(f), reversed(_RESOURCE_OPTIONS), with_resources
    )


@contextmanager
def _connection(scheduler: Any) -> Iterator[Any]:
    from distributed import Client

    with Client(scheduler) as client:
        yield client


@contextmanager
def local_cluster(
    n_workers: int, threads: int | None = None, memory_limit: str | None = None
) -> Iterator[Any]:
    with start_workers(n_workers, threads, memory_limit) as cluster, _connection(cluster) as client:
        yield client


def start_workers(n_workers: int, threads: int | None, memory_limit: str | None) -> Any:
    """Worker processes that listen on loopback only."""
    from dask.system import CPU_COUNT
    from distributed import LocalCluster
    from distributed.system import MEMORY_LIMIT

    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=threads or max(1, CPU_COUNT // n_workers),
        memory_limit=memory_limit or MEMORY_LIMIT // n_workers,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,  # a task's error reaches the user once, as an exception
    )


def note(message: str) -> None:
    click.echo(message, err=True)
