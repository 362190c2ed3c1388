#!/usr/bin/env python3
"""Set up .venv beside this file, then run the demo or the checks in it. Needs only Python.

python3 run.py demo
python3 run.py test [PYTEST ARGUMENTS]
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def call(program, *arguments):
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(PROGRAMS / program), *arguments]
    if status := subprocess.call(command, cwd=ROOT, env={**os.environ, "PATH": path}):
        sys.exit(status)


def install(requirement):
    """Skipped while pyproject.toml is as it was at the last install."""
    state = (ROOT / "pyproject.toml").read_bytes() + f"{ROOT} {requirement}".encode()
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(state).hexdigest()[:12]}"
    if not stamp.exists():
        print(f"Installing into {ENVIRONMENT} ...", flush=True)
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        call("python", "-m", "pip", "install", "--quiet", "--editable", requirement)
        stamp.touch()


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("delm needs Python 3.11 or newer.")
    if sys.argv[1:] == ["demo"]:
        install(".")
        call("delm", "demo")
    elif sys.argv[1:2] == ["test"]:
        install(".[test,lint]")
        call("ruff", "check")
        call("ruff", "format", "--check")
        call("mypy")
        call("lint-imports")
        call("pytest", "--numprocesses=auto", "--maxprocesses=4", *sys.argv[2:])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
