"""Do the fits reproduce published laws, and do forecasts hold on runs that were held out?

    python benchmarks/forecast.py FOLDER [published] [held-out] [curves] [known-laws] [speed]

FOLDER holds public tables, which are their authors' work and no part of this project:

    chinchilla_epoch.csv   epoch-research/analyzing-chinchilla, data/svg_extracted_data.csv
    overtraining.csv       mlfoundations/scaling (MIT), a row for each of exp_data/models/*.json:
                           dataset, model, params, tokens, tokens_per_param, loss_c4_val
    gemstones.jsonl        mcleish7/gemstone-scaling-laws (MIT), wandb_df_for_fitting_hot.jsonl
    steplaw_dense_lr_bs_loss.csv   step-law/steplaw, data/
    collapse_{c5m,chess}.csv       shikaiqiu/supercollapse, logs/*.pkl at each hundredth of a run:
                                   width, params, seed, fraction, compute, loss

The status is 1 if a published law is not reproduced.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mupcheck.transfer import forecast
from mupcheck.transfer.forecasting.laws import LossLaw, fit_setting, grid_start, refine

SIZES = ["params", "tokens"]
MILLIONS_AND_BILLIONS = np.array([1e6, 1e9])
SPLITS = [("compute", 3), ("compute", 10), ("compute", 30), ("params", 4), ("tokens", 4)]
AGREEMENT = 0.01


def chinchilla(folder: Path) -> pd.DataFrame:
    runs = pd.read_csv(folder / "chinchilla_epoch.csv").rename(columns={"Model Size": "params"})
    return runs.assign(tokens=runs["Training FLOP"] / 6 / runs["params"])


def overtraining(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "overtraining.csv").rename(columns={"loss_c4_val": "loss"})


def step_law(folder: Path) -> pd.DataFrame:
    names = {"N": "params", "D": "tokens", "lr": "lr", "bs": "batch_size", "smooth loss": "loss"}
    return pd.read_csv(folder / "steplaw_dense_lr_bs_loss.csv")[list(names)].rename(columns=names)


def fitted(runs: pd.DataFrame, units: Any = 1, **method: Any) -> LossLaw:
    sizes, losses = runs[SIZES].to_numpy(float) / units, runs["loss"].to_numpy()
    return refine(grid_start(sizes, losses), sizes, losses, **method)


def numbers(law: LossLaw) -> list[float]:
    return [law.floor, *law.factors, *law.exponents]


def published_laws(folder: Path) -> Iterator[tuple[str, list[float], list[float]]]:
    """Each study's own method and choice of runs, with our fitting code."""
    kept = chinchilla(folder).sort_values("loss").iloc[:-5]
    yield "Epoch", numbers(fitted(kept, huber=1e-3)), [1.8172, 477.8, 2144, 0.3473, 0.3672]
    law = fitted(kept[kept["Training FLOP"] < 1e21], MILLIONS_AND_BILLIONS, logs=False)
    yield "Open-Athena", numbers(law), [1.9051, 4.0005, 1.0509, 0.3511, 0.4587]

    runs = overtraining(folder).query("dataset == 'rpj'")
    small = runs[runs["model"].str.startswith("d=")]
    five = small.query("tokens_per_param == 20 or (tokens_per_param == 320 and params < 2e7)")
    large = runs.query("params > 1e9 and tokens > 1e11")
    errors = fitted(five, logs=False, tied=True)(large[SIZES].to_numpy(float)) / large["loss"] - 1
    yield "Over-training, errors in %", list(100 * errors.abs()), [0.7103, 0.7320]

    # The public table does not give the paper's law. These values were recomputed from it.
    runs = step_law(folder)
    near = runs[runs["loss"] < 1.0025 * runs.groupby(SIZES)["loss"].transform("min")]
    sizes = near[SIZES].to_numpy(float)
    (rate,) = fit_setting(sizes, near["lr"].to_numpy()).laws
    (batch,) = fit_setting(sizes[:, 1:], 2048 * near["batch_size"].to_numpy()).laws
    yield "Step Law, rate", [rate.factor, *rate.exponents], [77.7, -0.766, 0.197]
    yield "Step Law, batch", [batch.factor, *batch.exponents], [0.209, 0.613]


def published(folder: Path) -> pd.DataFrame:
    rows = []
    for name, ours, theirs in published_laws(folder):
        gap = np.abs(np.divide(ours, theirs) - 1).max()
        text = " ".join(f"{number:.5g}" for number in ours)
        rows.append({"law": name, "ours": text, "gap %": 100 * gap, "agrees": gap < AGREEMENT})
    return pd.DataFrame(rows)


def score(measured: Any, values: list[Any], intervals: list[Any]) -> dict[str, float]:
    if None in intervals:  # The sizes are too few, and the forecast is inconclusive.
        return {}
    low, high = np.array(intervals).T
    return {
        "mean error %": 100 * np.abs(np.divide(values, measured) - 1).mean(),
        "held %": 100 * ((low <= measured) & (measured <= high)).mean(),
        "half-width %": 100 * ((high - low) / 2 / values).mean(),
    }


def held_out(folder: Path) -> pd.DataFrame:
    """Every run above some share of the largest is forecast from the rest. None is dropped."""
    names = {"params_active_precise": "params", "final_loss": "loss"}
    tables = {
        "Chinchilla": chinchilla(folder),
        **{f"Over-training {name}": own for name, own in overtraining(folder).groupby("dataset")},
        "Gemstones": pd.read_json(folder / "gemstones.jsonl", lines=True).rename(columns=names),
    }
    rows = []
    for by, divisor in SPLITS:
        for name, runs in tables.items():
            runs = runs[[*SIZES, "loss"]].astype(float)  # Compute overflows 64-bit integers.
            size = runs[SIZES].prod(axis=1) if by == "compute" else runs[by]
            small, large = runs[size <= size.max() / divisor], runs[size > size.max() / divisor]
            made = forecast(small, large[SIZES].to_dict("records")).forecasts
            result = score(large["loss"], [f.loss for f in made], [f.interval for f in made])
            split = {"above": f"1/{divisor} of {by}", "table": name}
            rows.append(split | {"fitted": len(small), "held out": len(large)} | result)
    return pd.DataFrame(rows + list(held_out_settings(step_law(folder))))


