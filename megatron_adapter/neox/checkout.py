"""Checking the model, optimizer and step of a gpt-neox checkout."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import importlib.util
import io
import sys
import tempfile
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..._base.isolation import replaced
from ..._base.sharding import full_shape
from ...coord_check import Report
from ...models import text
from ..neox_engine import NeoxEngine
from ..runtime import building, import_deepspeed
from .config import MICRO_BATCH, SEQUENCE_LENGTH, Proxy
from .stand_in import StandIn

# Keys that never reach gpt-neox. All others do, so that a fork's own keys work.
_WITHHELD = {
    "checkpoints": "load save s3_* *checkpoint* extra_save_iters no_load_* no_save_* finetune",
    "base shapes": "base_shapes_file save_base_shapes mup_width_scale coord_check",
    "data": "*data_path* *data_weights data_impl *pack_impl dataset_impl split vocab_file"
    " merge_file tokenizer_type num_workers mmap_warmup weight*_documents weighted_sampler_alpha"
    " train_impl train_epochs curriculum_* eval_* seed train_batch_size",
    "logging": "log_* *wandb* tensorboard* *comet* csv_monitor comms_logger *profil* dump_state"
    " steps_per_print wall_clock_breakdown exit_interval serve_model_weights",
    "launching": "hostfile include exclude num_nodes *num_gpus launcher master_* deepspeed_slurm"
    " deepspeed_mpi autotuning* no_ssh_check comment account distributed_backend lazy_mpu_init",
    "speed": "*_fusion te_* use_flashattn_* use_bnb_optimizer partition_activations"
    " synchronize_each_layer spars*_config sparse_attention mlp_multiple_of",
}
_PATTERNS = " ".join(_WITHHELD.values()).split()


def require_checkout(folder: Path) -> None:
    if not (folder / "megatron" / "neox_arguments").is_dir():
        raise ValueError(f"{folder} is no gpt-neox checkout: it has no megatron/neox_arguments.")


@contextmanager
def gpt_neox(folder: Path, device: torch.device) -> Iterator[Any]:
    """Give the checkout's ``megatron.training``, able to run on this device inside the block."""
    require_checkout(folder)
    with ExitStack() as stack:
        stack.enter_context(replaced(sys, "path", [str(folder.resolve()), *sys.path]))
        stack.enter_context(replaced(sys, "dont_write_bytecode", True))
        for name, module in _absent_imports().items():
            sys.modules[name] = module
            stack.callback(sys.modules.pop, name)
        if device.type == "cpu":
            stack.enter_context(_cuda_on_cpu())
        try:
            training: Any = importlib.import_module("megatron.training")
        except ModuleNotFoundError as error:
            raise ValueError(
                f"The checkout imports {error.name}, which is not installed. Install it."
            ) from error
        if not Path(training.__file__).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"Another megatron is already imported, from {training.__file__}.")
        yield training


def _absent_imports() -> dict[str, types.ModuleType]:
    """Stand-ins for two modules that gpt-neox imports and the check never uses."""
    names = [n for n in ("pkg_resources", "sentencepiece") if n not in sys.modules]
    absent = {name: types.ModuleType(name) for name in names if not importlib.util.find_spec(name)}
    for name, module in absent.items():
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    if "pkg_resources" in absent:  # setuptools has dropped it.
        importlib.import_module("packaging.version")
        vars(absent["pkg_resources"])["packaging"] = sys.modules["packaging"]
    return absent


@contextmanager
def _cuda_on_cpu() -> Iterator[None]:
    """Redirect the few CUDA calls of gpt-neox. No other code in this package does so."""
    redirections = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "LongTensor", torch.LongTensor),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        # The same rule, with decoupled decay, and nothing to compile.
        (import_deepspeed().ops.adam, "FusedAdam", torch.optim.AdamW),
    ]
    with ExitStack() as stack:
        for redirection in redirections:
            stack.enter_context(replaced(*redirection))
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what gpt-neox prints. It refuses a config by printing the reason and exiting."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            yield
        except SystemExit as error:
            # Only rank 0 has that line, and the error may be that of any rank.
            last = printed.getvalue().strip().rpartition("\n")[2]
            reason = error.code if isinstance(error.code, str) else last
            sys.stderr.write(f"gpt-neox: {reason}\n" if reason else "")
            raise ValueError("gpt-neox refuses this config, for the reason above.") from error


@contextmanager
def checked_model(
    proxy: Proxy, checkout: Path | None, device: torch.device
) -> Iterator[Checkout | StandIn]:
    """The checkout's own model of the config, or without a checkout ours."""
    if checkout is None:
        yield StandIn(proxy)
        return
    with gpt_neox(checkout.expanduser(), device) as training:
        yield Checkout(training, proxy)


