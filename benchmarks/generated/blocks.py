"""Residual branches. Each draws its own options from `rng`, the same at every width."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from .layers import Convolution, Gain, Layer, Linear, Norm
from .scaling import Size

ACTIVATIONS = [F.relu, F.gelu, F.silu, torch.tanh, lambda x: F.relu(x).square()]


def last_layer(style, fan_in, width):
    return Linear(style, "hidden", fan_in, width, gain=0.0 if style.zero_branches else 0.7)


def inner_size(rng, width):
    """A multiple of the width, or Llama's rounded size, scaled by its own ratio or the width's."""
    if rng.random() < 0.5:
        return width * rng.choice([1, 2, 3])
    unit = rng.choice([8, 32, 64])
    n, base = (unit * math.ceil(8 * w / 3 / unit) for w in (width.n, round(width.n / width.ratio)))
    return Size(n, rng.choice([n / base, width.ratio]))


class Mlp(nn.Module):
    def __init__(self, rng, style, width):
        super().__init__()
        inner, self.act = inner_size(rng, width), rng.choice(ACTIVATIONS)
        self.up = Linear(style, "hidden", width, inner)
        self.down = last_layer(style, inner, width)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Glu(nn.Module):
    def __init__(self, rng, style, width):
        super().__init__()
        inner, is_fused = inner_size(rng, width), rng.random() < 0.5
        self.gate = None if is_fused else Linear(style, "hidden", width, inner)
        self.up = Linear(style, "hidden", width, inner * (2 if is_fused else 1))
        self.down = last_layer(style, inner, width)

    def forward(self, x):
        gate, up = (self.gate(x), self.up(x)) if self.gate else self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Heads(nn.Module):
    """Either their number grows or their size does. `scale` is right, until a fault changes it."""

    def __init__(self, rng, width):
        super().__init__()
        base = round(width.n / width.ratio)
        count, self.grows = rng.choice([2, 4]), rng.random() < 0.5
        self.size = Size(width.n // count, width.ratio) if self.grows else Size(base // count)
        self.scale = (base // count) ** -0.5 / self.size.ratio

    def split(self, x):
        return x.unflatten(-1, (-1, self.size.n)).transpose(1, 2)


class Attention(Heads):
    def __init__(self, rng, style, width):
        super().__init__(rng, width)
        self.is_written_out, self.has_rotary = rng.random() < 0.5, rng.random() < 0.4
        self.layout = rng.choice(["fused", "apart", "grouped", "normed"])
        if self.layout == "fused":
            self.qkv = Linear(style, "hidden", width, width * 3, bias=False)
        else:
            shared = Size(width.n // 2, width.ratio) if self.layout == "grouped" else width
            about = {"bias": False, "is_normed": self.layout == "normed"}
            self.q = Linear(style, "hidden", width, width, **about)
            self.k = Linear(style, "hidden", width, shared, **about)
            self.v = Linear(style, "hidden", width, shared)
        self.out = last_layer(style, width, width)

    def forward(self, x):
        is_fused = self.layout == "fused"
        parts = self.qkv(x).chunk(3, -1) if is_fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = map(self.split, parts)
        if self.layout == "normed":
            q, k = (F.rms_norm(own, own.shape[-1:], eps=1e-6) for own in (q, k))
        if self.has_rotary:
            q, k = rotated(q), rotated(k)
        if self.layout == "grouped":
            k, v = (own.repeat_interleave(2, 1) for own in (k, v))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        if not self.is_written_out:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        return (q @ k.mT * self.scale).masked_fill(later, -math.inf).softmax(-1) @ v


def rotated(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 100 ** -(torch.arange(half) / half)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class LinearAttention(Heads):
    """With a running state, in a loop over positions."""

    def __init__(self, rng, style, width):
        super().__init__(rng, width)
        self.q, self.k, self.v = (Linear(style, "hidden", width, width) for _ in range(3))
        self.out = last_layer(style, width, width)

    def forward(self, x):
        q, k, v = (self.split(layer(x)) for layer in (self.q, self.k, self.v))
        state, outputs = 0, []
        for query, key, value in zip(q.unbind(2), k.unbind(2), v.unbind(2), strict=True):
            state = 0.7 * state + key[..., :, None] * value[..., None, :]
            outputs.append((query[..., None, :] @ state).flatten(1))
        return self.out(torch.stack(outputs, 1) * self.scale)


class Convolutional(nn.Module):
    def __init__(self, rng, style, width):
        super().__init__()
        self.conv, self.act = Convolution(width, rng.random() < 0.5), rng.choice(ACTIVATIONS)
        self.out = last_layer(style, width, width)

    def forward(self, x):
        return self.out(self.act(self.conv(x)))


class GatedRecurrence(nn.Module):
    def __init__(self, rng, style, width):
        super().__init__()
        self.gate, self.value = (Linear(style, "hidden", width, width) for _ in range(2))
        self.gain = Gain(width, 0.5)

    def forward(self, x):
        states = [0]
        for gate, value in zip(self.gate(x).unbind(1), self.value(x).unbind(1), strict=True):
            states.append(states[-1] + gate.sigmoid() * (value.tanh() - states[-1]))
        return self.gain(torch.stack(states[1:], 1))


class Mixture(nn.Module):
    """A fixed number of experts, of which each token takes two."""

    def __init__(self, rng, style, width):
        super().__init__()
        self.router = Linear(style, "inner", width, Size(3), bias=False)
        self.experts = nn.ModuleList(last_layer(style, width, width) for _ in range(3))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        gates = shares.new_zeros(*x.shape[:-1], 3).scatter(-1, chosen, shares)
        outputs = torch.stack([expert(x).tanh() for expert in self.experts], -1)
        return (outputs * gates[..., None, :]).sum(-1)


class Bottleneck(nn.Module):
    """Through a fixed size, as an adapter goes."""

    def __init__(self, rng, style, width):
        super().__init__()
        self.down = Linear(style, "inner", width, Size(8), bias=False)
        self.up = Linear(style, "input", Size(8), width)

    def forward(self, x):
        return self.up(self.down(x))


class Latent(nn.Module):
    """Through a norm of a fixed size, as the keys and values of latent attention go."""

    def __init__(self, rng, style, width):
        super().__init__()
        self.down = Linear(style, "latent", width, Size(8), is_normed=True)
        self.norm = Norm(rng.choice(["rms", "written out"]), Size(8))
        self.up = Linear(style, "input", Size(8), width)
        self.out = last_layer(style, width, width)

    def forward(self, x):
        return self.out(F.gelu(self.up(self.norm(self.down(x)))))


class Sandwich(nn.Module):
    """With a norm after the branch."""

    def __init__(self, rng, style, width):
        super().__init__()
        self.up = Linear(style, "hidden", width, width * 2)
        self.down = Linear(style, "hidden", width * 2, width, is_normed=True)
        self.after = Norm(rng.choice(["rms", "layer", "group"]), width)

    def forward(self, x):
        return self.after(self.down(F.gelu(self.up(x))))


class Excitation(nn.Module):
    """A gate from the mean over positions, and one learned number on the whole branch."""

    def __init__(self, rng, style, width):
        super().__init__()
        squeezed = Size(width.n // 4, width.ratio)
        self.down, self.up = (
            Linear(style, "hidden", *s) for s in pairwise([width, squeezed, width])
        )
        self.gain = Gain(Size(1), 0.5)

    def forward(self, x):
        return self.gain(x * self.up(F.silu(self.down(x.mean(1, keepdim=True)))).sigmoid())


class StateSpace(Layer):
    """Each channel decays at its own rate, which is learned as a logarithm."""

    def __init__(self, rng, style, width):
        super().__init__()
        self.declare("log_rate", width.n, role="vector", fan_out=width.ratio, mean=-1.0)
        self.into, self.out = (
            Linear(style, "hidden", width, width * 2),
            last_layer(style, width, width),
        )

    def forward(self, x):
        values, gates = self.into(x).chunk(2, -1)
        kept, states = (-self.log_rate.exp()).exp(), [0]
        for value in values.unbind(1):
            states.append(kept * states[-1] + value)
        return self.out(torch.stack(states[1:], 1) * F.silu(gates))


class SlicedGate(nn.Module):
    """A gate that reads the first few channels, which tells a twin's copies apart."""

    def __init__(self, rng, style, width):
        super().__init__()
        self.gate, self.out = (
            Linear(style, "input", Size(6), width),
            last_layer(style, width, width),
        )

    def forward(self, x):
        return self.out(x * self.gate(x[..., :6]).sigmoid())


BLOCKS = {
    "mlp": Mlp,
    "glu": Glu,
    "attention": Attention,
    "linear attention": LinearAttention,
    "convolution": Convolutional,
    "recurrence": GatedRecurrence,
    "mixture": Mixture,
    "bottleneck": Bottleneck,
    "latent": Latent,
    "sandwich": Sandwich,
    "excitation": Excitation,
    "state space": StateSpace,
    "sliced gate": SlicedGate,
}
WITHOUT_TWIN = {"sliced gate"}
