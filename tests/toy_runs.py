"""Commands around toy_script.py, and what its journal says of them."""

import contextlib
import json
import math
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

TOY = str(Path(__file__).with_name("toy_script.py"))
METRIC = "val loss ([0-9.]+)"


def toy(journal, *options, width="{width}", lr="{lr}"):
    return [sys.executable, TOY, width, lr, f"journal={journal}", *options]


def loss_at(width, lr, seed=0):
    return 2 + 8 / width + 0.05 * (math.log2(lr) + 8) ** 2 + 0.001 * seed


def starts(journal):
    """How often the script was started, by width and learning rate."""
    words = [entry.name.split() for entry in journal.glob("* *")]
    return Counter((int(width), float(lr)) for width, lr, *_ in words)


def entries(journal):
    return [json.loads(entry.read_text()) for entry in sorted(journal.glob("* *"))]


def pids(journal):
    return [int(entry.name.split()[-1]) for entry in journal.glob("* *")]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


@contextlib.contextmanager
def mupcheck_process(*arguments):
    with subprocess.Popen([sys.executable, "-m", "mupcheck.cli", *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()
