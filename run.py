#!/usr/bin/env python3
"""Set up a virtual environment beside this file, and run one job in it. Needs only Python.

python3 run.py demo
python3 run.py test [PYTEST ARGUMENTS]       # the linters and the tests
python3 run.py docs                          # the manual's site, in build/docs
python3 run.py lowest [PYTEST ARGUMENTS]     # the tests, on the oldest dependencies allowed
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
COMMAND, *ARGUMENTS = sys.argv[1:] or [""]
ENVIRONMENT = ROOT / (f".venv-{COMMAND}" if COMMAND in ("lowest", "docs") else ".venv")
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTEST = ["pytest", "--numprocesses=auto", "--maxprocesses=4", *ARGUMENTS]


def call(program, *arguments):
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(PROGRAMS / program), *arguments]
    # Modules are compiled when they are first imported, and must stay compiled.
    variables = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    if program == "pytest":  # its workers fill the cores, and spinning BLAS threads would slow them
        variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_THREAD_TIMEOUT": "4"}
    if status := subprocess.call(command, cwd=ROOT, env=variables):
        sys.exit(status)


def install(project, *options):
    """Install the project, unless pyproject.toml and Python are as they were at the last time."""
    python = ENVIRONMENT / f"python-{sys.version_info.major}.{sys.version_info.minor}"
    state = (ROOT / "pyproject.toml").read_bytes() + f"{ROOT} {project} {options}".encode()
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(state).hexdigest()[:12]}"
    if not (stamp.exists() and python.exists()):
        print(f"Installing into {ENVIRONMENT} ...", flush=True)
        is_stale = not python.exists()
        venv.create(ENVIRONMENT, clear=is_stale, with_pip=True, symlinks=os.name != "nt")
        python.touch()
        # pip can take ten minutes to find a botocore that suits both s3fs and moto.
        call("python", "-m", "pip", "install", "--quiet", "uv")
        call("python", "-m", "uv", "pip", "install", "--quiet", "-e", project, *options)
        stamp.touch()


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("delm needs Python 3.11 or newer.")
    if COMMAND == "demo":
        install(".")
        call("delm", "demo")
    elif COMMAND == "test":
        # Later wheels have OpenBLAS 0.3.34, whose Haswell kernels crash if forced on AMD's Zen 4.
        install(".[test,lint]", *["numpy<2.5.2"] * ("OPENBLAS_CORETYPE" in os.environ))
        call("ruff", "check")
        call("ruff", "format", "--check")
        call("mypy")
        call("lint-imports")
        call(*PYTEST)
    elif COMMAND == "docs":
        install(".[docs]")
        call("sphinx-build", "--fail-on-warning", "--quiet", "-c", "docs", ".", "build/docs")
    elif COMMAND == "lowest":
        # The oldest that have a wheel for this Python.
        install(
            ".[test]", "--resolution=lowest-direct", "--only-binary=:all:", "--no-binary=dask-elm"
        )
        call(*PYTEST)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
