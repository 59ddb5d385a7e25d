"""What a recording holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..schema.quantities import MEASURED
from .statistics import L1, Choices, Statistic, resolve

Statistics = Mapping[str, Statistic]


@dataclass(frozen=True, kw_only=True)
class RecordingPlan:
    """What to record.

    Attributes:
        outputs, inputs, parameters: The statistics of each module's tensors, by column.
        keep: Which modules to record, by name.
        diagnose: Also record all that the judge needs: updates, attention, optimizer settings.
        same_batch: Every step repeats the first batch, so changes from init can be measured.
    """

    outputs: Statistics = field(default_factory=lambda: L1)
    inputs: Statistics = field(default_factory=dict)
    parameters: Statistics = field(default_factory=dict)
    keep: Callable[[str], bool] | None = None
    diagnose: bool = True
    same_batch: bool = True

    def by_quantity(self) -> dict[str, Statistics]:
        statistics = dict.fromkeys(MEASURED, self.outputs)
        return statistics | {"input": self.inputs, "parameter": self.parameters}


def make_plan(
    outputs: Choices, inputs: Choices, parameters: Choices, fix_data: bool
) -> RecordingPlan:
    chosen = [resolve(choices) for choices in (outputs, inputs, parameters)]
    if any(statistics.get("l1", L1["l1"]) is not L1["l1"] for statistics in chosen):
        raise ValueError("The verdict rests on the column 'l1'. Give your statistic another name.")
    # Every row has an l1, so that a NaN there always means divergence.
    of_inputs, of_parameters = (L1 | more if more else {} for more in chosen[1:])
    return RecordingPlan(
        outputs=L1 | chosen[0], inputs=of_inputs, parameters=of_parameters, same_batch=fix_data
    )
