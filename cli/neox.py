"""The command ``neox``: a check of what gpt-neox configs describe."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..configs.documents import parse, read_document
from .arguments import Formats, Json, Out, Waive, figure_formats, output_folder
from .terminal import exit_on_error, note

if TYPE_CHECKING:
    from ..coord_check.engines.base import Engine
    from .results import Result

_OVERRIDE = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)


def neox(
    configs: Annotated[
        list[str],
        typer.Argument(
            metavar="A.yml [B.yml ...] [KEY=VALUE ...]",
            help="gpt-neox's config files, and keys to set, such as use_mup=true.",
        ),
    ],
    checkout: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Run this gpt-neox's own model, optimizer and step."),
    ] = None,
    widths: Annotated[
        str | None, typer.Option(metavar="32,64,...", help="By default five, from 32 to 512.")
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="By default 2.")] = None,
    add_heads: Annotated[
        bool, typer.Option("--add-heads", help="Widen by adding heads, not by growing them.")
    ] = False,
    steps: Annotated[int, typer.Option(min=2, help="Forward passes in each run.")] = 4,
    seeds: Annotated[int, typer.Option(min=1, help="Runs for each width.")] = 3,
    out: Out = None,
    as_json: Json = False,
    waive: Waive = None,
    formats: Formats = None,
) -> None:
    """Check a gpt-neox config under DeepSpeed, at small widths."""
    with exit_on_error():
        files, values = read_configs(configs)
        ladder = {"widths": _widths(widths), "layers": layers, "add_heads": add_heads}
        options = {"steps": steps, "seeds": seeds, "waive": waive or ()}
        folder = output_folder(out, files[0])

        from ..megatron_adapter import DeepSpeedEngine
        from .training import report_and_exit

        def produce(engine: Engine) -> Result:
            result = _check(engine, values, checkout, folder, ladder, options)
            result.report.config["files"] = files
            if engine.rank == 0:
                result.save(folder, figure_formats(formats))
            return result

        report_and_exit(DeepSpeedEngine, produce, folder, as_json)


def read_configs(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The files among the arguments, and their merged keys with the overrides applied."""
    overrides = [a for a in arguments if _OVERRIDE.fullmatch(a) and not Path(a).exists()]
    files = [argument for argument in arguments if argument not in overrides]
    if not files:
        raise ValueError("Give at least one gpt-neox config file.")
    documents = []
    for file in files:
        try:
            documents.append((file, read_document(Path(file).expanduser())))
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    from ..megatron_adapter.neox_config import merge

    values = merge(documents)
    for override in overrides:
        key, _, value = override.partition("=")
        first, *rest = key.split(".")
        section, name = values, first.replace("-", "_")
        for part in rest:
            section, name = section.setdefault(name, {}), part
            if not isinstance(section, dict):
                raise ValueError(f"Cannot set {key}: {section!r} has no keys.")
        section[name] = parse(value)
    return files, values


def _widths(text: str | None) -> list[int]:
    try:
        return [int(width) for width in re.split(r"[,\s]+", text.strip("[], "))] if text else []
    except ValueError:
        raise ValueError(f"--widths takes whole numbers, as in 32,64,128, not {text!r}.") from None


def _check(
    engine: Engine,
    values: dict[str, Any],
    checkout: Path | None,
    folder: Path,
    ladder: dict[str, Any],
    options: dict[str, Any],
) -> Result:
    from ..coord_check import store
    from ..megatron_adapter.checkout import Checkout, gpt_neox
    from ..megatron_adapter.neox_config import Miniature, NeoxConfig
    from ..megatron_adapter.stand_in import NOT_GPT_NEOX, StandIn
    from .results import Result

    config, on_gpu = NeoxConfig(values), engine.device.type == "cuda"
    small = Miniature(config, ranks=engine.world_size, on_gpu=on_gpu, **ladder)
    with ExitStack() as stack:
        subject: Checkout | StandIn
        if checkout is None:
            subject, remarks = StandIn(small), [f"{NOT_GPT_NEOX.summary} {NOT_GPT_NEOX.advice}"]
        else:
            training = stack.enter_context(gpt_neox(checkout.expanduser(), engine.device))
            subject = Checkout(training, small)
            remarks = [f"Checking the model, optimizer and step of {checkout}."]
        if not config.get("use_mup", bool):
            remarks.append("use_mup is not set, so expect a failure. Add use_mup=true to set it.")
        remarks.append(f"Changed for the check: {'; '.join(small.changes())}.")
        remarks.append(f"Keys not used: {', '.join(config.unused) or 'none'}.")
        if engine.rank == 0:
            store.claim(folder)
            for remark in remarks:
                note(remark)
        settings = {"checkout": checkout, "widths": small.widths, "changes": small.changes()}
        # Only names: a config may hold paths and accounts that do not belong in a shared report.
        settings |= {"used_keys": sorted(config.used & values.keys()), "unused_keys": config.unused}
        return Result(subject.check(config=settings, **options))
