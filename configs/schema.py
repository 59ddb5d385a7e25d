"""Every key of a config, with its type and default. The docstrings make the manual's reference."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .._base.axes import AXES
from .engine import EngineConfig
from .sweep import SweepConfig
from .tune import TuneConfig
from .validation import require_at_least, require_choice, require_positive

DEFAULT_LRS = {"sgd": 0.1, "adam": 3e-3, "adamw": 3e-3, "muon": 3e-3}
DEFAULT_LRS |= {"lion": 3e-4, "adafactor": 1e-2, "lamb": 1e-2, "shampoo": 1e-2}
DEFAULT_LRS |= {"soap": 3e-3, "soap_full_rank": 3e-3}
DEFAULT_LRS |= {"normuon": 3e-3, "dion": 3e-3, "muonh": 1e-2, "adamh": 1e-2}


@dataclass(kw_only=True)
class ModelConfig:
    """What is built at each size.

    Attributes:
        name: `mlp`, `resnet`, `gpt`, `llama`, `moe`, `editor` or `hf`. Its input and output sizes
            follow the data.
        factory: Your function of the width, in place of `model.name`.
        config: For `hf`: a `config.json`, its folder, or a name on the hub.
        options: Further keywords for the model, as in `model.options.depth=4`.
    """

    name: str | None = None
    factory: str | None = None
    config: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.factory is not None:
            self.name = None  # a user's model takes the place of the preset's
        elif self.name is None:
            raise ValueError(
                "There is no model. Set model.factory to file.py:function, "
                "or start from a preset with a line such as `preset: gpt`."
            )
        if self.name == "hf" and self.config is None:
            raise ValueError("Set model.config to a config.json, its folder or a hub name.")
        if self.name != "hf" and self.config is not None:
            raise ValueError("model.config is for transformers models. Use the preset hf.")


@dataclass(kw_only=True)
class DataConfig:
    """What it trains on. Every size sees the same batches.

    Attributes:
        name: `text`: the bytes of Python's language reference. `vectors`: 32 numbers in 10 Gaussian
            classes. `images`: 3 x 8 x 8 textures in 10 classes. Nothing is downloaded.
        path: Your file, in place of `data.name`. **`.jsonl`, `.ndjson` and `.json`** have an object
            on each line, whose texts are joined by newlines. **`.bin`** holds tokens, whose type is
            read from llm.c's header or from Megatron's `.idx` beside it; documents run on without a
            break. **`.npy`** holds integer tokens of any shape, as one sequence. **`.npz`** has
            examples along the first axis of two arrays; images need their channels first, and
            `uint8` pixels are divided by 255. **Any other** is text, in UTF-8 or in UTF-16 with a
            byte-order mark, and is read as UTF-8 bytes with line ends and accents normalized. Text
            and tokens train next-token prediction, with a vocabulary of 256, or up to the largest
            token. A tenth is held out for validation: the end of a sequence, or a fixed random set
            of examples.
        factory: Your function of no arguments, in place of `data.name`. It returns a list or a
            map-style `Dataset` of `(input, target)` pairs, or of dicts, for which `model(**batch)`
            must return its loss. A tenth is held out.
        batch_size: Examples in a step, over all ranks and micro-batches.
        sequence_length: Tokens in an example; by default 32.
        seed: Chooses the batches.
        field: For JSON Lines, the key that holds the text; by default `text`.
        dtype: For a `.bin` with no header or `.idx`: `uint8`, `uint16` (the default), `uint32`,
            `int32` or `int64`. Tokens that look wider than `uint16` are refused until it is set.
        inputs: For `.npz`, the name of the first array. `x` and `y`, `inputs` and `targets`,
            `images` and `labels`, `x_train` and `y_train`, or two unnamed arrays need no setting.
        targets: That of the second.
        padding: The target that marks padding, which cross-entropy and KL leave out.
    """

    name: str | None = None
    path: str | None = None
    factory: str | None = None
    batch_size: int = 8
    sequence_length: int | None = None
    seed: int = 0
    field: str | None = None
    dtype: str | None = None
    inputs: str | None = None
    targets: str | None = None
    padding: int | None = None

    def __post_init__(self) -> None:
        require_positive("data.batch_size", self.batch_size)
        require_positive("data.sequence_length", self.sequence_length)
        require_at_least("data.seed", self.seed, 0)
        if self.path is not None and self.factory is not None:
            raise ValueError("Set data.path or data.factory, not both.")
        if self.path is not None or self.factory is not None:
            self.name = None  # a user's data take the place of the preset's
        elif self.name is not None:
            require_choice("data.name", self.name, ("text", "vectors", "images"))


@dataclass(kw_only=True)
class OptimizerConfig:
    """The optimizer, with its settings at the base size.

    Attributes:
        name: `adamw` (the default), `adam`, `sgd`, `muon`, or another that has a rule in
            `Parametrization`.
        factory: Your function of the model, in place of `optimizer.name`. It gets those of the keys
            below that you set, as keywords, and returns an optimizer or a list of optimizers and
            schedulers. mupcheck scales none of its learning rates.
        lr: By default 0.003; 0.1 for `sgd`, 0.0003 for `lion`, and 0.01 for optimizers whose step
            is relative to the weight, and for `shampoo`.
        weight_decay: By default the optimizer's own.
        options: Further keywords, such as `momentum`, `betas`, `eps`, or Muon's `adjust_lr_fn` and
            `adamw_lr`.
    """

    name: str | None = None
    factory: str | None = None
    lr: float | None = None
    weight_decay: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive("optimizer.lr", self.lr)
        require_at_least("optimizer.weight_decay", self.weight_decay, 0)
        for name in self.options.keys() & {"lr", "weight_decay"}:
            raise ValueError(f"Write optimizer.{name}, not optimizer.options.{name}.")
        if self.factory is None:
            self.name = (self.name or "adamw").lower()
            require_choice("optimizer.name", self.name, DEFAULT_LRS)
            for name, value in self.options.items():
                for item in value if isinstance(value, list) else [value]:
                    if isinstance(item, str) and name != "adjust_lr_fn":
                        raise ValueError(
                            f"optimizer.options.{name} cannot be the text {item!r}. "
                            "Write a number, or a list such as [0.9, 0.95]."
                        )
        elif self.name is not None:
            raise ValueError("Set optimizer.name or optimizer.factory, not both.")

    @property
    def arguments(self) -> dict[str, Any]:
        """The optimizer's keyword arguments. A user's factory gets only those that were set."""
        lr = self.lr or DEFAULT_LRS.get(self.name or "")
        given = {"lr": lr, "weight_decay": self.weight_decay}
        return {name: value for name, value in given.items() if value is not None} | self.options


@dataclass(kw_only=True)
class RulesConfig:
    """Changes to the scheme that `parametrization` names. Start from `sp` for an empty table.

    Attributes:
        input: Exponents of width, as in a `Rule`: `init`, `multiplier`, `adam_lr`, `sgd_lr`, `eps`
            and `muon_norm`.
        hidden: Likewise.
        readout: Likewise. `{init: -1, multiplier: 0, adam_lr: -1, sgd_lr: -1, eps: 0}` is the form
            of muP with no readout multiplier.
        vector: Likewise.
        fixed: Likewise.
        attention: As in a `Scheme`.
        depth_alpha: As in a `Scheme`.
        expert_lr: As in a `Scheme`.
    """

    input: dict[str, Any] = field(default_factory=dict)
    hidden: dict[str, Any] = field(default_factory=dict)
    readout: dict[str, Any] = field(default_factory=dict)
    vector: dict[str, Any] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    attention: float | None = None
    depth_alpha: float | None = None
    expert_lr: float | None = None


@dataclass(kw_only=True)
class ScalingConfig:
    """The keywords of `Parametrization`.

    Attributes:
        decay: What stays the same as the model grows: learning rate x weight decay (`product`), or
            the weight decay (`constant`).
        overrides: Roles by parameter pattern, such as `{"*.router.weight": readout}`.
        attention: By module pattern, the attribute that holds the attention scale, or the child
            that makes the queries.
        residual: Patterns of the modules whose output is added to the residual stream.
        init_scale: A factor on the init of every random matrix and embedding.
        embedding_multiplier: A factor on the embeddings.
        output_multiplier: A factor on the logits.
        attention_multiplier: A factor on the attention logits.
        lr_factors: Factors on the learning rate, by role or pattern, as in
            `scaling.lr_factors.hidden=2`.
        no_decay: Roles or patterns that get no weight decay, such as `[vector, "*.bias"]`.
    """

    decay: str = "product"
    overrides: dict[str, str] = field(default_factory=dict)
    attention: dict[str, str | None] = field(default_factory=dict)
    residual: list[str] = field(default_factory=list)
    rules: RulesConfig = field(default_factory=RulesConfig)
    init_scale: float | None = None
    embedding_multiplier: float | None = None
    output_multiplier: float | None = None
    attention_multiplier: float | None = None
    lr_factors: dict[str, float] = field(default_factory=dict)
    no_decay: list[str] | None = None

    @property
    def tunables(self) -> dict[str, Any]:
        """Those that are set, as ``Parametrization`` takes them."""
        names = ("init_scale", "embedding_multiplier", "output_multiplier", "attention_multiplier")
        given = {name: getattr(self, name) for name in (*names, "lr_factors", "no_decay")}
        return {name: value for name, value in given.items() if value not in (None, {})}


@dataclass(kw_only=True)
class Config:
    """One experiment: a model family, its data, and how it is scaled and trained.

    Attributes:
        loss: `cross_entropy`, `nll`, `mse`, `l1`, `kl`, or your function of `(output, target)`.
            `auto` is cross-entropy for integer targets, and `mse` for real ones.
        teacher: For `loss=kl`: your function of no arguments that returns the frozen teacher.
        parametrization: `mup`, `sp`, `sp_fan_in`, `sp_constant`, `ntk`, `depth_mup`, `completep`,
            or `none` to leave the model and its optimizer alone.
        control: The keys that `compare` and `sweep` change for the control; by default
            `parametrization: sp`.
        axis: What grows: `width`, `depth` or `experts`.
        widths: The widths to compare. Along another axis, one width.
        depths: The depths to compare under `axis=depth`. Otherwise one, or one for each width of a
            joint path. It reaches the model as the keyword `depth`.
        experts: The same for the number of experts.
        base_width: The width at which the model and its learning rate are left as they are; by
            default the smallest.
        base_depth: The same for depth.
        base_experts: The same for the number of experts.
        method: `exact` trains only a narrow model and a wide one made of copies of it;
            `statistical` fits exponents over all widths; `auto` does both.
        steps: Forward passes recorded, the first before any update. By default 4, or 8 if a
            parameter has had no gradient by then.
        seeds: Runs at each size.
        max_seeds: Seeds are added up to this many, by default 24, while only noise prevents a
            verdict.
        fix_data: Repeat a seed's batch at every step.
        statistics: Statistics to record besides `l1`, such as `l2` or `max`.
        probes: `gradients`, `covariance`, `fisher`, `hessian`, `sharpness` or `child_tuning`.
        probe_options: Their options, as in `probe_options.child_tuning.reserve_p=0.1`.
        waive: Findings to accept, by kind or by a pattern of names. They never apply to a control.
    """

    model: ModelConfig
    data: DataConfig = field(default_factory=DataConfig)
    loss: str = "auto"
    teacher: str | None = None
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)

    parametrization: str = "mup"
    scaling: ScalingConfig = field(default_factory=ScalingConfig)
    control: dict[str, Any] = field(default_factory=dict)

    axis: str = "width"
    widths: list[int] = field(default_factory=lambda: [32, 64, 128, 256, 512])
    depths: list[int] = field(default_factory=list)
    experts: list[int] = field(default_factory=list)
    base_width: int | None = None
    base_depth: int | None = None
    base_experts: int | None = None

    method: str = "auto"
    steps: int | None = None
    seeds: int = 3
    max_seeds: int | None = None
    fix_data: bool = True
    statistics: list[str] = field(default_factory=list)
    probes: list[str] = field(default_factory=list)
    probe_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    waive: list[str] = field(default_factory=list)

    sweep: SweepConfig = field(default_factory=SweepConfig)
    tune: TuneConfig = field(default_factory=TuneConfig)

    def __post_init__(self) -> None:
        if self.axis in ("batch_size", "tokens"):
            raise ValueError("In place of that axis, set sweep.batch_sizes or sweep.tokens.")
        require_choice("axis", self.axis, AXES)
        require_choice("method", self.method, ("auto", "exact", "statistical"))
        if self.method == "exact" and (self.statistics or self.probes):
            raise ValueError("method=exact records no statistics and no probes. Use method=auto.")
        self._check_sizes()
        require_at_least("steps", self.steps, 2)
        require_positive("seeds", self.seeds)
        require_at_least("max_seeds", self.max_seeds, self.seeds)
        for key in self.probe_options.keys() - self.probes:
            raise ValueError(f"probe_options.{key} would have no effect. Add {key} to probes.")
        if self.probes and self.engine.name in ("ddp", "fsdp", "deepspeed"):
            raise ValueError(
                f"Probes need the whole model and batch in one process, and {self.engine.name} "
                "spreads them over ranks. Run them with engine.name=torch."
            )
        scaled = self.scaling != ScalingConfig() or any(getattr(self, f"base_{a}") for a in AXES)
        if self.parametrization == "none" and scaled:
            raise ValueError(
                "parametrization=none leaves the model as it is, so scaling and the base "
                "sizes would have no effect. Remove them."
            )
        name = self.optimizer.name
        if self.parametrization == "none" and name not in (None, "sgd", "adam", "adamw"):
            raise ValueError(
                f"{name} is set up by each tensor's role, and parametrization=none "
                "infers no roles. Build the optimizers in optimizer.factory."
            )
        if self.optimizer.factory and (self.scaling.lr_factors or self.scaling.no_decay):
            raise ValueError(
                "optimizer.factory makes its own groups, so scaling.lr_factors and "
                "scaling.no_decay would have no effect. Remove them, or use optimizer.name."
            )

    @property
    def sizes_key(self) -> str:
        return AXES[self.axis].key

    @property
    def sizes(self) -> list[int]:
        """Those along the axis."""
        return getattr(self, self.sizes_key)

    @property
    def free_sizes(self) -> tuple[str, ...]:
        """The list in which a change leaves each size's model as it is. A joint path has none."""
        others = (getattr(self, axis.key) for axis in AXES.values() if axis.name != self.axis)
        return () if any(len(sizes) > 1 for sizes in others) else (self.sizes_key,)

    def _check_sizes(self) -> None:
        for axis in AXES.values():
            require_positive(f"base_{axis}", getattr(self, f"base_{axis}"))
            for size in getattr(self, axis.key):
                if type(size) is not int or size < 1:
                    raise ValueError(f"{axis.key} must be whole numbers above 0, not {size}.")
        key, sizes = self.sizes_key, self.sizes
        if len(set(sizes)) < len(sizes):
            raise ValueError(f"{key} lists a value twice: {sizes}.")
        # A transformers architecture has default widths of its own, which fit its heads.
        if not sizes and (key != "widths" or self.model.name != "hf"):
            raise ValueError(f"{key} needs values: best five, each twice the last.")
        if key != "widths" and not self.widths:
            plural = AXES[self.axis].plural
            raise ValueError(f"widths needs the one width at which the {plural} are compared.")
        if key != "widths" and len(self.widths) > 1:
            raise ValueError(
                f"Under axis={self.axis}, widths takes one value. To grow both, set axis=width."
            )
        for other in (axis.key for axis in AXES.values()):
            own = getattr(self, other)
            if len(own) not in (0, 1, len(sizes)):
                raise ValueError(f"{other} takes one value, or one for each of {key}.")
            if len(own) > 1 and [n for _, n in sorted(zip(sizes, own, strict=True))] != sorted(own):
                raise ValueError(f"{other} must not fall as {key} rise: {own} for {sizes}.")
            setattr(self, other, sorted(own))
