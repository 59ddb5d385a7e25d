"""What `watch` adds to a training step, between samples and in one, as ratios of CPU time.

python -m benchmarks.watching [--rounds 60]
python -m benchmarks.watching --long 1000000    # resume and judge runs of so many steps, in 9 GB
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from mupcheck.coord_check import judge, read_table, watch
from mupcheck.models import gpt, llama
from mupcheck.parametrization import Parametrization

WIDTH = 128
NEVER = 10**9


def seconds(function, repeats):
    function()
    start = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - start) / repeats


def in_turns(function, model, optimizers, every, rounds, repeats):
    """Its time without and with watching, in pairs that both see the same machine."""
    for _ in range(rounds):
        plain = seconds(function, repeats)
        with (
            tempfile.TemporaryDirectory() as folder,
            watch(model, optimizers, folder, width=WIDTH, every=every, step=1000),
        ):
            yield plain, seconds(function, repeats)


def median(values):
    error = 1.25 * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.median(values):.3f} +- {error:.3f}"


def measure(optimizer_count, rounds):
    model, tokens = gpt.build(WIDTH), torch.randint(256, (4, 33))
    parameters = list(model.parameters())
    optimizers = [torch.optim.AdamW(parameters[i::optimizer_count]) for i in range(optimizer_count)]

    def update():
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def step():
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        update()

    between = list(in_turns(step, model, optimizers, NEVER, rounds, 3))
    sampled = list(in_turns(step, model, optimizers, 1, 5, 2))
    # All that runs between samples hangs on the optimizers, and shows best when they are idle.
    idle = list(in_turns(update, model, optimizers, NEVER, 10, 100))
    whole = statistics.median(plain for plain, _ in between)
    print(f"{optimizer_count} optimizer(s), {1000 * whole:.0f} ms a step")
    print("  between samples:", median([watched / plain for plain, watched in between]))
    print("  its hooks alone:", median([1 + (watched - plain) / whole for plain, watched in idle]))
    print("  a sampled step: ", median([watched / plain for plain, watched in sampled]))


def long_runs(folder, steps):
    """Three widths of a 32-layer Llama. Each later sample is a copy of the fourth."""
    mup = Parametrization(lambda width: llama.build(width, depth=32, head_dim=8), 16)

    def job(width, count, **options):
        tokens = torch.randint(256, (4, 9), generator=torch.Generator().manual_seed(0))
        with watch(model, optimizer, folder, width=width, **options):
            for _ in range(count):
                logits = model(tokens[:, :-1]).flatten(0, 1)
                F.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()

    for width in (16, 32, 64):
        optimizer = mup.optimizer(model := mup.model(width), "adamw", lr=1e-3)
        job(width, 4)
        table, start = folder / f"width{width}_seed0" / "data.csv", b"%d,0,4," % width
        sample = b"".join(
            row for row in table.read_bytes().splitlines(True) if row.startswith(start)
        )
        with table.open("ab") as file:
            for t in range(101, steps, 100):
                file.write(sample.replace(start, b"%d,0,%d," % (width, t)))
        began = time.process_time()
        job(width, 1, step=steps)
        print(
            f"{table.stat().st_size / 1e9:.2f} GB, resumed in {time.process_time() - began:.1f} s"
        )
    began = time.process_time()
    report = judge(read_table(folder))
    print(f"{report.headline}, to step {report.data['t'].max()}")
    print(f"read and judged in {time.process_time() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--long", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    if arguments.long:
        with tempfile.TemporaryDirectory() as temporary:
            long_runs(Path(temporary), arguments.long)
    else:
        measure(1, arguments.rounds)
        measure(2, arguments.rounds)
