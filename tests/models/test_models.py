import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mupcheck.models import MODELS, gpt, images, llama, moe, text, vectors
from mupcheck.models.losses import cross_entropy

DATA = {"mlp": vectors, "resnet": images, "gpt": text, "llama": text, "moe": text}
TRANSFORMERS = ["gpt", "llama", "moe"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_layers_hold_every_parameter_once_and_compose_to_the_model(name):
    model = MODELS[name](32, depth=3)
    x, _ = DATA[name]().batch(0, 4)
    stages = torch.nn.Sequential(*model.layers())
    assert set(model.layers()) <= set(model.modules())
    assert len(set(model.layers())) == len(model.layers())
    assert set(stages.parameters()) == set(model.parameters())
    assert_close(stages(x), model(x))


@pytest.mark.parametrize(
    ("name", "chance", "bound"),
    [("mlp", 2.30, 1.0), ("resnet", 2.30, 1.0), *[(name, 5.55, 3.2) for name in TRANSFORMERS]],
)
def test_learns_its_task(name, chance, bound):
    model, data = MODELS[name](32, depth=1), DATA[name]()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    x, y = data.batch(0, 64, "validation")
    assert cross_entropy(model(x), y).item() == pytest.approx(chance, abs=0.5)
    for step in range(80):
        inputs, targets = data.batch(step, 16)
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert cross_entropy(model(x), y) < bound


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_token_affects_only_itself_and_what_follows(name):
    model = MODELS[name](32)
    tokens = torch.arange(8)[None]
    changed = tokens.index_fill(1, torch.tensor([4]), 99)
    moved = (model(tokens) - model(changed)).abs().amax(dim=-1)[0] > 1e-5
    assert moved.tolist() == [False] * 4 + [True] * 4


def test_attention_follows_its_scaling_attribute():
    attention = gpt.Attention(8, head_dim=8, bias=False)
    attention.scaling = 0.9
    x = torch.randn(1, 5, 8)
    query, key, value = (x[0] @ attention.qkv.weight.T).chunk(3, dim=-1)
    logits = 0.9 * query @ key.T + torch.full((5, 5), -torch.inf).triu(1)
    assert_close(attention(x)[0], attention.out(logits.softmax(-1) @ value))


def test_llama_matches_the_transformers_implementation():
    transformers = pytest.importorskip("transformers")
    ours = llama.build(64, depth=2)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    theirs = transformers.LlamaForCausalLM(config)
    pairs = [(ours.embed, theirs.model.embed_tokens), (ours.head, theirs.lm_head)]
    for block, layer in zip(ours.blocks, theirs.model.layers, strict=True):
        for name in ("query", "key", "value", "out"):
            pairs.append((getattr(block.attn, name), getattr(layer.self_attn, f"{name[0]}_proj")))
        for name in ("gate", "up", "down"):
            pairs.append((getattr(block.mlp, name), getattr(layer.mlp, f"{name}_proj")))
    for source, target in pairs:
        target.weight = source.weight
    tokens, _ = text().batch(0, 2)
    assert_close(ours(tokens), theirs(tokens).logits)


def test_mixture_equals_a_dense_sum_over_the_chosen_experts():
    mixture = moe.Mixture(8, 8, experts=4, top_k=2)
    x = torch.randn(2, 5, 8)
    gates = F.softmax(mixture.router(x), dim=-1)
    gates = gates * (gates > gates.median(dim=-1, keepdim=True).values)
    dense = sum(gates[..., [i]] * expert(x) for i, expert in enumerate(mixture.experts))
    assert_close(mixture(x), dense)


def test_an_idle_expert_still_gets_a_gradient():
    mixture = moe.Mixture(8, 8, experts=4, top_k=1)
    mixture(torch.randn(1, 1, 8)).sum().backward()
    assert sum(bool(expert.up.weight.grad.any()) for expert in mixture.experts) == 1
    assert mixture.router.weight.grad.any()


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_options(name):
    build = MODELS[name]
    assert [build(width).blocks[0].attn.head_dim for width in (32, 64)] == [16, 16]
    assert [build(width, heads=2).blocks[0].attn.head_dim for width in (32, 64)] == [16, 32]
    untied, tied = (sum(p.numel() for p in build(32, tied=t).parameters()) for t in (False, True))
    assert untied - tied == 256 * 32


@pytest.mark.parametrize(
    ("name", "width", "options", "message"),
    [
        ("gpt", 40, {}, "not a multiple of head_dim=16"),
        ("gpt", 32, {"heads": 2, "head_dim": 16}, "not both"),
        ("llama", 48, {}, "3 query heads"),
        ("llama", 30, {"heads": 2}, "even head size"),
        ("moe", 32, {"top_k": 5}, "between 1 and experts=4"),
    ],
)
def test_impossible_sizes_are_refused(name, width, options, message):
    with pytest.raises(ValueError, match=message):
        MODELS[name](width, **options)
