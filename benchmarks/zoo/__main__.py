"""Score the judge on the whole zoo, beside the same judge given activations alone.

python -m benchmarks.zoo [--seed-sets 0 1 2] [--rates 1 0.1 10]
"""

import argparse
import itertools
from collections import Counter

from mupcheck.coord_check import judge

from .cases import CASES

COLUMNS = ["caught", "false pass", "passed", "false alarm", "inconclusive", "culprit", "cause"]


def outcomes(case, report):
    if report.verdict == "inconclusive":
        return ["inconclusive"]
    if case.culprit is None:
        return ["passed" if report.verdict == "pass" else "false alarm"]
    if report.verdict == "pass":
        return ["false pass"]
    named = {"culprit": case.names_culprit(report), "cause": report.findings[0].kind == case.kind}
    return ["caught", *(column for column, right in named.items() if right)]


def score(seed_set, rate):
    full, activations = Counter(), Counter()
    for name, case in CASES.items():
        report = case.check(seed_set, rate)
        full.update(result := outcomes(case, report))
        if result not in (["passed"], ["caught", "culprit", "cause"]):
            print(f"  {name}: {report.headline}", *report.findings[:1], sep="\n  ", flush=True)
        alone = report.data[report.data["quantity"] == "activation"]
        activations.update(outcomes(case, judge(alone)))
    return {"full": full, "activations alone": activations}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed-sets", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 0.1, 10])
    options = parser.parse_args()
    totals = {}
    for rate, seed_set in itertools.product(options.rates, options.seed_sets):
        print(f"rate x{rate:g}, seed set {seed_set}", flush=True)
        for name, counts in score(seed_set, rate).items():
            totals.setdefault((rate, name), Counter()).update(counts)

    faulty = sum(case.culprit is not None for case in CASES.values())
    print(f"\n{len(CASES) - faulty} correct and {faulty} faulty models, ", end="")
    print(f"summed over {len(options.seed_sets)} seed sets\n")
    print("| rate | judge |", " | ".join(COLUMNS), "|\n" + "|---" * (2 + len(COLUMNS)) + "|")
    for (rate, name), counts in totals.items():
        print(f"| x{rate:g} | {name} |", " | ".join(str(counts[c]) for c in COLUMNS), "|")


if __name__ == "__main__":
    main()
