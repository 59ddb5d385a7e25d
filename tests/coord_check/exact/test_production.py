"""What production stacks do differently: fused losses and kernels, masters, slices, 8-bit state."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, kinds, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mupcheck._base.sharding import part_of, whole_of
from mupcheck.coord_check import DDPEngine

exact = partial(run, widths=(32, 128), method="exact", steps=3)


def outcome(report):
    return report.verdict, [(own.kind, own.names, own.is_tried) for own in report.findings]


PASS = ("pass", [])
UNSCALED_HEAD = ("fail", [("readout-multiplier-missing", ("head.weight",), True)])


def assert_hidden_rate_is_found(network=Net, optimizer=adam, **options):
    assert outcome(exact(network, optimizer=optimizer, **options)) == PASS
    (finding,) = exact(network, optimizer=partial(optimizer, hidden=-0.5), **options).findings
    assert (finding.names, finding.is_tried) == (("hidden.weight",), True)
    assert finding.exponent == pytest.approx(0.5, abs=0.02)


class Headless(Net):
    """Its pairs of units make copies lie otherwise inside it than in its output."""

    def __init__(self, width, power=0):
        super().__init__(width)
        self.power = power

    def forward(self, x):
        pairs = self.stem(x).unflatten(-1, (-1, 2)).softmax(-1).flatten(-2)
        return self.hidden(pairs - 0.5).tanh() / self.m**self.power


def in_chunks(model, hidden, labels):
    chunks = [part.detach().requires_grad_() for part in hidden.chunk(2)]
    for chunk, own in zip(chunks, labels.chunk(2), strict=True):
        (F.cross_entropy(model.head(chunk), own) / 2).backward()
    hidden.backward(torch.cat([chunk.grad for chunk in chunks]))


def from_the_weight(model, hidden, labels):
    F.cross_entropy(hidden @ model.head.weight.T, labels).backward()


def with_loss(backward, power):
    def step(model, optimizer, batch):
        backward(model, model(batch[0]) / model.m**power, batch[1])
        optimizer.step()
        optimizer.zero_grad()

    return {"step": step, "loss": None}


@pytest.mark.parametrize("backward", [in_chunks, from_the_weight])
def test_a_head_that_the_loss_applies(backward):
    assert outcome(exact(partial(Headless, power=1), **with_loss(backward, 0))) == PASS
    assert outcome(exact(Headless, **with_loss(backward, 1))) == PASS
    report = exact(Headless, **with_loss(backward, 0))
    assert (kinds(report.findings), report.findings[0].names) == (
        ["readout-multiplier-missing"],
        ("head.weight",),
    )


class FusedLoss(torch.autograd.Function):
    """No mode sees its logits, as none sees into Triton."""

    @staticmethod
    def forward(context, hidden, weight, labels, scale):
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            inputs = [own.detach().requires_grad_() for own in (hidden, weight)]
            loss = F.cross_entropy(scale * F.linear(*inputs), labels)
            context.gradients = torch.autograd.grad(loss, inputs)
        return loss.detach()

    @staticmethod
    def backward(context, signal):
        return *(signal * own for own in context.gradients), None, None


class WithFusedLoss(Headless):
    def __init__(self, width, power=0, inside=0):
        super().__init__(width, power)
        self.inside = inside

    def forward(self, x, labels):
        return FusedLoss.apply(super().forward(x), self.head.weight, labels, self.m**-self.inside)


def test_a_fused_loss_is_a_readout():
    assert outcome(exact(partial(WithFusedLoss, power=1), loss=None)) == PASS
    assert outcome(exact(partial(WithFusedLoss, inside=1), loss=None)) == PASS
    assert outcome(exact(WithFusedLoss, loss=None)) == UNSCALED_HEAD


class Dropping(torch.autograd.Function):
    @staticmethod
    def forward(context, x, dropout_p, other_rate):
        context.mask = torch.rand(x.shape) >= dropout_p + other_rate
        return x * context.mask

    @staticmethod
    def backward(context, signal):
        return signal * context.mask, None, None


def test_a_kernels_dropout_is_switched_off_or_named():
    def build(rates, width):
        model = Net(width)
        model.hidden.register_forward_hook(lambda _, args, out: Dropping.apply(out, *rates))
        return model

    assert outcome(exact(partial(build, (0.3, 0.0)))) == PASS
    (finding,) = exact(partial(build, (0.0, 0.3))).findings
    assert (finding.kind, finding.names) == ("no-twin", ("hidden",))
    assert "dropout" in finding.summary


class IntoMainGrad(torch.autograd.Function):
    """Megatron's fused accumulation hands autograd uninitialized memory."""

    @staticmethod
    def forward(context, x, weight):
        context.x, context.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(context, signal):
        weight = context.weight
        weight.main_grad += signal.T.float() @ context.x.float()
        weight.grad_added_to_main_grad = True
        return signal @ weight, torch.randn_like(weight)


def as_megatron(width):
    model = Net(width).bfloat16()
    model.hidden.forward = lambda x: IntoMainGrad.apply(x, model.hidden.weight)
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        parameter.grad_added_to_main_grad = False
    return model


def adam_on_masters(model, **options):
    optimizer = adam(model, lr=1e-3, **options)
    for group in optimizer.param_groups:
        for at, parameter in enumerate(group["params"]):
            group["params"][at] = parameter.main_param = parameter.detach().float()
    return optimizer


