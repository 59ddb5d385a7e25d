import math

import numpy as np
import pandas as pd
import pytest
from small_sweeps import bowls

from mupcheck.transfer import judge

STAYS = {32: -6.3, 64: -6.2, 128: -6.4, 256: -6.3}
MOVES = {32: -5.3, 64: -6.3, 128: -7.3, 256: -8.3}


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize("powers", [range(-10, -2), [-11, -8, -7.5, -6, -5.75, -3]])
def test_the_optimum_of_a_parabola_is_exact_on_any_grid(powers):
    report = judge(bowls(STAYS, powers=powers))
    found = {best.size: math.log2(best.value) for best in report.subject.optima}
    assert found == pytest.approx(STAYS)
    assert report.subject.drift == pytest.approx(0.2)
    assert (report.verdict, report.findings, report.warnings) == ("pass", [], [])
    assert report.recommended == pytest.approx(2**-6.3)


def test_a_moving_optimum_fails_and_its_cost_is_the_rise_of_the_bowl():
    report = judge(bowls({32: -5, 64: -6, 128: -7, 256: -8}))
    assert (report.verdict, report.recommended) == ("fail", None)
    assert "3.00 octaves" in report.findings[0].summary
    assert "-1.00 for each doubling" in report.findings[0].summary
    assert [best.cost for best in report.subject.optima] == pytest.approx([0, 0.05, 0.2, 0.45])
    from_128 = judge(report.data, base=128).subject
    assert [best.cost for best in from_128.optima] == pytest.approx([0.2, 0.05, 0, 0.05])


def test_seeds_that_move_every_optimum_alike_widen_the_intervals_but_not_the_drifts():
    shifted = {width: best + 0.8 for width, best in STAYS.items()}
    table = pd.concat([bowls(STAYS, seeds=1), bowls(shifted, seeds=1).assign(seed=1)])
    found = judge(table).subject
    # The standard error is 0.4 at each of four widths, and Student's t for that is 2.776.
    assert np.log2(found.optima[0].interval) == pytest.approx([-5.9 - 1.11, -5.9 + 1.11], abs=0.01)
    assert found.drift_interval == pytest.approx((0.2, 0.2), abs=1e-6)


def test_the_first_parametrization_gives_the_verdict():
    mup, sp = bowls(STAYS), bowls(MOVES, name="sp")
    assert [judge(pd.concat(two)).verdict for two in ([mup, sp], [sp, mup])] == ["pass", "fail"]
    blind = judge(pd.concat([mup, bowls(STAYS, name="sp")]))
    assert kinds(blind.warnings) == ["control-stays-put"]


@pytest.mark.parametrize(("best", "edge"), [(-12, "low"), (0, "high")])
def test_optima_that_agree_only_because_the_grid_ends_do_not_pass(best, edge):
    report = judge(bowls(dict.fromkeys(STAYS, best)))
    assert (report.verdict, kinds(report.findings)) == ("inconclusive", ["optimum-on-edge"])
    assert {best.edge for best in report.subject.optima} == {edge}
    assert report.subject.drift_interval[1] == math.inf
    assert report.drift_of(report.subject) == "drift unknown"


@pytest.mark.parametrize(("loss", "kind"), [(1.0, "no-effect"), (math.inf, "all-diverged")])
def test_losses_that_say_nothing_do_not_pass(loss, kind):
    report = judge(bowls(STAYS).assign(loss=loss))
    assert (report.verdict, kinds(report.findings)) == ("inconclusive", [kind])


@pytest.mark.parametrize("sizes", [[32], [32, 64], [32, 48, 96]])
def test_a_short_ladder_does_not_pass(sizes):
    report = judge(bowls(dict.fromkeys(sizes, -6.3)))
    assert (report.verdict, kinds(report.findings)) == ("inconclusive", ["short-ladder"])


@pytest.mark.parametrize("beyond", [math.inf, 500.0])
def test_an_optimum_at_a_cliff_is_only_known_to_lie_between_its_neighbours(beyond):
    table = bowls(dict.fromkeys(STAYS, -4))
    table.loc[(table["lr"] > 2**-6) & (table["seed"] == 1), "loss"] = beyond
    report = judge(table)
    assert {(b.value, b.interval) for b in report.subject.optima} == {(2**-6, (2**-7, 2**-5))}
    assert report.subject.optima[0].loss == pytest.approx(2 + 8 / 32 + 0.2 + 0.05)
    assert report.verdict == "inconclusive"
    assert "between the two" in report.findings[0].advice


