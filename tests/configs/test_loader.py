from pathlib import Path

import pytest

from mupcheck.configs.loader import PRESETS, load_config, revise


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize("name", PRESETS)
def test_presets_load_and_survive_a_round_trip(name):
    config = load_config(name, ["model.config=gpt2"] if name == "hf" else [])
    assert revise(config, {}) == config


def test_an_optimizers_factory_survives_a_revision():
    config = load_config("mlp", ["optimizer.factory=torch.optim:SGD"])
    assert revise(config, {"optimizer.lr": 0.1}).optimizer.name is None


def test_overrides_beat_the_file_and_the_file_beats_its_preset(load):
    config = load("preset: depth\nsteps: 5\nseeds: 5\ndata: {batch_size: 2}", "seeds=6")
    assert (config.axis, config.model.name, config.data.name) == ("depth", "gpt", "text")
    assert (config.steps, config.seeds, config.data.batch_size) == (5, 6, 2)


CLEAN = "preset: mlp\nwidths: [8, 16]\noptimizer:\n  name: sgd\n  lr: 0.01\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN + "engine:\n",
        "preset: mlp\nwidths: 16, 8\noptimizer.name: SGD\noptimizer.lr: 1e-2",
        '{"preset": "mlp", "widths": [8, 16], "optimizer": {"name": "sgd", "lr": "0.01"}}',
        "preset: mlp\nwidths: [8, 16]\noptimizer: {<<: &a {name: sgd}, lr: .01}",
    ],
)
def test_a_file_as_people_type_it(load, content):
    assert load(content) == load(CLEAN)


def test_values_on_the_command_line():
    overrides = [
        "widths=8,16",
        "data.path=[red] a: b #1=.txt",
        "scaling.overrides.blocks.*.router.weight=readout",
        "optimizer.options.betas=[0.9, 0.95]",
        "optimizer.options.eps=1e-12",
        "waive=one",
    ]
    config = load_config("gpt", overrides)
    assert config.widths == [8, 16]
    assert config.data.path == "[red] a: b #1=.txt"
    assert config.scaling.overrides == {"blocks.*.router.weight": "readout"}
    assert config.optimizer.options == {"betas": [0.9, 0.95], "eps": 1e-12}
    assert config.waive == ["one"]


def test_files_are_found_beside_the_config(load, tmp_path):
    (tmp_path / "net.py").touch()
    config = load("model: {factory: 'net.py:build'}\ndata: {path: elsewhere.txt}")
    assert config.model.factory == f"{tmp_path / 'net.py'}:build"
    assert config.data.path == "elsewhere.txt"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("widhts=[8,16]", "Unknown key widhts. Did you mean widths?"),
        ("width=8", "Did you mean widths or tune.width?"),
        ("optimizer.options.betas=[a,b]", "cannot be the text 'a'"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("data.batch-size=1", "Did you mean data.batch_size?"),
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("model.depth=4", "write model.options.depth"),
        ("optimizer=sgd", "such as optimizer.name=sgd"),
        ("optimizer.name=adamm", "Did you mean adam"),
        ("steps", "Expected key=value"),
        ("steps=many", "steps: Value 'many'"),
        ("steps=2.5", "steps: Value '2.5'"),
        ("seeds=", "seeds"),
        ("steps=1", "steps must be at least 2"),
        ("seeds=0", "seeds must be"),
        ("max_seeds=1", "max_seeds must be at least 3"),
        ("optimizer.lr=0,01", "optimizer.lr: Value '0,01'"),
        ("optimizer.lr=.nan", "optimizer.lr must be a finite"),
        ("widths=[64]", "at least two"),
        ("widths=[64,64]", "twice"),
        ("widths=[0,64]", "above 0"),
        ("widths=[[8],[16]]", "widths"),
        ("widths=[64", "Bad YAML"),
        ("depths=[2,4]", "depths takes one value"),
        ("model.config=gpt2", "preset hf"),
        ("engine.zero_stage=2", "deepspeed"),
    ],
)
def test_a_bad_override_names_its_key(override, message):
    with pytest.raises(ValueError) as error:  # noqa: PT011 - compared as text below
        load_config("gpt", [override])
    assert message in str(error.value)


def test_a_joint_path_keeps_its_pairs():
    config = load_config("gpt", ["widths=[128,32,64]", "depths=[4,2,2]"])
    assert (config.widths, config.depths) == ([32, 64, 128], [2, 2, 4])
    with pytest.raises(ValueError, match="depths must not fall as widths rise"):
        load_config("gpt", ["widths=[32,64,128]", "depths=[8,4,2]"])


def bomb(level):
    return f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is a mapping"),
        ("steps: 4", "no model"),
        ("preset: gtp", "Did you mean gpt"),
        ("preset: gpt\nsteps: 2\nsteps: 3", "line 3.*duplicate key steps"),
        ("preset: gpt\ndata.seed: 1\ndata: {seed: 2}", "set twice"),
        ("preset: gpt\ndata:\n\tseed: 1", "line 3"),
        ("preset: gpt\n---\npreset: mlp", "single document"),
        ("preset: gpt # café".encode("cp1252"), "Line 1 is not UTF-8"),
        ("#" * 300_000, "256 KiB"),
        ("a: " + "[" * 100_000, "16 levels"),
        ("a0: &a0 x\n" + "".join(map(bomb, range(1, 10))), "aliases written out"),
        (f"a0: &a0 {'x' * 100_000}\n" + bomb(1), "aliases written out"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30)), "16 levels"),
        ("a: &a [*a]", "no finished anchor"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


@pytest.mark.parametrize(
    "value",
    [
        "!!python/object/apply:os.mkdir [made]",
        "${oc.env:HOME}",
        '["\\x24{oc.env:HOME}"]',
        "${steps}",
    ],
)
def test_reading_runs_and_expands_nothing(load, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"not allowed|not expanded"):
        load(f"preset: gpt\nmodel.options.x: {value}")
    with pytest.raises(ValueError, match=r"not allowed|not expanded"):
        load_config("gpt", [f"model.options.x={value}"])
    assert not Path("made").exists()
