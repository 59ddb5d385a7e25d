"""What the tests of every engine share: small models, and the comparison with plain torch."""

import io
from contextlib import closing
from functools import cache, partial

import mup
import numpy as np
import pandas as pd
import torch
from torch import nn

from mupcheck._base.isolation import evaluating
from mupcheck.coord_check import TorchEngine, check
from mupcheck.coord_check.engines.objective import make_objective
from mupcheck.models import gpt, mlp
from mupcheck.models.losses import cross_entropy
from mupcheck.parametrization import Parametrization

KEYS = ["width", "seed", "t", "quantity", "module", "call"]
# Exact in any split. The others are products or roots of means, of which only the trend is used.
EXACT = ["activation", "change", "update", "attention", "gradient", "loss", "lr", "layer_input"]
CULPRIT = "hidden.1.weight"


def batches(inputs, count=4):
    generator = torch.Generator().manual_seed(0)
    if inputs == "tokens":
        tokens = torch.randint(32, (count, 8, 9), generator=generator)
        return [(rows[:, :-1], rows[:, 1:]) for rows in tokens]
    x = torch.randn(count, 8, 32, generator=generator)
    return list(zip(x, torch.randint(10, (count, 8), generator=generator), strict=True))


@cache
def scaled(name):
    tiny_gpt = partial(gpt.build, vocabulary=32, context=8, heads=2)
    builds = {"mlp": mlp.build, "gpt": tiny_gpt, "tied": partial(tiny_gpt, tied=True)}
    builds["lean"] = partial(mlp.build, bias=False)  # DeepSpeed's cost is by the parameter.
    return Parametrization(builds[name], 16)


def data_for(name):
    return batches("vectors" if name == "mlp" else "tokens")


def record(engine, name="gpt", optimizer="adamw", model=None, **options):
    """Every row of one short run. The large epsilon keeps Adam from amplifying rounding errors."""
    scheme = scaled(name)
    settings = {"lr": 0.01, "eps": 1e-4} if optimizer == "adamw" else {"lr": 0.1}
    return check(
        {32: model or partial(scheme.model, 32)},
        data_for(name),
        optimizer=lambda model: scheme.optimizer(model, optimizer, **settings),
        loss=cross_entropy,
        engine=engine,
        **{"method": "statistical", "steps": 3, "seeds": 1, "progress": False, **options},
    ).data


@cache
def plain_record(name="gpt", optimizer="adamw", clip=None):
    return record(TorchEngine("cpu", clip=clip), name, optimizer)


def worst_error(actual, expected, quantities=EXACT):
    """The largest relative difference. Both frames must have the same rows."""
    actual, expected = (frame.set_index(KEYS)["l1"] for frame in (actual, expected))
    assert set(actual.index) == set(expected.index), set(actual.index) ^ set(expected.index)
    both = pd.DataFrame({"actual": actual, "expected": expected})
    both = both[both.index.get_level_values("quantity").isin(quantities)]
    assert len(both) > 0
    errors = (both["actual"] - both["expected"]).abs() / both["expected"].abs().clip(lower=1e-30)
    print(both.assign(error=errors).nlargest(3, "error"))  # Shown if the test fails.
    return float(np.max(errors.to_numpy()))


def leaving_out(culprit, lr):
    """muP's optimizer for the MLP, but for one hidden weight that keeps the base rate."""

    def optimizer(model):
        left_out = dict(model.named_parameters()).get(culprit)
        groups = scaled("lean").param_groups(model, "adamw", lr=lr)
        groups = [g | {"params": [p for p in g["params"] if p is not left_out]} for g in groups]
        groups += [{"params": [left_out], "lr": lr}] * (left_out is not None)
        return torch.optim.AdamW(groups)

    return optimizer


def summary(report):
    return report.verdict, [(finding.kind, finding.names[:1]) for finding in report.findings]


def verdicts(engine, lr=3e-3):
    """The outcomes for a correct MLP, and for one with a fault."""
    options = {"loss": cross_entropy, "engine": engine, "steps": 2, "seeds": 2, "progress": False}
    options["method"] = "statistical"
    models, data = scaled("lean").models([32, 96, 256]), data_for("mlp")
    return [
        summary(check(models, data, optimizer=leaving_out(culprit, lr), **options))
        for culprit in (None, CULPRIT)
    ]


RIGHT_VERDICTS = [("pass", []), ("fail", [("tensor-left-out", (CULPRIT,))])]


def with_mup_package(width):
    def build(width):
        hidden = nn.Linear(width, width)
        layers = [nn.Linear(32, width), nn.ReLU(), hidden, nn.ReLU(), mup.MuReadout(width, 10)]
        return nn.Sequential(*layers)

    return mup.set_base_shapes(build(width), build(16), delta=build(32))


def start(engine, seed=0):
    """A run of the MLP with a falling rate."""

    def optimizer(model):
        built = scaled("mlp").optimizer(model, "adamw", lr=0.01, eps=1e-4)
        return built, torch.optim.lr_scheduler.LambdaLR(built, lambda step: 1 / (1 + step))

    torch.manual_seed(seed)
    return engine.start(partial(scaled("mlp").model, 32), optimizer, make_objective(cross_entropy))


def losses(run, steps):
    """Each step's loss, and then the loss on the last batch again."""
    data = data_for("mlp")
    seen = []
    for step in steps:
        while (result := run.step(data[step])).skipped:
            pass
        seen.append(float(result.loss))
    with evaluating(run.model):
        return [*seen, float(run.forward(data[step]))]


def losses_with_and_without_resuming(engine):
    file = io.BytesIO()
    with closing(start(engine)) as run:
        losses(run, [0, 1])
        torch.save(run.state_dict(), file)
        straight = losses(run, [2, 3])
    file.seek(0)
    with closing(start(engine, seed=1)) as run:
        run.load_state_dict(torch.load(file, weights_only=True))
        return straight, losses(run, [2, 3])


@cache
def plain_losses():
    return losses_with_and_without_resuming(TorchEngine("cpu", clip=1.0))[0]


def read_and_write(engine):
    """Write one seed's weights over another's. Returns what was read, and then the losses."""
    torch.manual_seed(0)
    wanted = [p.detach() for p in scaled("mlp").model(32).parameters()]
    with closing(start(engine, seed=1)) as run:
        parameters = list(run.model.parameters())
        for parameter, value in zip(parameters, wanted, strict=True):
            run.write(parameter, value)
        is_exact = all(map(torch.equal, (run.read(p).cpu() for p in parameters), wanted))
        seen = losses(run, [0, 1])
        trained = [run.read(parameter).cpu() for parameter in parameters]
        for parameter, value in zip(parameters, wanted, strict=True):
            run.write(parameter, value)
        seen += losses(run, [0])
    return (
        is_exact,
        seen,
        torch.cat([(a - b).flatten() for a, b in zip(trained, wanted, strict=True)]).numpy(),
    )


def assert_reads_and_writes_as_plain_torch(results, tolerance):
    _, plain_seen, plain_change = read_and_write(TorchEngine("cpu"))
    assert plain_seen[3] == plain_seen[0] != plain_seen[2]
    for is_exact, seen, change in results:
        assert is_exact
        assert np.allclose(seen, plain_seen, rtol=tolerance)
        assert np.abs(change - plain_change).mean() < 5 * tolerance * np.abs(plain_change).mean()
