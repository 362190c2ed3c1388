#!/usr/bin/env python3
"""Set up .venv beside this file, then run the demo or the checks in it. Needs only Python.

python3 run.py demo
python3 run.py test [PYTEST ARGUMENTS]       # the linters and the tests
python3 run.py lowest [PYTEST ARGUMENTS]     # the tests, on the oldest dependencies allowed
"""

import hashlib
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
COMMAND, *ARGUMENTS = sys.argv[1:] or [""]
ENVIRONMENT = ROOT / (".venv-lowest" if COMMAND == "lowest" else ".venv")
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTEST = ["pytest", "--numprocesses=auto", "--maxprocesses=4", *ARGUMENTS]


def call(program, *arguments):
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(PROGRAMS / program), *arguments]
    # Modules are compiled when they are first imported, and must stay compiled.
    variables = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    if status := subprocess.call(command, cwd=ROOT, env=variables):
        sys.exit(status)


def install(project, *pins):
    """Skipped while pyproject.toml and Python are as they were at the last install."""
    python = ENVIRONMENT / f"python-{sys.version_info.major}.{sys.version_info.minor}"
    state = (ROOT / "pyproject.toml").read_bytes() + f"{ROOT} {project}".encode()
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(state).hexdigest()[:12]}"
    if not (stamp.exists() and python.exists()):
        print(f"Installing into {ENVIRONMENT} ...", flush=True)
        is_stale = not python.exists()
        venv.create(ENVIRONMENT, clear=is_stale, with_pip=True, symlinks=os.name != "nt")
        python.touch()
        call("python", "-m", "pip", "install", "--quiet", "--no-compile", "-e", project, *pins)
        stamp.touch()


def lowest_versions():
    bounds = re.findall(r'"([\w-]+)(?:\[.*?\])?>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    return [f"{name}=={version}" for name, version in bounds if name != "hatchling"]


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("delm needs Python 3.11 or newer.")
    if COMMAND == "demo":
        install(".")
        call("delm", "demo")
    elif COMMAND == "test":
        install(".[test,lint]")
        call("ruff", "check")
        call("ruff", "format", "--check")
        call("mypy")
        call("lint-imports")
        call(*PYTEST)
    elif COMMAND == "lowest":
        install(".[test]", *lowest_versions())
        call(*PYTEST)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
