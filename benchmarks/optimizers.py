"""Check the rules for Muon's relatives on those of other packages that are installed.

Run as `TORCHDYNAMO_DISABLE=1 python benchmarks/optimizers.py`: compiling their steps takes minutes.
"""

from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import nn

from mupcheck.coord_check import check
from mupcheck.parametrization import Parametrization

FEATURES, BATCH, WIDTHS = 128, 256, (16, 32, 64)
THEIRS = [
    ("pytorch_optimizer:NorMuon", {"use_adjusted_lr": True}),
    ("pytorch_optimizer:NorMuon", {"update_scale": "match_rms"}),
    ("dion:NorMuon", {"adjust_lr": "rms_norm"}),
    ("dion:Dion", {}),
    ("dion:Dion", {"rank_fraction": 0.25}),
    ("emerging_optimizers.orthogonalized_optimizers:MuonHyperball", {}),
    ("heavyball:HyperBallAdamW", {}),
]


def mlp(width):
    layers = nn.Linear(FEATURES, width, False), nn.Tanh(), nn.Linear(width, width, False), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, FEATURES, False))


def optimizers(model, mup, kind, power):
    """With the hidden learning rate off by a power of the width."""
    off = mup.tuned(lr_factors={"hidden": (model[2].in_features / mup.base_width) ** power})
    hidden = kind([{"params": [model[2].weight], "use_muon": True}], lr=0.02, weight_decay=0.0)
    rest = torch.optim.AdamW([model[0].weight, model[4].weight], lr=3e-3)
    return [off.scale_optimizer(model, own) for own in (hidden, rest)]


def main():
    torch.manual_seed(0)
    mup = Parametrization(mlp, WIDTHS[0])
    data = [(x, x.argmax(1)) for x in torch.randn(5, BATCH, FEATURES)]
    print("| Optimizer | By its rule | x sqrt(m) | / sqrt(m) |\n|---|---|---|---|")
    for path, options in THEIRS:
        module, _, name = path.partition(":")
        try:
            kind = partial(getattr(import_module(module), name), **options)
        except ImportError:
            print(f"| {path} | not installed | | |")
            continue
        cells = []
        for power in (0, 0.5, -0.5):
            build = partial(optimizers, mup=mup, kind=kind, power=power)
            settings = {"loss": F.cross_entropy, "steps": 2, "progress": False}
            report = check(mup.models(WIDTHS), data, optimizer=build, **settings)
            fixes = [f"{x.setting} x m^{x.exponent}" for own in report.findings for x in own.fixes]
            cells.append(", ".join([report.verdict, *fixes]))
        print(f"| {path} {options or ''} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
