"""Small models whose layouts tempt a converter to misread them. Each takes a width."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH = 24, 8


def mlp(width):
    return nn.Sequential(
        nn.Linear(6, width),
        nn.ReLU(),
        nn.Linear(width, 2 * width),
        nn.ReLU(),
        nn.Linear(2 * width, 3),
    )


def conv_net(width):
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(width, width, 3, padding=1, groups=width),
        nn.ConvTranspose2d(width, width, 1),
        nn.GELU(),
        nn.ConvTranspose2d(width, width, 1, groups=width),
        nn.ConvTranspose2d(width, 5, 1),
    )


class RawParameters(nn.Module):
    """A position table and a readout of one and the same shape, and no layers."""

    def __init__(self, width):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(VOCABULARY, width))
        self.mix = nn.Parameter(torch.randn(width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(width, 2 * width) / width**0.5)
        self.head = nn.Parameter(torch.randn(VOCABULARY, width) / width**0.5)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        x = F.linear(F.gelu(x @ self.mix), self.down)
        return torch.einsum("btd,vd->btv", x, self.head)


class Tied(nn.Module):
    def __init__(self, width, functional=False):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.mix = nn.Linear(width, width)
        self.head = None if functional else nn.Linear(width, VOCABULARY, bias=False)
        if self.head:
            self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.2)

    def forward(self, tokens):
        x = torch.tanh(self.mix(self.tokens(tokens)))
        return self.head(x) if self.head else x @ self.tokens.weight.T


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 12)
        self.lstm = nn.LSTM(12, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.tokens(tokens))[0])


class TorchEncoder(nn.Module):
    """Two heads at every width, in layers that have no attention scale to set."""

    def __init__(self, width, depth=1, norm_first=True):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 2, 2 * width, dropout=0.0, batch_first=True, norm_first=norm_first
                )
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens)))


class Attention(nn.Module):
    """Attention as people write it; ``style`` says where its scale comes from."""

    def __init__(self, width, style, heads=2, kv_heads=None):
        super().__init__()
        self.n_head, self.style, size = heads, style, width // heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, size * (kv_heads or heads), bias=False)
        self.value = nn.Linear(width, size * (kv_heads or heads))
        self.out = nn.Linear(width, width)
        if kv_heads:
            self.head_dim = size
        if style in ("attribute", "unread attribute"):
            self.scale = size**-0.5
        if style == "divisor":
            self.norm_factor = size**0.5

    def forward(self, x):
        size = x.shape[-1] // self.n_head
        layers = (self.query, self.key, self.value)
        q, k, v = (layer(x).unflatten(-1, (-1, size)).transpose(1, 2) for layer in layers)
        if self.style in ("sdpa", "unread attribute"):
            y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        else:
            scale = getattr(self, "scale", 1 / getattr(self, "norm_factor", size**0.5))
            y = (q @ k.mT * scale).softmax(-1) @ v
        return x + self.out(y.transpose(1, 2).flatten(2))


def attender(width, style="sdpa", **options):
    attention = Attention(width, style, **options)
    return nn.Sequential(nn.Embedding(VOCABULARY, width), attention, nn.Linear(width, VOCABULARY))


def multi_query(width):
    """More heads at each width, and one key-value head for all of them."""
    return attender(width, heads=width // 8, kv_heads=1)


def tokens(rows=4, seed=0):
    return torch.randint(VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
