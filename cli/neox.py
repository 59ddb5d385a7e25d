"""The command ``neox``: a check of what gpt-neox configs describe."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..configs.documents import parse, read_document
from .arguments import Formats, Json, Out, Waive, figure_formats, output_folder
from .terminal import exit_on_error, note

if TYPE_CHECKING:
    from ..coord_check import Report
    from ..coord_check.engines import Engine
    from ..megatron_adapter.neox.config import Proxy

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
        sizes = _widths(widths)
        shape: dict[str, Any] = {"widths": sizes, "layers": layers, "add_heads": add_heads}
        options = {"steps": steps, "seeds": seeds, "waive": waive or ()}
        typed = [argument for argument in configs if argument not in files]
        folder = output_folder(out, files[0])

        from ..megatron_adapter import DeepSpeedEngine
        from ..megatron_adapter.neox.checkout import checked_model
        from ..megatron_adapter.neox.config import NeoxConfig, Proxy
        from .training import kept_until_done, report_and_exit

        def produce(engine: Engine) -> Report:
            on_gpu = engine.device.type == "cuda"
            proxy = Proxy(NeoxConfig(values), ranks=engine.world_size, on_gpu=on_gpu, **shape)
            with checked_model(proxy, checkout, engine.device) as subject:
                _require_used(typed, proxy.config.unused)
                fingerprint = _fingerprint(proxy, checkout, engine, steps)
                with kept_until_done(folder, [fingerprint], engine) as (resume,):
                    if engine.rank == 0:
                        for remark in _remarks(proxy, subject.description):
                            note(remark)
                    result = subject.check(resume=resume, **options)
                    result.config |= _settings(proxy, checkout) | {"files": files}
                    if engine.rank == 0:
                        result.save(folder, figures=figure_formats(formats))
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
    from ..megatron_adapter.neox.config import merge

    values = merge(documents)
    for override in overrides:
        key, _, value = override.partition("=")
        section, (name, *rest) = values, _path(override)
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


def _path(override: str) -> list[str]:
    """The parts of the key that an override sets. Only the first may be spelled with hyphens."""
    first, *rest = override.partition("=")[0].split(".")
    return [first.replace("-", "_"), *rest]


def _require_used(overrides: Sequence[str], unused: Sequence[str]) -> None:
    for override in overrides:
        key = ".".join(_path(override))
        if any(f"{key}.".startswith(f"{name}.") for name in unused):
            raise ValueError(f"{key} has no effect on this check. Correct or remove it.")


def _remarks(proxy: Proxy, description: str) -> Iterator[str]:
    yield description
    if not proxy.config.get("use_mup", bool):
        yield "use_mup is not set, so expect a failure. Add use_mup=true to set it."
    yield f"Changed for the check: {'; '.join(proxy.changes())}."
    yield f"Keys not used: {', '.join(proxy.config.unused) or 'none'}."


def _settings(proxy: Proxy, checkout: Path | None) -> dict[str, Any]:
    config = proxy.config
    return {
        "checkout": checkout and str(checkout),
        "widths": proxy.widths,
        "changes": proxy.changes(),
        # Only names: a config may hold paths and accounts that do not belong in a shared report.
        "used_keys": config.used,
        "unused_keys": config.unused,
    }


def _fingerprint(proxy: Proxy, checkout: Path | None, engine: Engine, steps: int) -> str:
    """Differs wherever a run at one width and seed could: by the config, the ranks or the code."""
    from .._base.storage.fingerprints import fingerprint

    shape = proxy.sizes(proxy.widths[0]), proxy.sizes(2 * proxy.widths[0]), proxy.kinds
    state = proxy.config.values, shape, steps, engine.world_size, engine.device.type
    code = sorted(checkout.expanduser().glob("megatron/**/*.py")) if checkout else ()
    return fingerprint(state, *code)
