import csv
import math
import re

import pandas as pd
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from mupcheck._base.storage import csv_files
from mupcheck._base.storage.csv_files import write_table
from mupcheck.coord_check import exponents, judge
from mupcheck.coord_check.storage.recordings import read_table

CLEAN = "width,module,t,l1\n512,café,1,0.25\n1024,,1,1234.5\n2048,1.10,2,1.5e-05\n"
EXPECTED = pd.DataFrame(
    {
        "width": [512, 1024, 2048],
        "module": ["café", "", "1.10"],
        "t": [1, 1, 2],
        "l1": [0.25, 1234.5, 1.5e-5],
    }
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path)

    return read


def recorded(modules, values=None, width=64, seed=0):
    keys = {"width": width, "seed": seed, "t": 1, "quantity": "activation"}
    return pd.DataFrame({**keys, "module": modules, "call": 0, "l1": values or 0.5})


RESAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "padding": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": 'My 5" check, width and t\n\nsep=,\n' + CLEAN,
    "comment": CLEAN + "# made on Tuesday, by me\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "header case": CLEAN.replace("width,module,t,l1", " Width,MODULE ,T,L1"),
    "one header's case": CLEAN.replace("l1", "L1"),
    "header repeated": CLEAN.replace("2048", "width,module,t,l1\n2048"),
    "index": ",width,module,t,l1\n0,512,café,1,0.25\n1,1024,,1,1234.5\n2,2048,1.10,2,1.5e-05",
    "german": "width;module;t;l1\n512;café;1;0,25\n1.024;;1;1.234,5\n2.048;1.10;2,00;1,5E-05\n",
    "french": "width;module;t;l1\n512;café;1;0,25\n1\u202f024;;1;1 234,5\n2048;1.10;2;1,5E-05\n",
    "us": 'width,module,t,l1\n512.0,café,1,.25\n"1,024",,1,"1,234.50"\n"2,048",1.10,2,0.000015\n',
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
}