def held_out_settings(runs: pd.DataFrame) -> Iterator[dict[str, Any]]:
    compute = runs[SIZES].astype(float).prod(axis=1)
    is_small = compute <= compute.max() / 3
    whole = forecast(runs, runs.loc[0, SIZES].to_dict())
    for name in ("lr", "batch_size"):
        trend = whole.trends[name]
        is_large = trend.sizes.prod(1) > compute.max() / 3
        targets = [dict(zip(SIZES, own, strict=True)) for own in trend.sizes[is_large]]
        made = [one.settings[name] for one in forecast(runs[is_small], targets).forecasts]
        result = score(trend.values[is_large], [s.value for s in made], [s.interval for s in made])
        split = {"above": "1/3 of compute", "table": f"Step Law, best {name}"}
        yield split | {"fitted": (~is_large).sum(), "held out": len(made)} | result


def curves(folder: Path) -> pd.DataFrame:
    """The logs of the three widest models against bands from the five narrowest.

    Each log is judged as it is, and with its loss raised by 2% from halfway.
    """
    rows = []
    for name in ("c5m", "chess"):
        runs = pd.read_csv(folder / f"collapse_{name}.csv")
        is_small = runs["width"] <= 1280
        for (params, _), log in runs[~is_small].groupby(["params", "seed"]):
            raised = log.assign(loss=log["loss"].mask(log["fraction"] > 0.5, 1.02 * log["loss"]))
            sound, faulty = (
                forecast(runs[is_small], {"params": params}, log=own) for own in (log, raised)
            )
            alarms = {"false alarms": sound.verdict == "fail", "caught": faulty.verdict == "fail"}
            rows.append({"table": name, "logs": 1, **alarms})
    return pd.DataFrame(rows).groupby("table", as_index=False).sum()


def additive(params: Any, tokens: Any) -> Any:
    return 1.8 + 480 / params**0.35 + 2100 / tokens**0.37


def bending(params: Any, tokens: Any) -> Any:
    """Each term has a second, steeper power, which none of the fitted laws has."""
    return 1.6 + 60 / params**0.24 + 3e4 / params**0.7 + 200 / tokens**0.26 + 3e5 / tokens**0.7


def known_laws(_: Path) -> pd.DataFrame:
    """Ladders from 20M to 600M parameters with 0.2% of noise, forecast at 100 times the compute."""
    rng, rows, target = np.random.default_rng(0), [], {"params": 6e9, "tokens": 1.2e11}
    for law in (additive, bending):
        for rungs in (4, 6, 10):
            params = np.geomspace(2e7, 6e8, rungs)
            runs, made = pd.DataFrame({"params": params, "tokens": 20 * params}), []
            for _trial in range(100):
                losses = law(**runs) * rng.lognormal(0, 0.002, rungs)
                made += forecast(runs.assign(loss=losses), target).forecasts
            truth = law(**target) * rng.lognormal(0, 0.002, len(made))
            result = score(truth, [one.loss for one in made], [one.interval for one in made])
            rows.append({"law": law.__name__, "sizes": rungs} | result)
    return pd.DataFrame(rows)


def speed(_: Path) -> pd.DataFrame:
    """From a file: runs that all differ in size, and a sweep of the learning rate at 50 sizes."""
    rng, rows = np.random.default_rng(0), []
    for count in (2000, 250_000, 1_000_000):
        scattered = {"params": rng.uniform(7, 9, count), "tokens": rng.uniform(9, 11, count)}
        swept = {
            "params": rng.choice(np.linspace(7, 9, 10), count),
            "tokens": rng.choice(np.linspace(9, 11, 5), count),
            "lr": rng.choice(np.linspace(-4, -2, 8), count),
        }
        for name, logs in {"scattered": scattered, "swept": swept}.items():
            runs = 10 ** pd.DataFrame(logs)
            mistuned = 0.05 * (logs.get("lr", -3) + 3) ** 2
            runs["loss"] = additive(**runs[SIZES]) * rng.lognormal(0, 0.003, count) + mistuned
            with tempfile.TemporaryDirectory() as folder:
                runs.to_csv(Path(folder, "runs.csv"), index=False, float_format="%.7g")
                start = time.process_time()
                forecast(Path(folder, "runs.csv"), {"params": 7e9, "tokens": 1.4e11})
                rows.append({"runs": name, "rows": count, "CPU s": time.process_time() - start})
    return pd.DataFrame(rows)


PARTS: dict[str, Callable[[Path], pd.DataFrame]] = {
    part.__name__.replace("_", "-"): part
    for part in (published, held_out, curves, known_laws, speed)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help="By default all.")
    arguments = parser.parse_args()
    if unknown := {*arguments.parts} - {*PARTS}:
        parser.error(f"Choose among {', '.join(PARTS)}, not {', '.join(unknown)}.")
    agrees = True
    for name in arguments.parts or PARTS:
        table = PARTS[name](arguments.folder)
        print(
            f"{name}\n{table.to_string(index=False, float_format='%.2f', na_rep='-')}\n", flush=True
        )
        agrees &= "agrees" not in table or table["agrees"].all()
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
