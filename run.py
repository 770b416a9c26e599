"""Run the demo or the tests from a fresh clone, in a virtual environment that this sets up.

python run.py demo
python run.py test [pytest's options]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
JOBS = {"demo": (".", ["-m", "xpnn"]), "test": (".[test]", ["-m", "pytest"])}


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in JOBS:
        sys.exit(__doc__)
    requirement, command = JOBS[arguments[0]]
    if not PYTHON.exists():
        print(f"Setting up {ENVIRONMENT} ...", flush=True)
        venv.create(ENVIRONMENT, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "--editable", requirement]
    return subprocess.call([PYTHON, *install], cwd=ROOT) or subprocess.call(
        [PYTHON, *command, *arguments[1:]], cwd=ROOT
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
