"""Do proxies that are scaled down from a script's target find the target's learning rate?

    python benchmarks/proxies.py --widths 16,32,64 --target-width 256 --powers=-12,-7 \\
        --metric 'val loss ([0-9.]+)' --flops '{6*51200*24*width**2}' -- python train.py ...

It sweeps the command three times: on scaled proxies, on the widest proxy as it stands, and on the
target itself. Each route's loss is the target's at that route's learning rate, interpolated in the
direct sweep. Run again with the same folder, it goes on from the runs that are stored.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from mupcheck.launch.placeholders import fill
from mupcheck.transfer import Command, SweepReport, sweep_command


def integers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=integers, required=True)
    parser.add_argument("--target-width", type=int, required=True)
    parser.add_argument("--powers", type=integers, required=True, help="The first and last, of 2.")
    parser.add_argument("--metric", required=True)
    parser.add_argument("--flops", required=True, help="Of one run, as a placeholder.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("mupcheck-out/proxies-benchmark"))
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def main() -> None:
    given = parse()
    command, (low, high) = Command(given.command, given.metric), given.powers

    def sweep(name: str, widths: list[int], **options: Any) -> SweepReport:
        rates = [2.0**power for power in range(low, high + 1)]
        out = given.out / name
        return sweep_command(command, widths, rates, seeds=given.seeds, out=out, **options)

    routes = {
        "Scaled proxies": sweep("scaled", given.widths, target_width=given.target_width),
        "Unscaled proxy": sweep("unscaled", [max(given.widths)], check=False),
        "Direct sweep": (direct := sweep("direct", [given.target_width], check=False)),
    }
    print(routes["Scaled proxies"], end="\n\n")
    losses = direct.data.groupby("lr")["loss"].mean()
    for name, report in routes.items():
        lr = report.subject.optima[-1].value
        miss = np.log2(lr / direct.subject.optima[-1].value)
        loss = np.interp(np.log2(lr), np.log2(losses.index), losses, np.nan, np.nan)
        flops = sum(float(fill(given.flops, {"width": int(n)})) for n in report.data["width"])
        print(f"{name}: lr {lr:.3g}, {miss:+.2f} octaves, loss {loss:.3f}, {flops:.2e} FLOPs")


if __name__ == "__main__":
    main()
