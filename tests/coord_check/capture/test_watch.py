"""`watch` in plain loops: its rows, its silence between samples, and dating a late fault."""

from unittest.mock import Mock

import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from small_checks import Net, adam, batches, hooks_on, kinds, value
from torch import nn
from torch.testing import assert_close

from mupcheck.coord_check import judge, read_table, watch
from mupcheck.coord_check.capture.spectra import spectral_norm

KEYS = ["t", "quantity", "module", "call"]
SPECTRAL = ["spectral_norm", "step_spectral_norm"]
DATA = batches(64, 32)


def build(width=64, seed=0, **options):
    torch.manual_seed(seed)
    model = Net(width)
    return model, adam(model, **options)


def train(model, optimizer, steps, before=lambda t: None):
    for t in steps:
        before(t)
        x, y = DATA[t % len(DATA)]
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_samples_hold_the_real_norms_and_training_is_unchanged(tmp_path):
    (model, optimizer), (plain, its_optimizer) = build(), build()
    with watch(model, optimizer, tmp_path, width=64, first=2, every=5):
        train(model, optimizer, range(1, 8))

    weights = {}
    keep = lambda t: weights.update({t: plain.hidden.weight.detach().clone()})  # noqa: E731
    train(plain, its_optimizer, range(1, 8), keep)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    frame = read_table(tmp_path)
    assert set(frame["t"]) == {1, 2, 6}
    exact = {"spectral_norm": weights[6], "step_spectral_norm": weights[7] - weights[6]}
    for quantity, matrix in exact.items():
        largest = torch.linalg.svdvals(matrix)[0].item()
        assert value(frame, quantity, "hidden.weight", 6) == pytest.approx(largest, rel=0.01)
    assert value(frame, "lr", "hidden.weight", 6) == pytest.approx(0.005)


def test_nothing_is_measured_while_a_cuda_graph_is_captured(tmp_path, monkeypatch, caplog):
    model, optimizer = build()
    model.register_forward_hook(hook := Mock(return_value=None))
    with watch(model, optimizer, tmp_path, width=64):
        train(model, optimizer, [1])
        with monkeypatch.context() as patches:
            for name in ("is_initialized", "is_current_stream_capturing"):
                patches.setattr(torch.cuda, name, lambda: True)
            model(DATA[0][0]).sum().backward()
        optimizer.step()
    assert hook.call_count == 3  # The first step has a side pass too.
    assert "CUDA graph" in caplog.text
    assert set(read_table(tmp_path).query("quantity == 'gradient'").t) == {1, 2}


@pytest.mark.parametrize("shape", [(), (5,), (3, 2), (300, 200), (6, 3, 3, 3)])
def test_spectral_norm_is_the_largest_singular_value(shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 1e-25
    largest = torch.linalg.svdvals(tensor.double().reshape(shape[0] if shape else 1, -1))[0]
    assert 0.97 < spectral_norm(tensor) / largest < 1.0001


def reset_lr(model, optimizer):
    optimizer.param_groups[1]["lr"] = optimizer.param_groups[0]["lr"]


def drop_multiplier(model, optimizer):
    model.m = 1


def drop_multiplier_in_a_tensor(model, optimizer):
    model.head.register_forward_hook(lambda _, __, logits: logits * torch.tensor(model.m))


def halve_every_lr(model, optimizer):
    for group in optimizer.param_groups:
        group["lr"] /= 2


@pytest.mark.parametrize(
    ("event", "culprit"),
    [
        (reset_lr, ("lr", "hidden.weight")),
        (drop_multiplier, ("constant_multiplier", "head.weight")),
        (drop_multiplier_in_a_tensor, ("total_multiplier", "head.weight")),
        (halve_every_lr, None),
    ],
)
def test_a_fault_from_step_200_is_dated(tmp_path, event, culprit):
    for width in (32, 64, 256):
        model, optimizer = build(width)

        def before(t, model=model, optimizer=optimizer):
            if t == 200:
                event(model, optimizer)

        with watch(model, optimizer, tmp_path, width=width, every=50):
            train(model, optimizer, range(1, 303), before)
    report = judge(read_table(tmp_path))
    if culprit is None:
        assert (report.verdict, kinds(report.findings)) == ("pass", [])
        return
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.t) == ("fail", "widths-part", 201)
    assert (finding.quantity, *finding.names) == culprit
    assert "between steps 151 and 201" in str(report)


def watched_ladder(folder, seed, steps, **options):
    for width in (32, 64, 256):
        with watch(*(run := build(width, seed, **options)), folder, width=width, every=25):
            train(*run, range(seed, seed + steps))
    return judge(read_table(folder))


def test_correct_runs_of_one_seed_pass(tmp_path):
    verdicts = [watched_ladder(tmp_path / str(seed), seed, 101).verdict for seed in range(8)]
    assert "fail" not in verdicts
    assert verdicts.count("pass") >= 7


@pytest.mark.parametrize("hidden", [0, -0.5, -1.5])
def test_a_wrong_learning_rate_never_passes_on_one_seed(tmp_path, hidden):
    reports = [watched_ladder(tmp_path / str(seed), seed, 4, hidden=hidden) for seed in range(4)]
    assert "pass" not in [report.verdict for report in reports]


