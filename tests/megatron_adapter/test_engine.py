"""DeepSpeed on two real ranks, against one process of plain torch."""

import gc
import sys
import warnings
import weakref
from contextlib import closing
from functools import partial

import engine_cases as cases
import mup
import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn

from mupcheck.coord_check import TorchEngine, check
from mupcheck.megatron_adapter import DeepSpeedEngine
from mupcheck.models.losses import cross_entropy

LAYOUTS = {
    "zero0": {},
    "zero1": {"zero_stage": 1},
    "zero2": {"zero_stage": 2},
    "zero3": {"zero_stage": 3},
    "pipeline": {"pipeline_stages": 2, "accumulation": 2},
    "pipeline-zero1": {"pipeline_stages": 2, "zero_stage": 1},
    "offload2": {"zero_stage": 2, "offload": True},
    "offload3": {"zero_stage": 3, "offload": True},
}
MAIN = ["zero0", "zero1", "zero2", "zero3", "pipeline"]
FACTORS = ["multiplier", "inner_multiplier", "fan_in", "fan_out", "size", "init_rms", "built_lr"]


def engine_of(layout, **options):
    return DeepSpeedEngine(**LAYOUTS[layout] | options)


def record(layout, name, optimizer, **options):
    return cases.record(engine_of(layout, **options), name, optimizer)


@pytest.mark.parametrize("layout", MAIN)
def test_rows_are_those_of_plain_torch(two_ranks, layout):
    first, second = two_ranks(record, layout, "gpt", "adamw")
    assert first.equals(second)
    assert cases.worst_error(first, cases.plain_record(), cases.EXACT + FACTORS) < 1e-4


class ReturnsBias(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight), self.bias


