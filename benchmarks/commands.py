"""A sweep of a command beside the same launches from a shell loop, and with two jobs.

python benchmarks/commands.py [--seconds 4]

Each launch imports torch and trains a small MLP on one thread. The sweep has no check, and its
time includes its tables. Two jobs need two idle cores. It takes about 15 times --seconds.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mupcheck.transfer import Command, Resources, sweep_command

WIDTHS, RATES = (48, 64), (2**-9, 2**-8, 2**-7)
SCRIPT = """
import sys, time, torch
width, lr, steps = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=lr)
start = time.perf_counter()
for step in range(steps):
    x = torch.randn(256, 8)
    loss = torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    if step % 100 == 99:
        print("val loss", loss.item())
print(time.perf_counter() - start)
"""


def timed(function):
    """The wall-clock seconds, and the CPU seconds of this process and all below it."""

    def clocks():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)

    before = clocks()
    function()
    return [end - start for start, end in zip(before, clocks(), strict=True)]


def steps_for(seconds):
    """How many steps make a launch last that long, its start-up included."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "train.py", "64", "0.01", "500"], text=True)
    training = float(output.split()[-1])
    startup = time.perf_counter() - start - training
    return max(100, round(500 * (seconds - startup) / training))


def shell_loop(steps):
    loops = f"for w in {' '.join(map(str, WIDTHS))}; do for lr in {' '.join(map(str, RATES))}"
    line = f'{loops}; do "$0" train.py $w $lr {steps} > $w-$lr.log; done; done'
    subprocess.run(["sh", "-c", line, sys.executable], check=True)


def sweep(steps, jobs):
    command = Command(
        [sys.executable, "train.py", "{width}", "{lr}", str(steps)], r"val loss (\S+)"
    )
    options = {"seeds": 1, "extend": 0, "check": False, "figures": (), "progress": False}
    resources = Resources(jobs=jobs, gpus=0)
    sweep_command(command, WIDTHS, RATES, out=f"out-{jobs}", resources=resources, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=4, help="the length of one launch")
    seconds = parser.parse_args().seconds
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(SCRIPT)
        steps = steps_for(seconds)
        loop = timed(lambda: shell_loop(steps))
        one, two = timed(lambda: sweep(steps, 1)), timed(lambda: sweep(steps, 2))
    print(f"{len(WIDTHS) * len(RATES)} launches of {steps} steps; load {os.getloadavg()[0]:.1f}")
    for name, (wall, cpu) in {"shell loop": loop, "one job": one, "two jobs": two}.items():
        print(f"{name:12}{wall:7.1f} s{cpu:7.1f} CPU s")
    print(f"A sweep takes {one[0] / loop[0]:.2f} times the loop's time (target: at most 1.1).")
    print(f"Two jobs are {one[0] / two[0]:.2f} times as fast as one (target: at least 1.7).")


if __name__ == "__main__":
    main()
