"""A training script in the standard parametrization, and an oracle for its proxies.

python train_sp.py WIDTH LR FOLDER OPTIMIZER [HABIT ...]
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

SCRIPT, TOKENS, STEPS, CLIP = __file__, 11, 6, 0.05


class Block(nn.Module):
    """Two heads, which grow with the width."""

    def __init__(self, width, tied):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(TOKENS, width), nn.LayerNorm(width, eps=1e-12)
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.head = nn.Linear(width, TOKENS, bias=False)
        for layer in (self.embedding, self.q, self.k, self.v, self.head):
            nn.init.normal_(layer.weight, std=0.05)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))
        heads = [own(x).unflatten(-1, (2, -1)).transpose(1, 2) for own in (self.q, self.k, self.v)]
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x)


def optimizers_of(model, lr, name):
    if name == "sgd":
        return [torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=0.1)]
    if name == "adam":
        return [torch.optim.Adam(model.parameters(), lr, eps=1e-20, weight_decay=0.01)]
    hidden = [own for key, own in model.named_parameters() if name == "muon" and key[0] in "qkv"]
    rest = [own for own in model.parameters() if own not in set(hidden)]
    found = [torch.optim.AdamW(rest, lr, eps=1e-20, weight_decay=1.0)]
    if hidden:
        found.append(torch.optim.Muon(hidden, lr, weight_decay=1.0, adjust_lr_fn="match_rms_adamw"))
    return found


def batch(number):
    """Each token follows from the one before."""
    starts = torch.randint(TOKENS, (8, 1), generator=torch.Generator().manual_seed(number))
    tokens = (starts + 3 * torch.arange(7)) % TOKENS
    return tokens[:, :-1], tokens[:, 1:]


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def evaluate(model):
    tokens, targets = batch(100)
    return loss(model(tokens), targets).item()


def clip(parameters, habits):
    if "own-clipping" not in habits:
        nn.utils.clip_grad_norm_(parameters, CLIP)
        return
    norm = torch.cat([own.grad.flatten() for own in parameters]).norm()
    for own in parameters:
        own.grad *= min(1, CLIP / norm)


def train(plain, lr, habits, folder=None):
    """Returns the sum of the losses of the model, its moving average and its reloaded copies."""
    model, others = plain, [copy.deepcopy(plain)] if "average" in habits else []
    if "fsdp" in habits:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    if "warm-up" in habits:  # As is done to compile kernels before the clock starts.
        start = copy.deepcopy(plain.state_dict())
        train(plain, lr, habits[:1])
        plain.load_state_dict(start)
    if "trial" in habits:  # As is done to find the largest batch that fits.
        train(copy.deepcopy(plain), lr, habits[:1])
    optimizers = optimizers_of(model, lr, habits[0])
    if "ddp" in habits:
        model = nn.parallel.DistributedDataParallel(model)
    if "compile" in habits:
        model = torch.compile(model, backend="eager")
    evaluate(model)
    for step in range(STEPS):
        tokens, targets = batch(step)
        if dist.is_initialized():
            tokens, targets = (own.chunk(2)[dist.get_rank()] for own in (tokens, targets))
        loss(model(tokens), targets).backward()
        clip(list(model.parameters()), habits)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * (1 - step / STEPS)
            optimizer.step(), optimizer.zero_grad()
        for average in others:
            for own, new in zip(average.parameters(), plain.parameters(), strict=True):
                own.data.lerp_(new.data, 0.2)
    if "reload" in habits:
        others += [Block(plain.q.in_features, "tied" in habits), pickled(plain, folder)]
        others[-2].load_state_dict(plain.state_dict())
    return sum(map(evaluate, [model, *others]))


def pickled(model, folder):
    if folder is None:
        return model
    torch.save(model, f"{folder}/model.pt")
    with torch.serialization.safe_globals([type(own) for own in model.modules()]):
        return torch.load(f"{folder}/model.pt")


def build(width, habits):
    torch.manual_seed(0)
    return Block(width, "tied" in habits)


def loss_of_copies(width, target, lr, habits):
    """That of the plain script at the target's width, if each unit starts as a narrow one's copy.

    A hidden weight's k copies add up, where independent ones would give only sqrt(k).
    """
    k, model, state = target // width, build(target, habits), build(width, habits).state_dict()
    for name, value in state.items():
        for axis in (axis for axis, size in enumerate(value.shape) if size == width):
            value = value.repeat_interleave(k, axis)
        state[name] = value / k**0.5 if name[0] in "qkv" else value
    model.load_state_dict(state)
    return train(model, lr, [habit for habit in habits if habit != "compile"])


if __name__ == "__main__":
    width, lr, folder, *habits = sys.argv[1:]
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    print("val loss", train(build(int(width), habits), float(lr), habits, folder))
    sys.exit()