class AddsBiasLater(nn.Module):
    """As Megatron's layers do, so that the bias is used outside the module that holds it."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(32, 16), nn.Linear(16, 10)
        self.block = nn.Sequential(ReturnsBias(16, 16))

    def forward(self, x):
        output, bias = self.block(self.stem(x))
        return self.head(output + bias.expand_as(output))


def record_late_bias(engine=None):
    return check(
        {16: AddsBiasLater},
        cases.data_for("mlp"),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        loss=cross_entropy,
        engine=engine or engine_of("zero3"),
        **{"steps": 2, "seeds": 1, "progress": False, "method": "statistical"},
    ).data.query("quantity in ('activation', 'update')")


def test_zero3_with_a_layer_that_returns_its_bias(two_ranks):
    rows, _ = two_ranks(record_late_bias)
    assert cases.worst_error(rows, record_late_bias(TorchEngine("cpu"))) < 1e-4


@pytest.mark.parametrize("layout", ["zero0", "pipeline", "pipeline-zero1", "offload2", "offload3"])
def test_accumulation_clipping_and_tied_weights_under_sgd(two_ranks, layout):
    rows, _ = two_ranks(record, layout, "tied", "sgd", accumulation=2, clip=0.1)
    plain = cases.plain_record("tied", "sgd", 0.1)
    assert cases.worst_error(rows, plain, cases.EXACT + FACTORS) < 1e-4


def recorded_in(precision, rows):
    """The backward signal is left out in fp16, where it holds the loss scale."""
    return rows.query("quantity != 'layer_gradient'") if precision == "fp16" else rows


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        ("zero0", "bf16"),
        ("zero3", "bf16"),
        ("zero0", "fp16"),
        ("zero2", "fp16"),
        ("pipeline", "fp16"),
    ],
)
def test_half_precision_updates_are_read_from_the_fp32_weights(two_ranks, layout, precision):
    """A norm's gain moves by 4e-5 here, which is a hundredth of bf16's spacing."""
    half, _ = two_ranks(record, layout, "gpt", "sgd", precision=precision, clip=0.1)
    plain = recorded_in(precision, cases.plain_record("gpt", "sgd", 0.1))
    assert cases.worst_error(half, plain, ["update", "gradient"]) < 0.05


def record_from_overflow():
    """The loss scale starts so high that the first several steps are skipped."""
    config = {"fp16": {"initial_scale_power": 24, "hysteresis": 1}}
    return record("zero1", "mlp", "sgd", precision="fp16", config=config)


def test_a_step_skipped_for_overflow_is_not_counted(two_ranks):
    half, _ = two_ranks(record_from_overflow)
    plain = recorded_in("fp16", cases.plain_record("mlp", "sgd"))
    assert cases.worst_error(half, plain, ["update", "loss"]) < 0.02


def verdicts(layout, **options):
    return cases.verdicts(engine_of(layout, **options))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("zero2", {}),
        ("pipeline", {}),
        ("zero3", {"precision": "bf16", "zero_init": True}),
    ],
    ids=str,
)
def test_verdict_and_culprit(two_ranks, layout, options):
    assert two_ranks(verdicts, layout, **options) == [cases.RIGHT_VERDICTS] * 2


def resume(layout, precision):
    return cases.losses_with_and_without_resuming(engine_of(layout, clip=1.0, precision=precision))


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        *((layout, "fp32") for layout in ["zero0", "zero3", "pipeline-zero1"]),
        *((layout, "bf16") for layout in ["zero0", "offload3", "pipeline"]),
        ("zero2", "fp16"),
    ],
)
def test_a_checkpoint_resumes_exactly(two_ranks, layout, precision):
    for straight, resumed in two_ranks(resume, layout, precision):
        assert resumed == straight
        tolerance = 1e-4 if precision == "fp32" else 0.02
        assert straight == pytest.approx(cases.plain_losses(), rel=tolerance)


def first_step(engine):
    with closing(cases.start(engine)) as run:
        step = run.step(cases.data_for("mlp")[0])
    return float(step.loss), float(step.gradient_norm)


def first_steps():
    half = [engine_of("zero0", clip=0.1, precision="fp16")]
    return [first_step(e) for e in [engine_of(layout, clip=0.1) for layout in MAIN] + half]


def test_a_step_reports_the_global_loss_and_gradient_norm(two_ranks):
    plain = first_step(TorchEngine("cpu", clip=0.1))
    for steps in two_ranks(first_steps):
        assert steps == [pytest.approx(plain, rel=2e-3)] * 6


def check_mup_package(models=None, **options):
    widths = {width: partial(cases.with_mup_package, width) for width in (32, 128, 512)}
    options = {
        "loss": cross_entropy,
        "steps": 2,
        "seeds": 2,
        "progress": False,
        "method": "statistical",
        **options,
    }
    return cases.summary(check(models or widths, cases.data_for("mlp"), **options))


def mu_adam(model):
    return mup.MuAdam(model.parameters(), lr=3e-3)


def warm_up(flat):
    engine = engine_of("zero1")
    from deepspeed.runtime.lr_schedules import WarmupLR

    def scheduler(optimizer):
        rates = 3e-3 if flat else [group["lr"] for group in optimizer.param_groups]
        return WarmupLR(optimizer, 0.0, rates, warmup_num_steps=2)

    def optimizer(model):
        built = mu_adam(model)
        built.param_groups.insert(0, built.param_groups[0] | {"params": [], "lr": 1.0})
        return built

    return check_mup_package(optimizer=optimizer, scheduler=scheduler, engine=engine, steps=4)


def test_warmuplr_flattening_the_groups_is_named(two_ranks):
    assert two_ranks(warm_up, True)[0] == ("fail", [("rates-overwritten", ("2.weight",))])
    assert two_ranks(warm_up, False)[0] == ("pass", [])


def check_ready_engines(config, **options):
    DeepSpeedEngine()  # In a script, deepspeed.init_distributed.
    import deepspeed

    def ready(width):
        model = cases.with_mup_package(width)
        settings = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, **config}
        return deepspeed.initialize(model=model, optimizer=mu_adam(model), config=settings)[0]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = check_mup_package({w: partial(ready, w) for w in (32, 128, 512)}, **options)
    return outcome, {str(w.message) for w in caught if "no effect" in str(w.message)}


def test_a_factory_may_return_a_ready_engine(two_ranks):
    assert two_ranks(check_ready_engines, {})[0] == (("pass", []), set())


def test_a_ready_engine_keeps_its_own_optimizer_and_scheduler(two_ranks):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-3}}}
    outcome, (warning,) = two_ranks(check_ready_engines, config, optimizer=print, steps=4)[0]
    assert outcome == ("fail", [("rates-overwritten", ("2.weight",))])
    assert "`optimizer`" in warning


class WithSpare(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 11), nn.Linear(11, 10), nn.Linear(3, 3))

    def forward(self, x):
        return self[1](self[0](x))


def record_odd_model(engine):
    return check(
        {11: WithSpare},
        cases.data_for("mlp"),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        loss=cross_entropy,
        engine=engine and engine_of(engine),
        parameter_statistics=["l2"],
        steps=2,
        seeds=1,
        progress=False,
        method="statistical",
    ).data


def test_unused_and_padded_parameters_under_zero3(two_ranks):
    sharded, _ = two_ranks(record_odd_model, "zero3")
    plain = record_odd_model(None)
    assert cases.worst_error(sharded, plain, [*cases.EXACT, "parameter"]) < 1e-4


def what_twenty_engines_leave():
    record("zero0", "mlp", "sgd")  # The first engine makes a copy of the world group, for good.
    from deepspeed import DeepSpeedEngine as Engine

    def hooks(model):
        return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())

    def groups():
        return len(dist.distributed_c10d._world.pg_map)

    def engines():
        gc.collect()
        return {thing for thing in gc.get_objects() if issubclass(type(thing), Engine)}

    def factory(width):  # A check also builds its narrowest model once to size it up.
        model = nn.Sequential(nn.Linear(32, width), nn.Linear(width, 10))
        seen.append(weakref.ref(model[0].weight))
        kept.extend([model] if width == 8 else [])
        return model

    seen, kept = [], []
    before, earlier = groups(), engines()
    for layout in ("pipeline", "zero3", "zero2", "zero1", "zero0"):
        check(
            {width: partial(factory, width) for width in (8, 10, 12, 14)},
            cases.data_for("mlp"),
            optimizer=lambda model: torch.optim.Adam(model.parameters()),
            loss=cross_entropy,
            engine=engine_of(layout),
            steps=2,
            seeds=1,
            max_seeds=1,
            progress=False,
            method="statistical",
        )
    first_step(engine_of("pipeline", clip=1.0))  # It ends on a step, where a check does not.
    left = {"hooks": sum(map(hooks, kept)), "groups": groups() - before}
    left["patches"] = int(nn.functional.linear is not torch._C._nn.linear)
    kept.clear()
    left["engines"] = len(engines() - earlier)
    return len(seen), left | {"weights": sum(reference() is not None for reference in seen)}


def test_twenty_engines_leave_nothing_alive(two_ranks):
    nothing = {"hooks": 0, "groups": 0, "patches": 0, "engines": 0, "weights": 0}
    assert two_ranks(what_twenty_engines_leave) == [(25, nothing)] * 2


def refusals():
    def message(layout, model, optimizer=torch.optim.Adam, **options):
        with pytest.raises(ValueError) as error:  # noqa: PT011 - the caller reads the message
            check(
                {8: model},
                cases.data_for("mlp"),
                optimizer=lambda model: optimizer(p for p in model.parameters() if p.ndim == 2),
                loss=cross_entropy,
                engine=engine_of(layout, **options),
                progress=False,
                method="statistical",
            )
        return str(error.value)

    def hooked():
        model = cases.with_mup_package(32)
        model.register_forward_hook(lambda module, args, output: output / 2)
        return model

    return [
        message("pipeline", WithSpare),
        message("pipeline", hooked),
        message("zero1", WithSpare, torch.optim.Muon),
        message("zero0", WithSpare, pipeline_stages=3),
    ]


def test_what_would_train_another_model_is_refused(two_ranks):
    expected = ["cannot be cut", "a pipeline would drop", "as matrices", "multiple of 3 ranks"]
    for message, part in zip(two_ranks(refusals)[0], expected, strict=True):
        assert part in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_stage": 4}, "0, 1, 2 or 3"),
        ({"zero_stage": 2, "pipeline_stages": 2}, "0 or 1"),
        ({"zero_init": True}, "zero_stage 3"),
        ({"offload": True}, "offload needs"),
        ({"precision": "fp8"}, "Unknown precision"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DeepSpeedEngine(**options)


def test_without_deepspeed_the_error_gives_the_command(tmp_path):
    hide = "import sys; sys.modules['deepspeed'] = None; from mupcheck.cli import main; main()"
    done = ranks.run(
        sys.executable, "-c", hide, "run", "mlp", "engine.name=deepspeed", cwd=tmp_path
    )
    assert done.returncode == 2
    assert "pip install deepspeed" in done.stderr


def read_and_write(layout, precision):
    return cases.read_and_write(engine_of(layout, precision=precision))


@pytest.mark.parametrize("layout", ["zero0", "zero1", "zero2", "zero3", "offload3"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_whole_weights_are_read_and_written(two_ranks, layout, precision, tolerance):
    results = two_ranks(read_and_write, layout, precision)
    cases.assert_reads_and_writes_as_plain_torch(results, tolerance)


def read_from_a_pipeline():
    with pytest.raises(NotImplementedError) as error:
        read_and_write("pipeline", "fp32")
    return str(error.value)


def test_a_pipeline_says_why_it_cannot_be_written(two_ranks):
    assert "own stage" in two_ranks(read_from_a_pipeline)[0]


AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}


@pytest.mark.parametrize("layout", ["zero0", "zero2", "zero3"])
def test_the_loss_scale_of_torch_autocast_is_taken_out(two_ranks, layout):
    half, _ = two_ranks(record, layout, "mlp", "sgd", config=AUTOCAST)
    plain = recorded_in("fp16", cases.plain_record("mlp", "sgd"))
    assert cases.worst_error(half, plain, ["gradient", "update"]) < 0.02


def record_muon(layout):
    config = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}
    config["zero_optimization"] = {"reduce_scatter": False}
    engine, model = (
        engine_of(layout, accumulation=2, config=config),
        cases.scaled("mlp").models([32]),
    )
    options = {
        "loss": cross_entropy,
        "steps": 2,
        "seeds": 1,
        "progress": False,
        "method": "statistical",
    }
    return check(model, cases.data_for("mlp"), engine=engine, **options).data


@pytest.mark.parametrize("layout", ["zero1", "zero2", "zero3"])
def test_the_gradient_under_deepspeeds_muon_is_not_its_update(two_ranks, layout):
    first = "quantity == 'gradient' and t == 1"  # No optimizer has had an effect yet.
    rows, _ = two_ranks(record_muon, layout)
    assert cases.worst_error(rows.query(first), cases.plain_record("mlp").query(first)) < 1e-4


def test_auto_in_a_config_leaves_a_key_to_the_arguments():
    config = {"bf16": {"enabled": "auto"}, "gradient_clipping": "auto", "train_batch_size": "auto"}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": "auto"}
    options = {"clip": 0.5, "precision": "bf16"}
    made = DeepSpeedEngine("cpu", config=config, **options).config
    assert (made["bf16"], made["gradient_clipping"]) == ({"enabled": True}, 0.5)
    assert made["zero_optimization"] == {"stage": 2}
    with pytest.raises(ValueError, match=r'optimizer\.params\.lr is "auto"'):
        DeepSpeedEngine("cpu", config={"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}})
