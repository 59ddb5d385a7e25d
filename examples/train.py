"""An ordinary training script, which knows nothing of muP or of mupcheck. The tutorial uses it.

It trains a one-block transformer on the bytes of Python's language reference.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--out", default=".", help="the folder of the checkpoint")
args = parser.parse_args()

CONTEXT, HEAD_SIZE = 16, 8


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256, bias=False)
        self.norm1, self.norm2, self.norm3 = (nn.RMSNorm(width) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(self.norm2(x))))
        return self.head(self.norm3(x))


def loss_on(windows):
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
windows = text.long().unfold(0, CONTEXT + 1, CONTEXT)
training, validation = windows[1::2], windows[::200]

torch.manual_seed(0)
model = Transformer(args.width)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.1)

for step in range(args.steps):
    for group in optimizer.param_groups:  # A short warm-up, and then a linear decay.
        group["lr"] = args.lr * min((step + 1) / 5, 1) * (1 - step / args.steps)
    loss_on(training[torch.randint(len(training), (16,))]).backward()
    optimizer.step()
    optimizer.zero_grad()

with torch.no_grad():
    print(f"val loss {loss_on(validation):.4f}")
torch.save(model.state_dict(), f"{args.out}/model.pt")
