"""The real Weights & Biases client, offline."""

import json

import pytest
from small_sweeps import crash, interrupted, recipe, sweep

wandb = pytest.importorskip("wandb")


def read(path):
    """A run's settings and its logged rows, from the file that `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    # A header of 7 bytes, and then records that each have 7, with the length in the 5th and 6th.
    rest, records = path.read_bytes()[7:], []
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        records.append(Record.FromString(rest[7:end]))
        rest = rest[end:]
    run = next(record.run for record in records if record.HasField("run"))
    history = [record.history.item for record in records if record.HasField("history")]
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in history]
    return run, rows


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield tmp_path / "sweep"
    wandb.teardown()


def test_a_resumed_cell_goes_on_in_its_own_run(offline):
    sweep(values=["a", "b"], recipes=lambda _: recipe(0.1), out=offline, key="choice")
    options = {"out": offline, "key": "choice", "wandb": "team/project", "checkpoint_every": 4}
    stops = interrupted(6, crash)
    with pytest.raises(InterruptedError):
        sweep(lambda _: stops(0.1), ["a", "b", "c"], **options)
    report = sweep(lambda _: recipe(0.1), ["a", "b", "c"], **options)

    runs = {}
    for path in sorted(offline.glob("wandb/offline-run-*/*.wandb")):
        run, rows = read(path)
        assert (run.entity, run.project) == ("team", "project")
        runs.setdefault((run.run_id, run.display_name), []).extend(rows)
    assert sorted(name for _, name in runs) == ["model-16-c-0", "model-4-c-0"]
    (resumed,) = [rows for (_, name), rows in runs.items() if name == "model-4-c-0"]
    ours = report.curves.query("width == 4 and choice == 'c'")["loss"].tolist()
    logged = {row["_step"]: row["train/loss"] for row in resumed}
    assert [*logged.values(), resumed[-1]["validation/loss"]] == pytest.approx(ours)
    assert {"train/gradient_norm", "train/rate", "train/perplexity"} <= resumed[0].keys()
