"""Times the `cgraph` command as a new process, beside Python alone and Python loading NumPy or PyTorch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = Path(__file__).resolve().parents[1] / "examples" / "keyword.cgraph"
COMMANDS = {
    "cgraph --help": ["-m", "cgraph", "--help"],
    "cgraph check": ["-m", "cgraph", "check", PROGRAM],
    "cgraph dump": ["-m", "cgraph", "dump", PROGRAM],
    "python": ["-c", "pass"],
    "import numpy": ["-c", "import numpy"],
    "import torch": ["-c", "import torch"],
}
RUNS = 11


def seconds(arguments, environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        # The first round compiles the bytecode, as installing does.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        rounds = [[seconds(each, environment) for each in COMMANDS.values()] for _ in range(1 + RUNS)]
    for name, times in zip(COMMANDS, zip(*rounds[1:])):
        print(f"{name:<16}{statistics.median(times):.2f} s")


if __name__ == "__main__":
    main()
