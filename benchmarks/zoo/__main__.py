"""Score each method on the whole zoo, and the statistical one on activations alone.

python -m benchmarks.zoo [--methods exact statistical] [--seed-sets 0 1 2] [--lr-factors 1 0.1 10]
"""

import argparse
import itertools
import time
from collections import Counter, defaultdict

from mupcheck.coord_check import judge

from .cases import CASES
from .fixes import fixed, is_fixable

METHODS = ["exact", "statistical", "auto"]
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


def score(seed_set, factor, options, totals):
    """The methods take turns on each case, so that their times can be compared."""
    for (name, case), method in itertools.product(CASES.items(), options.methods):
        counts, start = totals[factor, method], time.process_time()
        report = case.check(seed_set, factor, method=method)
        counts["CPU seconds"] += time.process_time() - start
        counts.update(result := outcomes(case, report))
        if result not in (["passed"], ["caught", "culprit", "cause"]):
            print(f"  {name}, {method}: {report.headline}", *report.findings[:1], sep="\n  ")
        if method == "statistical":
            alone = report.data[report.data["quantity"] == "activation"]
            totals[factor, "activations alone"].update(outcomes(case, judge(alone)))
        if options.fixes and is_fixable(case) and report.verdict == "fail":
            after = fixed(case, report).check(seed_set, factor, method=method)
            counts.update({"fixed": after.verdict == "pass", "fixes tried": 1})
            if after.verdict != "pass":
                print(f"  {name}, {method}, after its fixes: {after}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:2])
    parser.add_argument("--seed-sets", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lr-factors", type=float, nargs="+", default=[1, 0.1, 10])
    parser.add_argument("--fixes", action="store_true", help="apply the fixes, and check again")
    options = parser.parse_args()
    for method in options.methods:  # So that no method pays for the imports.
        CASES["mlp"].check(method=method)
    totals = defaultdict(Counter)
    for factor, seed_set in itertools.product(options.lr_factors, options.seed_sets):
        print(f"learning rate x{factor:g}, seed set {seed_set}", flush=True)
        score(seed_set, factor, options, totals)

    faulty = sum(case.culprit is not None for case in CASES.values())
    print(f"\n{len(CASES) - faulty} correct and {faulty} faulty models, ", end="")
    print(f"summed over {len(options.seed_sets)} seed sets\n")
    columns = [*COLUMNS, *["fixed", "fixes tried"] * options.fixes, "CPU seconds"]
    print("| lr | method |", " | ".join(columns), "|\n" + "|---" * (2 + len(columns)) + "|")
    seconds = Counter()
    for (factor, method), counts in totals.items():
        print(f"| x{factor:g} | {method} |", " | ".join(f"{counts[c]:.0f}" for c in columns), "|")
        seconds[method] += counts["CPU seconds"]
    if seconds["exact"] and seconds["statistical"]:
        print(
            f"\nCPU time, statistical over exact: {seconds['statistical'] / seconds['exact']:.1f}"
        )


if __name__ == "__main__":
    main()