def test_a_transferred_rate_that_diverges_costs_everything():
    table = bowls(MOVES)
    table.loc[(table["lr"] > 2**-6) & (table["width"] == 256), "loss"] = math.inf
    report = judge(table)
    assert (report.verdict, report.subject.optima[-1].cost) == ("fail", math.inf)
    assert not report.subject.wider_is_better
    assert len(report.diverged) == 6


def test_a_wider_model_that_is_worse_draws_a_warning():
    table = bowls(STAYS)
    table.loc[table["width"] == 128, "loss"] += 0.1
    report = judge(table)
    assert (report.verdict, kinds(report.warnings)) == ("pass", ["larger-is-worse"])
    assert "beats width 128." in report.warnings[0].summary


def test_with_one_seed_a_gap_within_the_curves_roughness_is_not_worse():
    table = bowls(STAYS, seeds=1, noise=0.005)
    wide, narrow = (table["width"] == width for width in (256, 128))
    for gap, is_better in [(0.001, True), (0.1, False)]:
        table.loc[wide, "loss"] = table.loc[narrow, "loss"].to_numpy() + gap
        assert judge(table).subject.wider_is_better == is_better


def test_momenta_are_not_measured_in_octaves():
    table = bowls(MOVES).rename(columns={"lr": "momentum"})
    table["momentum"] = 1 - table["momentum"]
    report = judge(table)
    assert (report.verdict, report.scale.unit) == ("fail", "grid steps")
    assert report.subject.drift == pytest.approx(3)


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [([0.5, 0.4], "pass"), ([-0.5, -0.49], "fail"), ([-0.5, 0.4], "inconclusive")],
)
def test_choices(gaps, verdict):
    rows = [
        ("mup", width, choice, seed, 1 + (choice == "sgd") * (gaps[seed] if width > 32 else 0.5))
        for width in (32, 128)
        for choice in ("sgd", "adam")
        for seed in (0, 1)
    ]
    report = judge(pd.DataFrame(rows, columns=["parametrization", "width", "kind", "seed", "loss"]))
    assert report.verdict == verdict
    assert report.recommended == ("adam" if verdict == "pass" else None)


@pytest.mark.parametrize(("seeds", "noise"), [(1, 0.02), (2, 0.05)])
def test_under_noise_the_intervals_cover_and_wrong_verdicts_are_rare(seeds, noise):
    rng, covered, wrong = np.random.default_rng(0), [], 0
    for _ in range(40):
        best = rng.uniform(-7, -6)
        options = {"seeds": seeds, "noise": noise, "skew": 0.3, "rng": rng}
        still = bowls(dict.fromkeys(STAYS, best), **options)
        moving = bowls({w: best - i / 2 for i, w in enumerate(STAYS)}, name="sp", **options)
        mup, sp = judge(pd.concat([still, moving])).transfers.values()
        covered += [low < 2**best < high for low, high in (one.interval for one in mup.optima)]
        wrong += (mup.verdict == "fail") + (sp.verdict == "pass")
    assert np.mean(covered) >= 0.9
    assert wrong == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda table: table.drop(columns="lr"), "has no column lr"),
        (lambda table: pd.concat([table, table[:1].assign(parametrization="MUP")]), "no other lr"),
        (lambda table: table.assign(lr=np.log2(table["lr"])), "--column log2_lr=lr"),
        (lambda table: table.assign(loss=math.nan), "no run with a loss"),
        (lambda table: table.assign(lr=math.nan), "needs its lr filled in"),
    ],
)
def test_a_spoilt_table_is_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        judge(spoil(bowls(STAYS)))


@pytest.mark.parametrize("losses", [(3.405, 3.386, 3.417), (3.4, 3.3, 3.39), (3.4, 3.4, 3.4)])
def test_wider_is_not_called_better_for_want_of_evidence_against(losses):
    table = bowls(dict.fromkeys([32, 64, 128], -6))
    luck = 0.2 * (table["seed"] - 0.5) * (table["width"] == 128)
    floors = table["width"].map(dict(zip([32, 64, 128], losses, strict=True)))
    report = judge(table.assign(loss=floors + 0.05 * (np.log2(table["lr"]) + 6) ** 2 + luck))
    assert "wider is not always better" in str(report)


def test_a_single_width_gives_its_optimum():
    assert "best lr at width 32 is 0.0156." in judge(bowls({32: -6})).headline


def test_curves_of_different_skew_do_not_fake_a_drift():
    skews = {32: 0.05, 128: 0.9}
    table = pd.concat([bowls({width: -6}, skew=skew) for width, skew in skews.items()])
    found = judge(table).subject
    assert found.drift > 0.1
    assert found.drift_interval[0] == 0