@pytest.mark.parametrize("content", RESAVED.values(), ids=RESAVED)
def test_a_resaved_file_gives_the_same_frame(read, content):
    assert_frame_equal(read(content), EXPECTED, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("width;module;t;l1\n64;a;1;1,234\n", "line 2: l1 is '1,234', which may be 1.234 or 1234"),
        ("width;module;t;l1\n512;a;1;0.5\n1.024;a;1;0.5\n", "line 3: width is '1.024', which may"),
        (
            "width;module;t;l1\n64;a;1;0,5\n64;b;1;0.5\n",
            "line 3: l1 is '0.5', but another is '0,5'",
        ),
        ("width,module,t,l1\n64,a,1,0,5\n", "line 2: expected 4 cells, found 5"),
        ("width,module,t,l1,\n64,a,1,0,5\n", "line 2: expected 4 cells, found 5"),
        (CLEAN + "4096,a,1", "line 5: expected 4 cells, found 3"),
        ("Title\n\n" + CLEAN + "64,a,1,50%\n", "line 7: l1 is '50%', which is not a number"),
        (CLEAN + ",a,1,0.5\n", "line 5: width is '', but must be a positive number"),
        (CLEAN + "64,a,1.5,0.5\n", "line 5: t is '1.5', but must be a whole number"),
        (CLEAN + '64,"a,1,0.5\n64,b,1,0.5\n', "line 5: unexpected end of data"),
        ("width,quantity,module,t,l1\n64,,a,1,2\n", "a quantity is ''"),
        ("width,module,t,l1,l1\n64,a,1,2,3\n", "two columns are named 'l1'"),
        ("Title\nwidth,layer,t,l1\n64,a,1,2\n", "the columns module: line 2 is 'width,layer"),
        ("width,module,t,l1\n", "no rows"),
        (CLEAN + "64,a\0,1,2\n", "is not text"),
        ("", "the file is empty"),
        (b"PK\x03\x04...", "workbook"),
        (b"\x80\x04cos\nsystem\n", "pickle"),
        (b"\x81\x8d\x90", "Save it as UTF-8"),
        ("width,module,t," + ",".join(f"s{i}" for i in range(300)), "limit of 256 columns"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_doubtful_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


def test_a_frame_saved_by_pandas_keeps_its_types(tmp_path):
    frame = pd.DataFrame(
        {
            "width": [0.125, 0.5, 1.0, 2.0],
            "module": ["0", "NA", "null", ""],
            "t": [0, 1, 2, 3],
            "l1": [0.1, math.nan, math.inf, 0.0],
            "RMS": [1.0, 2.0, math.nan, -4.0],
            "optimizer": "adam",
        }
    )
    frame.to_csv(tmp_path / "mup.csv")
    assert_frame_equal(read_table(tmp_path / "mup.csv"), frame, check_exact=True)


def test_a_restyled_quantity_is_not_lost_to_the_judge(read):
    spellings = ["Update", "ACTIVATION.", "lr", "LR", "MyProbe"]
    frame = read("width,t,module,quantity\n" + "".join(f"8,1,a,{name}\n" for name in spellings))
    assert list(frame["quantity"]) == ["update", "activation", "lr", "lr", "MyProbe"]


def test_a_table_above_the_limit_is_refused_unread(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        with (tmp_path / name / "data.csv").open("wb") as file:
            file.truncate(csv_files.MAX_BYTES // 2 + 1)
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(csv_files.MAX_BYTES + 1)
    for path in (tmp_path, tmp_path / "large.csv"):
        with pytest.raises(ValueError, match="limit of 256 MiB"):
            read_table(path)


AWKWARD = st.text("'=+-@ \t\r\n\",;|#a0.", max_size=5)
ANY_NAME = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)


@seed(0)
@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(AWKWARD | ANY_NAME, st.floats()), min_size=1, max_size=8))
def test_any_name_and_float_round_trips_as_text(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    frame = recorded(*map(list, zip(*rows, strict=True)))
    write_table(frame, path)
    assert_frame_equal(read_table(path), frame, check_exact=True)
    with path.open(newline="", encoding="utf-8") as file:
        cells = [row["module"] for row in csv.DictReader(file)]
    assert not [cell for cell in cells if cell.lstrip(" ").startswith(tuple("=+-@\t\r\n"))]


def test_only_dangerous_text_is_altered_on_disk(tmp_path):
    frame = recorded(["=1+1", "'=1+1", "'quoted", "<script>", "1.10"]).assign(**{"@stat": -1.5})
    write_table(frame, tmp_path / "data.csv")
    on_disk = pd.read_csv(tmp_path / "data.csv")
    assert list(on_disk["module"]) == ["'=1+1", "''=1+1", "'quoted", "<script>", "1.10"]
    assert list(on_disk["'@stat"]) == [-1.5] * 5
    assert_frame_equal(read_table(tmp_path), frame)


def save(folder, frame):
    folder.mkdir()
    write_table(frame, folder / "data.csv")


def test_folders_are_combined_in_order_of_size(tmp_path):
    for width, run in [(1024, 0), (64, 0), (64, 1), (256, 0)]:
        save(tmp_path / f"width{width}_{run}", recorded(["a"], [width + 0.5], width, run))
    save(tmp_path / ".staging", recorded(["a"]))
    (tmp_path / "notes").mkdir()
    frame = read_table(tmp_path)
    assert list(frame["l1"]) == [64.5, 64.5, 256.5, 1024.5]
    assert list(frame["seed"]) == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (recorded(["a"]), "both hold width 64, seed 0"),
        (recorded(["a"], width=2).rename(columns={"width": "depth"}), "both have depth, width"),
        (recorded(["b"], width=128), "no module in common"),
    ],
)
def test_folders_that_clash_are_refused(tmp_path, other, message):
    save(tmp_path / "mup", recorded(["a"]))
    save(tmp_path / "sp", other)
    with pytest.raises(ValueError, match=f"mup.*sp.*{message}"):
        read_table(tmp_path)


def test_a_path_without_data_says_what_to_give(tmp_path):
    with pytest.raises(FileNotFoundError, match="directly above the runs"):
        read_table(tmp_path)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        read_table(tmp_path / "absent")


LOG = """step,iter,train/loss,attn_act_abs_mean,mlp_act_abs_mean
0,0,4.2
1,1,4.1,0.5,0.25
2,2,4.0,3,nan
"""


def log_runs(root, *names, content=LOG):
    for name in names:
        (root / name).mkdir()
        (root / name / "log.csv").write_text(content)


@pytest.mark.parametrize(
    ("other", "axis", "sizes"),
    [("width1024_depth2_seed7", "width", (256, 1024)), ("width256_depth8_seed7", "depth", (2, 8))],
)
def test_nanogpt_logs_start_at_the_first_forward_pass(tmp_path, other, axis, sizes):
    log_runs(tmp_path, "width256_depth2_seed7", other)
    steps = [(1, "attn", 0.5), (1, "mlp", 0.25), (2, "attn", 3.0), (2, "mlp", math.nan)]
    rows = [(size, 7, *step) for size in sizes for step in steps]
    expected = pd.DataFrame(rows, columns=[axis, "seed", "t", "module", "l1"])
    assert_frame_equal(read_table(tmp_path), expected)


