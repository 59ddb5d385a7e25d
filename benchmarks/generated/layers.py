"""Layers that declare their parameters. The case then draws those, and sets the multipliers."""

import torch
import torch.nn.functional as F
from torch import nn

from .scaling import Weight


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.declared = {}
        self.multiplier = 1.0

    def declare(self, name, shape, **about):
        self.declared[name] = Weight(**about)
        self.register_parameter(name, nn.Parameter(torch.empty(shape)))


class Linear(Layer):
    """`style` has what all the layers of a model share: biases, norms, the multipliers' place."""

    def __init__(self, style, role, fan_in, fan_out, *, bias=True, gain=1.0, is_normed=False):
        super().__init__()
        self.place = style.multiplier_on
        self.declare(
            "weight",
            (fan_out.n, fan_in.n),
            role=role,
            fan_in=fan_in.ratio,
            fan_out=fan_out.ratio,
            std=gain * (fan_in.n / fan_in.ratio) ** -0.5,
            is_matrix=True,
            takes_multiplier=True,
            is_normed=is_normed,
        )
        if bias and style.bias_std is not None and not is_normed:
            role = "fixed" if fan_out.ratio == 1 else "vector"
            std = fan_in.n**-0.5 if style.bias_std == "torch's" else style.bias_std
            self.declare("bias", fan_out.n, role=role, fan_out=fan_out.ratio, std=std)
        else:
            self.bias = None

    def forward(self, x):
        if self.place == "input":
            return F.linear(x * self.multiplier, self.weight, self.bias)
        if self.place == "weight":
            return F.linear(x, self.weight * self.multiplier, self.bias)
        y = F.linear(x, self.weight) * self.multiplier
        return y if self.bias is None else y + self.bias


class Convolution(Layer):
    """Causal, over three positions of each channel alone or of all."""

    def __init__(self, width, is_depthwise):
        super().__init__()
        self.groups = width.n if is_depthwise else 1
        fan_in = 1.0 if is_depthwise else width.ratio
        self.declare(
            "weight",
            (width.n, width.n // self.groups, 3),
            role="input" if is_depthwise else "hidden",
            fan_in=fan_in,
            fan_out=width.ratio,
            std=(3 * width.n / self.groups / fan_in) ** -0.5,
            takes_multiplier=True,
        )

    def forward(self, x):
        y = F.conv1d(F.pad(x.transpose(1, 2), (2, 0)), self.weight, groups=self.groups)
        return y.transpose(1, 2) * self.multiplier


class Embedding(Layer):
    def __init__(self, rows, width):
        super().__init__()
        about = {"role": "input", "fan_out": width.ratio, "std": 1.0, "takes_multiplier": True}
        self.declare("weight", (rows, width.n), **about)

    def forward(self, tokens):
        return F.embedding(tokens, self.weight) * self.multiplier


class Gain(Layer):
    def __init__(self, size, start=1.0):
        super().__init__()
        role = "fixed" if size.ratio == 1 else "vector"
        self.declare("weight", size.n, role=role, fan_out=size.ratio, mean=start)

    def forward(self, x):
        return x * self.weight


class Norm(Gain):
    def __init__(self, kind, size):
        super().__init__(size)
        self.kind = kind

    def forward(self, x):
        if self.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], self.weight)
        if self.kind == "group":
            return F.group_norm(x.flatten(0, 1), 4, self.weight).view_as(x)
        if self.kind == "batch":
            return F.batch_norm(x.flatten(0, 1), None, None, self.weight, training=True).view_as(x)
        if self.kind == "rms":
            return F.rms_norm(x.float(), x.shape[-1:], self.weight, 1e-6)
        return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def norm(style, size):
    return Norm(style.norm, size) if style.norm else nn.Identity()


class WeightNormedReadout(Layer):
    """Rows of unit length have entries of 1/sqrt(m), so a gain of 1/sqrt(m) makes a readout."""

    def __init__(self, width, outputs):
        super().__init__()
        self.declare("gain", (outputs, 1), role="fixed", mean=1.0, implied=width.ratio**0.5)
        about = {"role": "readout", "fan_in": width.ratio, "implied": 1 / width.ratio}
        self.declare("weight", (outputs, width.n), std=0.2, is_normed=True, **about)

    def forward(self, x):
        return F.linear(x, self.gain * self.weight / self.weight.norm(dim=1, keepdim=True))
