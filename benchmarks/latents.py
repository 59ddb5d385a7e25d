"""Under which init of a fixed-size latent does the best learning rate transfer?

The layer that makes a latent may start as a hidden layer does, at 1/sqrt(m), or as a readout, at
1/m. Its learning rate is 1/m in both. Run as `python benchmarks/latents.py`.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from mupcheck.models import text
from mupcheck.parametrization import Parametrization

WIDTHS, HEAD_SIZE, LATENT, VOCABULARY = (32, 128, 512), 16, 16, 256
STEPS, SEEDS, LOG_LRS = 120, 3, np.arange(-7, -2)
DATA = text()


class Net(nn.Module):
    """One layer of multi-head latent attention, and nothing else that could do its work."""

    def __init__(self, width):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(32, width)
        self.down = nn.ModuleList(nn.Linear(width, LATENT, bias=False) for _ in range(2))
        self.q = nn.Sequential(nn.RMSNorm(LATENT), nn.Linear(LATENT, width, bias=False))
        self.kv = nn.Sequential(nn.RMSNorm(LATENT), nn.Linear(LATENT, 2 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens):
        h = self.embed(tokens) + self.positions(torch.arange(tokens.shape[1]))
        parts = self.q(self.down[0](h)), *self.kv(self.down[1](h)).chunk(2, -1)
        q, k, v = (own.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for own in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(self.norm(h + self.out(mixed.transpose(1, 2).flatten(2))))


def loss_of(model, tokens, targets):
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def run(mup, width, lr, seed):
    """The validation loss, and the size of the key-value latent before its norm."""
    torch.manual_seed(seed)
    model, sizes = mup.model(width), []
    optimizer = mup.optimizer(model, lr=lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, *DATA.batch(seed * STEPS + step, 4)).backward()
        optimizer.step()
        schedule.step()
    model.kv.register_forward_pre_hook(lambda _, args: sizes.append(args[0].square().mean().sqrt()))
    with torch.no_grad():
        return loss_of(model, *DATA.batch(0, 64, "validation")).item(), sizes[0].item()


def main():
    print("| Init | Width | Best log2(lr), by seed | Loss there | Latent's RMS there |")
    print("|---" * 5 + "|")
    for role, width in itertools.product(("hidden", "readout"), WIDTHS):
        mup = Parametrization(Net, WIDTHS[0], overrides={"down.*": role}, attention={"": None})
        runs = np.array([[run(mup, width, 2.0**x, seed) for seed in range(SEEDS)] for x in LOG_LRS])
        losses, sizes = runs.transpose(2, 0, 1)
        best = losses.mean(1).argmin()
        near = slice(start := np.clip(best - 1, 0, len(LOG_LRS) - 3), start + 3)
        curvature, slope, _ = np.polyfit(LOG_LRS[near], losses[near], 2)
        optima = ", ".join(f"{own:.1f}" for own in -slope / (2 * curvature))
        loss = f"{losses[best].mean():.3f} ± {losses[best].std(ddof=1):.3f}"
        print(f"| {role} | {width} | {optima} | {loss} | {sizes[best].mean():.1f} |", flush=True)


if __name__ == "__main__":
    main()