def test_logits_that_grow_in_the_wide_run_are_a_measured_drift(tmp_path):
    watched_ladder(tmp_path, 0, 151)
    frame = read_table(tmp_path)
    is_head = (frame["quantity"] == "activation") & (frame["module"] == "head")

    def judged(since, until):
        grown = is_head & frame["t"].between(since, until)
        return judge(frame.assign(l1=frame["l1"].mask(grown, frame["l1"] * frame["width"] ** 1.5)))

    (finding,) = judged(76, 126).findings
    assert (finding.kind, finding.names, finding.t) == ("widths-part", ("head",), 76)
    brief = judged(76, 101)
    assert (brief.verdict, kinds(brief.warnings)) == ("pass", ["widths-may-part"])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.head = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.head((self.query(x) @ self.key(x).T / 3).softmax(-1) @ x)


def test_what_lies_between_the_parts_is_seen_when_forward_is_called_directly(tmp_path):
    model = Attending()
    with watch(model, optimizer := torch.optim.Adam(model.parameters()), tmp_path, width=8):
        train(lambda x: model.forward(x), optimizer, [1, 2])
    assert value(read_table(tmp_path), "attention_scale", "", 2) == pytest.approx(1 / 3)


@pytest.mark.parametrize("attends", [True, False])
def test_a_product_between_parts_that_are_called_in_turn_is_marked_unseen(tmp_path, attends):
    model = Attending()

    def by_parts(x):
        query, key = model.query(x), model.key(x)
        return model.head((query @ key.T).softmax(-1) @ x if attends else (query + key).tanh())

    with watch(model, optimizer := torch.optim.Adam(model.parameters()), tmp_path, width=8):
        train(by_parts, optimizer, [1, 2])
    frame = read_table(tmp_path)
    assert value(frame, "update", "head.weight", 2) > 0
    assert ("opaque" in set(frame["quantity"])) == attends


def test_a_multiplier_in_the_loop_is_read_from_the_gradient(tmp_path):
    for width in (32, 128, 512):
        model, optimizer = build(width)
        ratio, model.m = model.m, 1
        with watch(model, optimizer, tmp_path, width=width):
            train(lambda x: model(x) / ratio, optimizer, range(4))  # noqa: B023
    assert judge(read_table(tmp_path)).verdict == "pass"


def test_a_compiled_optimizer_step_is_seen(tmp_path):
    model, optimizer = build()
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with watch(model, optimizer, tmp_path, width=64, first=2, every=3):
        train(model, optimizer, range(5))
    assert set(read_table(tmp_path).query("quantity == 'update'")["t"]) == {2, 4}


def test_an_optimizer_may_sit_a_step_out(tmp_path):
    model, optimizer = build()
    always, sometimes = (torch.optim.Adam([group]) for group in optimizer.param_groups)
    with watch(model, [always, sometimes], tmp_path, width=64):
        for t in range(1, 5):
            train(model, always, [t])
            if t % 2 == 0:
                sometimes.step()
    steps = read_table(tmp_path).query("quantity == 'lr'").groupby("module")["t"].agg(list)
    assert (steps["stem.weight"], steps["hidden.weight"]) == ([1, 2, 3, 4], [2, 4])


def test_mistakes_are_named_and_leave_no_hooks(tmp_path, caplog):
    model, optimizer = build()
    with pytest.raises(ValueError, match="`width`"), watch(model, optimizer, tmp_path):
        pass
    with pytest.raises(ValueError, match="none of"), watch(build()[0], optimizer, tmp_path):
        pass
    with watch(model, optimizer, tmp_path, width=1):
        train(model.eval(), optimizer, [1])
    assert "model.train()" in caplog.text
    assert hooks_on(model) == 0


def watch_sharded(folder, stage):
    model, optimizer = build()
    if stage == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for part in (model.hidden, model):
            fully_shard(part)
        optimizer = adam(model)
    else:
        from mupcheck.megatron_adapter import DeepSpeedEngine

        engine = DeepSpeedEngine("cpu", zero_stage=stage)
        run = engine.start(
            lambda: model, adam, lambda f, batch: F.cross_entropy(f(batch[0]), batch[1])
        )
        model, optimizer = run.model, run.engine
    with watch(model, optimizer, folder, width=64, first=2, every=3):
        for t in range(1, 5):
            if stage == "fsdp":
                x, y = (part.chunk(2)[dist.get_rank()] for part in DATA[t])
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                run.step(DATA[t])
    if stage != "fsdp":
        run.close()


@pytest.mark.parametrize("stage", ["fsdp", 1, 3])
def test_sharded_runs_record_what_one_process_does(tmp_path, two_ranks, stage):
    two_ranks(watch_sharded, tmp_path / "sharded", stage)
    model, optimizer = build()
    with watch(model, optimizer, tmp_path / "plain", width=64, first=2, every=3):
        train(model, optimizer, range(1, 5))
    chosen = f"quantity in {['activation', 'update', 'gradient', 'lr', *SPECTRAL]}"
    frames = (read_table(tmp_path / name).query(chosen) for name in ("sharded", "plain"))
    pd.testing.assert_frame_equal(*(f.set_index(KEYS).sort_index() for f in frames), rtol=1e-3)