@pytest.mark.parametrize(
    ("other", "content", "message"),
    [
        ("width512_depth4_seed1", LOG, "both width and depth"),
        ("width512_depth2_seed1_lr0.1", LOG, "differ in more than"),
        ("width512_depth2_seed1", "step,iter,train/loss\n0,0,4.2\n", "mup_enable_coord_check"),
        ("width512_depth2_seed1", LOG + "3,3,3.9,0.5", "line 5: expected 5 cells"),
        ("width512_depth2_seed1", LOG + "3,2,3.9,0.5,0.5", "same iter twice"),
        ("width512_depth2_seed1", LOG[: LOG.index("1,1")], "before its first step"),
    ],
)
def test_nanogpt_logs_of_another_check_are_refused(tmp_path, other, content, message):
    log_runs(tmp_path, "width256_depth2_seed1")
    log_runs(tmp_path, other, content=content)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path)


def test_an_unfinished_or_lone_nanogpt_run_is_named(tmp_path):
    log_runs(tmp_path, "width256_depth2_seed1")
    (tmp_path / "width512_depth2_seed1").mkdir()
    with pytest.raises(FileNotFoundError, match=r"width512.*finish that run"):
        read_table(tmp_path)
    with pytest.raises(ValueError, match="single run"):
        read_table(tmp_path / "width256_depth2_seed1" / "log.csv")


@pytest.mark.parametrize(
    "name", ["depth{}_width256_seed{}", "seed={1}-Depth={0}", "mup_depth_{}_seed_{}"]
)
def test_a_run_folder_names_its_keys_in_any_order(tmp_path, name):
    log_runs(tmp_path, *(name.format(depth, seed) for depth in (2, 8) for seed in (1, 3)))
    runs = read_table(tmp_path).groupby(["depth", "seed"]).size()
    assert runs.to_dict() == {(2, 1): 4, (2, 3): 4, (8, 1): 4, (8, 3): 4}


@pytest.mark.parametrize("column", ["{}_act_abs_mean", "{}_l1", "l1/{}"])
def test_a_column_for_each_layer_becomes_rows(read, column):
    header = f"Step,loss,{column.format('a')},{column.format('b.0')},width\n"
    frame = read(header + "0,4,1,2,8\n1,3,3,,8\n")
    assert frame[["t", "module"]].values.tolist() == [[0, "a"], [0, "b.0"], [1, "a"], [1, "b.0"]]
    assert frame["l1"].fillna(-1).tolist() == [1, 2, 3, -1]


def test_columns_that_may_be_anything_are_not_taken_for_layers(read):
    with pytest.raises(ValueError, match="call it NAME_l1, or reshape"):
        read("width,step,fc,accuracy\n8,0,1,2\n")


def power_law(power, seeds=(0, 1), widths=(32, 64, 128, 256)):
    rows = [(w, s, t, "fc", (t + s / 99) * w**power) for w in widths for s in seeds for t in (1, 2)]
    return pd.DataFrame(rows, columns=["width", "seed", "t", "module", "l1"])


@pytest.mark.parametrize("labels", [("mup", "sp"), (True, False), (0.1, 0.0)])
@pytest.mark.parametrize("other", ["same seeds", "other seeds", "no seeds"])
def test_two_experiments_in_one_table_are_not_pooled(labels, other):
    second = power_law(1, seeds=(2, 3) if other == "other seeds" else (0, 1))
    frame = pd.concat([power_law(0).assign(arm=labels[0]), second.assign(arm=labels[1])])
    with pytest.raises(ValueError, match="mixes runs with different `arm`"):
        judge(frame.drop(columns="seed") if other == "no seeds" else frame)


def test_columns_that_only_describe_one_experiment_are_let_through():
    frame = power_law(0)
    frame = frame.assign(heads=frame.width // 8, lr=frame.t / frame.width, rms=frame.l1 * 2)
    frame = frame.assign(name=[f"w{w}s{s}" for w, s in zip(frame.width, frame.seed, strict=True)])
    report = judge(frame.assign(data_seed=frame.seed + 5, optimizer="adam"))
    assert report.to_dict() == judge(power_law(0)).to_dict()


def test_exponents_takes_a_table_as_it_is_read(read):
    frame = read(power_law(0.5, seeds=[0]).drop(columns="seed").to_csv())
    assert exponents(frame)["exponent"].tolist() == pytest.approx([0.5, 0.5])


def test_a_slip_in_a_layers_column_is_named_by_its_line(read):
    with pytest.raises(ValueError, match="line 3: fc_l1 is '#DIV/0!'"):
        read("width,step,fc_l1\n8,0,1\n8,1,#DIV/0!\n")


@pytest.mark.parametrize("name", ["comparison.json", "sweep.csv", "log.csv"])
def test_a_folder_of_several_results_is_not_taken_for_one_of_them(tmp_path, name):
    save(tmp_path / "mlp", recorded(["a"]))
    (tmp_path / "width8").mkdir()
    (tmp_path / "width8" / name).write_text('{"format_version": 1}')
    with pytest.raises(ValueError, match=r"mlp and .*width8 hold different kinds"):
        read_table(tmp_path)