def megatrons_step(model, optimizer, batch):
    for x, labels in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
        F.cross_entropy(model(x.bfloat16()).float(), labels).backward()
    for p in model.parameters():
        p.main_param.grad = p.main_grad.clone() if p.grad_added_to_main_grad else p.grad.float()
    optimizer.step()
    for p in model.parameters():
        p.data.copy_(p.main_param)
        p.grad, p.main_grad = None, p.main_grad.zero_()


def test_masters_and_main_grad():
    assert_hidden_rate_is_found(as_megatron, adam_on_masters, step=megatrons_step, loss=None)


class AdamInBytes(torch.optim.Optimizer):
    """Keeps the second moment of tensors from this size on in bytes, with one scale for each."""

    def __init__(self, params, lr, eps=1e-8, least_size=0):
        super().__init__(params, {"lr": lr, "eps": eps, "least_size": least_size})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                mean = 0.9 * state.get("mean", p.grad) + 0.1 * p.grad
                square = (
                    0.9 * state.get("square", p.grad**2) * state.get("unit", 1) + 0.1 * p.grad**2
                )
                p -= group["lr"] * mean / (square.sqrt() + group["eps"])
                state.update(mean=mean, square=square)
                if p.numel() >= group["least_size"]:
                    unit = float(square.max()) / 15
                    state.update(square=(square / unit).to(torch.uint8), unit=unit)


class WithRareInputs(Net):
    def forward(self, x):
        return super().forward(x * (x[0] > 0))


@pytest.mark.parametrize("least_size", [0, 4096])
def test_a_state_of_few_bits(least_size):
    optimizer = partial(adam, kind=AdamInBytes, least_size=least_size)
    assert_hidden_rate_is_found(WithRareInputs, optimizer)


def test_every_pass_runs_in_the_loops_own_context():
    inside = []

    class NeedsContext(Headless):
        def forward(self, x):
            assert inside
            return self.head(super().forward(x))

    def step(model, optimizer, batch):
        with contextlib.ExitStack() as stack:
            inside.append(True)
            stack.callback(inside.clear)
            F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert outcome(exact(NeedsContext, step=step, loss=None)) == UNSCALED_HEAD


def test_tf32_by_the_new_switch(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert outcome(exact()) == PASS


class Split(Headless):
    """Each rank has some of the pairs, and an inner size that is in no whole ratio."""

    def __init__(self, width, power):
        super().__init__(width, power)
        inner = {32: 44, 128: 170}[width]
        self.up, self.down = nn.Linear(width, inner, False), nn.Linear(inner, width, False)
        plan = dict.fromkeys(("stem", "up"), ColwiseParallel)
        plan |= dict.fromkeys(("hidden", "down"), RowwiseParallel)
        plan = {name: style() for name, style in plan.items()}
        parallelize_module(self, init_device_mesh("cpu", (2,)), plan)

    def forward(self, x):
        pairs = self.stem(x).unflatten(-1, (-1, 2)).softmax(-1).flatten(-2)
        x = self.down(self.up(self.hidden(pairs - 0.5)).tanh())
        return self.head(x / self.m**self.power)


def split_outcomes():
    def optimizer(model):
        hidden = [model.hidden.weight, model.up.weight, model.down.weight]
        rest = [*model.stem.parameters(), model.head.weight]
        groups = [{"params": rest}, {"params": hidden, "lr": 0.01 / model.m}]
        return torch.optim.Adam(groups, lr=0.01, foreach=False)

    options = {"optimizer": optimizer, "engine": DDPEngine(precision="bf16"), "device": None}
    options["steps"] = 2
    return [outcome(exact(partial(Split, power=power), **options)) for power in (1, 0)]


def test_tensor_parallelism(two_ranks):
    assert two_ranks(split_outcomes) == [[PASS, UNSCALED_HEAD]] * 2


def with_head_in_a_shared_unit():
    def build(width):
        model = Headless(width, power=1)
        options = {"mesh": init_device_mesh("cpu", (2,)), "reshard_after_forward": False}
        fully_shard([model.hidden, model.head], **options)
        return fully_shard(model, **options)

    class Chunked(DDPEngine):
        def start(self, model, optimizer, objective):
            def loss(model, batch):
                return F.cross_entropy(model.head(model(batch[0])), batch[1])

            return super().start(model, optimizer, loss)

    return outcome(exact(build, engine=Chunked(), device=None))


def test_a_head_that_fsdp_gathers_with_another_layer(two_ranks):
    assert two_ranks(with_head_in_a_shared_unit) == [PASS] * 2


def slices_and_wholes():
    """As FSDP leaves a column-parallel weight, where a module's operations get plain slices."""
    mesh, value = init_device_mesh("cpu", (1, 2)), torch.arange(15.0).view(5, 3)
    own = value.chunk(2)[torch.distributed.get_rank()]
    split = distribute_tensor(value, mesh, [Shard(0), Shard(0)])
    replicated = distribute_tensor(value, mesh, [Shard(0), Replicate()])
    return [
        torch.equal(whole_of(split, own), value),
        torch.equal(part_of(split, own, 2 * value), 2 * own),
        torch.equal(whole_of(replicated, value), value),
    ]


def test_a_ranks_slice_of_a_dtensor(two_ranks):
    assert two_ranks(slices_and_wholes) == [[True] * 3] * 2
