import mup as microsoft
import pytest
import unusual_models as zoo

from mupcheck.parametrization import Parametrization

BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))


@pytest.fixture
def theirs(tmp_path):
    path = tmp_path / "theirs.bsh"
    microsoft.make_base_shapes(zoo.mlp(24), zoo.mlp(48), savefile=str(path))
    return path


def test_mup_reads_our_file_as_its_own(theirs, tmp_path):
    Parametrization(zoo.mlp, 24).save_base_shapes(tmp_path / "ours.bsh")
    ours, own = (microsoft.load_base_shapes(path) for path in (tmp_path / "ours.bsh", theirs))
    assert {k: v.base_shape() for k, v in ours.items()} == {
        k: v.base_shape() for k, v in own.items()
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_base_width_is_read_from_mups_file(theirs, encoding):
    theirs.write_text(theirs.read_text(), encoding=encoding, newline="\r\n")
    assert Parametrization.from_base_shapes(zoo.mlp, theirs).base_width == 24
    assert Parametrization.from_base_shapes(lambda n: zoo.mlp(3 * n), theirs).base_width == 8


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "", "not a base-shapes file"),
        (lambda text: "{", "not a base-shapes file"),
        (lambda text: text.replace("24", "wide", 1), "positive sizes or null"),
        (lambda text: text.replace("24", "9" * 15, 1), "positive sizes or null"),
        (lambda text: "a: " + "[" * 2000, "not a base-shapes file"),
        (lambda text: "#" * 9 * 2**20, "over 8 MiB"),
        (lambda text: BOMB, "line 2: expected a name"),
        (lambda text: "a: !!python/object/apply:os.getcwd [x]", "positive sizes or null"),
        (lambda text: text + "0.bias: [32]\n", "twice"),
        (lambda text: text.replace("0.bias", "9.bias"), "another model"),
        (lambda text: text.replace("24", "25", 1), "At no width"),
        (lambda text: text.replace("24", "null", 1), "disagree on which axes"),
    ],
)
def test_a_wrong_file_is_refused(theirs, edit, message):
    theirs.write_text(edit(theirs.read_text()))
    with pytest.raises(ValueError, match=message):
        Parametrization.from_base_shapes(zoo.mlp, theirs)


def test_a_model_that_already_has_mups_readout_is_refused():
    with pytest.raises(ValueError, match="applied twice"):
        Parametrization(lambda width: microsoft.MuReadout(width, 3), 16)
