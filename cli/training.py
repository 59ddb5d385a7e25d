"""Runs the checks of ``run`` and ``compare``. Rank 0 alone prints and writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import typer

from .._base.storage.finished_runs import unfinished_checks
from .._base.storage.folders import kind_of
from ..configs.schema import Config
from ..coord_check import Comparison, Report, check, compare
from ..coord_check.engines import Engine
from .engines import make_engine
from .experiment import Experiment
from .terminal import STATUS, note, show, show_result, stdout_to_stderr


def check_and_report(
    configs: Sequence[Config], out: Path, formats: Sequence[str], as_json: bool
) -> NoReturn:
    """Check a config and its control, if it has one, and exit with the verdict's status."""

    def produce(engine: Engine) -> Report | Comparison:
        return _check_all([Experiment(config) for config in configs], engine, out, formats)

    report_and_exit(lambda: make_engine(configs[0].engine), produce, out, as_json)


def report_and_exit(
    start: Callable[[], Engine], produce: Callable[[Engine], Any], out: Path, as_json: bool
) -> NoReturn:
    with ExitStack() as session:
        with stdout_to_stderr():
            engine = start()
            session.enter_context(engine.session())
            result = produce(engine)
        if engine.rank == 0:
            show_result(result, as_json)
        if engine.rank == 0 and not as_json and kind_of(out) == result.kind:
            show(f"\nReport: {out / 'report.html'}")
        # A launcher kills the other ranks as soon as one exits with a failing status.
        verdict = engine.gather(result.verdict)[0]
        with stdout_to_stderr():
            session.close()
    raise typer.Exit(STATUS[verdict])


def _check_all(
    experiments: Sequence[Experiment], engine: Engine, out: Path, formats: Sequence[str]
) -> Report | Comparison:
    for experiment in experiments:
        experiment.rehearse()
    fingerprints = [experiment.fingerprint() for experiment in experiments]
    with kept_until_done(out, fingerprints, engine) as folders:
        if engine.rank == 0:
            for remark in experiments[0].notes:
                note(remark)
        report, *control = map(_check, experiments, folders, [engine] * len(folders))
        result = compare(report, *control) if control else report
        if engine.rank == 0:
            result.save(out, figures=formats)
    return result


def _check(experiment: Experiment, resume: Path, engine: Engine) -> Report:
    config = experiment.config
    options: dict[str, Any] = {"probes": experiment.probes}
    if config.max_seeds is not None:
        options["max_seeds"] = config.max_seeds
    if engine.rank == 0:
        note(_announcement(experiment))
    return check(
        experiment.models,
        experiment.batches(),
        optimizer=experiment.optimizer,
        loss=experiment.loss,
        engine=engine,
        axis=config.axis,
        method=config.method,
        steps=config.steps,
        seeds=config.seeds,
        fix_data=config.fix_data,
        statistics=config.statistics,
        waive=config.waive,
        resume=resume,
        config=experiment.settings(),
        **options,
    )


def kept_until_done(
    out: Path, fingerprints: Sequence[str], engine: Engine
) -> AbstractContextManager[list[Path]]:
    """Each check's folder for its finished runs. Only rank 0 locks ``out`` and writes there."""
    if engine.rank == 0:
        return unfinished_checks(out, fingerprints, note)
    return nullcontext([out] * len(fingerprints))


def _announcement(experiment: Experiment) -> str:
    """What is about to be trained, in enough detail to make sense of an error in the model."""
    config = experiment.config
    model = config.model.factory or config.model.config or config.model.name
    scheme = f"scaled as {config.parametrization}" if experiment.parametrization else "as it is"
    arguments = ", ".join(f"{key}={value}" for key, value in config.optimizer.arguments.items())
    optimizer = f"{config.optimizer.factory or config.optimizer.name}({arguments})"
    batch = next(experiment.batches())
    inputs = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    shape = f", on inputs of shape {tuple(inputs.shape)}" if hasattr(inputs, "shape") else ""
    return f"Checking {model}, {scheme}, with {optimizer}{shape}."
