"""Score the check on generated cases, and show those that it misjudges.

python -m benchmarks.generated [--first 0] [--cases 1000] [--seeds N ...] [--method auto]
    [--axis experts]
"""

import argparse
import gc
import time
from collections import Counter, defaultdict
from dataclasses import replace

from . import drawing, experts, scoring
from .scoring import Outcome

AXES = {
    "width": (drawing.draw, scoring.score),
    "experts": (experts.draw_experts, experts.score_experts),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", help="run these alone, and show each")
    parser.add_argument("--method", choices=["auto", "exact", "statistical"], help="for all cases")
    parser.add_argument("--axis", choices=list(AXES), default="width")
    options = parser.parse_args()
    draw, score = AXES[options.axis]
    draw(0).check()
    gc.freeze()  # Or each check would spend longer on torch's objects than on its tiny models.
    totals, start = defaultdict(Counter), time.process_time()
    for seed in options.seeds or range(options.first, options.first + options.cases):
        case = draw(seed)
        case = replace(case, method=options.method or case.method)
        report = case.check()
        outcome = score(case, report)
        totals[case.method][outcome] += 1
        is_unmended = outcome is Outcome.CAUGHT and not case.has_wrong_code
        if options.seeds or outcome.is_wrong or outcome is Outcome.INCONCLUSIVE or is_unmended:
            print(f"Seed {seed}: {outcome.value}\n{case}\nWrong: {case.wrong_settings()}")
            print(report, end="\n\n", flush=True)
    print("| Method | Cases |", " | ".join(outcome.value for outcome in Outcome), "|")
    print("|---" * (len(Outcome) + 2) + "|")
    for method, counts in sorted(totals.items()):
        cells = [counts.total(), *(counts[outcome] for outcome in Outcome)]
        print(f"| {method} |", " | ".join(map(str, cells)), "|")
    print(f"\n{time.process_time() - start:.0f} CPU seconds")
    return any(outcome.is_wrong for counts in totals.values() for outcome in +counts)


if __name__ == "__main__":
    raise SystemExit(main())