class Checkout:
    """The checkout's own way from a config to an engine, at each width of a proxy.

    Args:
        training: What ``gpt_neox`` gives.
    """

    description = "Checking the model, optimizer and step of the checkout."

    def __init__(self, training: Any, proxy: Proxy) -> None:
        self._training, self._proxy = training, proxy
        kind = sys.modules["megatron"].NeoXArgs
        values = _values(proxy, {field.name for field in dataclasses.fields(kind)})
        with _quietly():
            self.args = kind.from_dict(values)
            self.args.build_tokenizer()
            _start_megatron(self.args, training.mpu)

    def check(self, **options: Any) -> Report:
        with self.models() as models:
            timers = self._training.Timers(
                use_wandb=False, tensorboard_writer=None, comet_experiment=None
            )
            engine = NeoxEngine(self.args, timers)
            return engine.check(models, self.batches(), **options)

    def batches(self) -> Iterator[dict[str, torch.Tensor]]:
        """This rank's micro-batches."""
        data = text(SEQUENCE_LENGTH + 1)
        data.seed = self._training.mpu.get_data_parallel_rank()
        return ({"text": tokens} for tokens, _ in data.batches(MICRO_BATCH))

    @contextmanager
    def models(self) -> Iterator[dict[int, Any]]:
        """A factory of engines for each width. Base shapes are kept in a scratch folder."""
        with tempfile.TemporaryDirectory() as scratch:
            self.args.base_shapes_file = str(Path(scratch, "base-shapes"))
            if self.args.use_mup:
                self._save_base_shapes()
            yield {width: partial(self._engine, width) for width in self._proxy.widths}

    def _at(self, width: int) -> Any:
        args = copy.copy(self.args)
        vars(args).update(copy.deepcopy({"optimizer": args.optimizer}), **self._proxy.sizes(width))
        return args

    def _engine(self, width: int) -> Any:
        with _quietly():
            return self._training.setup_model_and_optimizer(self._at(width), use_cache=False)[0]

    def _save_base_shapes(self) -> None:
        import mup

        shapes = []
        for width in self._proxy.widths[:2]:
            args = self._at(width)
            args.use_mup = False
            with ExitStack() as cleanup, building(cleanup), _quietly():
                self._training.mpu.model_parallel_cuda_manual_seed(1)
                model = self._training.get_model(args)
                shapes.append({n: full_shape(p) for n, p in model.named_parameters()})
        mup.make_base_shapes(*shapes, savefile=f"{self.args.base_shapes_file}.{dist.get_rank()}")


def _values(proxy: Proxy, known: set[str]) -> dict[str, Any]:
    """The config that gpt-neox is given. Its keys count as used."""
    config = proxy.config
    values = {key: value for key, value in _passed_on(config.values).items() if key in known}
    values = copy.deepcopy(values)
    config.read |= values.keys()
    if values.get("deepspeed_extra_args"):
        values["deepspeed_extra_args"] = _passed_on(config.get("deepspeed_extra_args", dict))
    if proxy.precision == "fp32":
        for key in (
            "fp16",
            "bf16",
            "data_types",
            "communication_data_type",
            "fp16_lm_cross_entropy",
        ):
            values.pop(key, None)
            (values.get("deepspeed_extra_args") or {}).pop(key, None)
        values["precision"] = "fp32"
    zero = values.get("zero_optimization") or {}
    zero |= {key: 2**22 for key in zero if key.endswith("_bucket_size")}
    zero.pop("overlap_comm", None)  # A pipeline warns of it once for every run.
    sizes = proxy.sizes(proxy.widths[0])
    if "intermediate_size" in sizes:
        values.pop("expansion_factor", None)
    return (
        values
        | sizes
        | {
            "num_layers": len(proxy.kinds),
            "attention_config": [[proxy.kinds, 1]],
            "seq_length": SEQUENCE_LENGTH,
            "max_position_embeddings": SEQUENCE_LENGTH,
            "tokenizer_type": "CharLevelTokenizer",
            "train_micro_batch_size_per_gpu": MICRO_BATCH,
            "gradient_accumulation_steps": proxy.accumulation,
            "train_iters": values.get("train_iters") or 1000,
            "warmup": 0.0,  # The first steps of a long warm-up are lost in rounding.
            "pipe_parallel_size": proxy.stages,
            "model_parallel_size": proxy.parts,
            "global_num_gpus": dist.get_world_size(),
            "world_size": dist.get_world_size(),
            "rank": dist.get_rank(),
            "use_wandb": False,
            "steps_per_print": 10**9,
        }
    )


def _passed_on(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if not any(fnmatch(k, p) for p in _PATTERNS)}


def _start_megatron(args: Any, mpu: Any) -> None:
    """What ``initialize_megatron`` does, without demanding CUDA or compiling the data code."""
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    stages, parts = max(1, args.pipe_parallel_size), args.model_parallel_size
    replicas = args.world_size // (stages * parts)
    topology = PipeModelDataParallelTopology(num_pp=stages, num_mp=parts, num_dp=replicas)
    if mpu.model_parallel_is_initialized():
        mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(parts, topology=topology, fp32_allreduce=args.fp32_allreduce)
    sys.modules["megatron.initialize"].setup_deepspeed_random_and_activation_checkpointing(args)
