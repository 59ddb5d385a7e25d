"""A launched command changes none of the user's files, under each protection of this machine."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from warm_launcher import serving

from mupcheck.launch.launching import Request, ScriptError, Session
from mupcheck.launch.protection import Protection

SCRIPT = str(Path(__file__).with_name("writers.py"))
WRITERS = list(runpy.run_path(SCRIPT)["WRITERS"])
FILES = "config.json linked.txt old.pt log.txt torch.pt cpp.pt rust.safetensors child.txt shell.txt"
AS_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
DRIVER = """
import sys
from mupcheck.launch.launching import Request, Session
request = Request(command=sys.argv[1:], values={"width": 8})
with Session() as session, session.prepared(request) as launch:
    launch.run(60)
    print(launch.protection, launch.notes.read("output"), sep="\\n")
"""


def offers_overlay():
    if not shutil.which("unshare"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        mount = "mount -t overlay -o lowerdir=a,upperdir=b,workdir=c,userxattr overlay a"
        probe = f"mount -t tmpfs tmpfs {folder} && cd {folder} && mkdir a b c && {mount}"
        return subprocess.run(["unshare", "-Urm", "sh", "-c", probe]).returncode == 0


def offers_landlock():
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(444, 0, 0, 1) > 0


overlay = pytest.mark.skipif(not offers_overlay(), reason="needs an overlay in a user namespace")
landlock = pytest.mark.skipif(not offers_landlock(), reason="needs Landlock")
each_protection = pytest.mark.parametrize(
    "kind",
    [pytest.param("overlay", marks=overlay), pytest.param("landlock", marks=landlock), "audit"],
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with the results of an earlier run. At the end nothing has changed."""
    project = tmp_path / "my project: a,b"
    for name in [*(f"out/{name}" for name in FILES.split()), "earlier/a/b.pt", "backup/c.pt"]:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("a week of training")
    for name in ("runs.db", "isolated.txt"):
        (project / "out" / name).touch()
    (project / "helper.py").touch()
    (project / "latest").symlink_to("out")
    monkeypatch.chdir(project)
    before = state(project)
    yield project
    assert state(project) == before


def state(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def run(command, **options):
    """The lines that it printed, and the protection."""
    with Session(**options) as session:
        return run_in(session, command)


def run_in(session, command):
    with session.prepared(Request(command=command, values={"width": 8})) as launch:
        launch.run(60)
        return launch.notes.read("output").splitlines(), launch.protection


def python(code, *arguments):
    return [sys.executable, "-c", code, *map(str, arguments)]


def run_as_user(command, before="true"):
    """What mupcheck prints for a user without privileges, in a mount namespace of the test's."""
    outer = ["unshare", "-Urm", "sh", "-ec", f'{before}; exec "$@"', "sh"]
    result = subprocess.run([*outer, *AS_USER, *python(DRIVER, *command)], capture_output=True)
    return (result.stdout + result.stderr).decode()


@overlay
def test_an_overlay_takes_every_write(project):
    lines, protection = run([sys.executable, SCRIPT, *WRITERS])
    assert lines == [f"wrote {name}" for name in WRITERS]
    assert protection == Protection(kind="overlay")


@overlay
def test_an_overlay_takes_every_write_of_an_ordinary_user(project):
    first, *lines = run_as_user([sys.executable, SCRIPT, *WRITERS]).strip().splitlines()
    assert first == str(Protection(kind="overlay"))
    assert lines == [f"wrote {name}" for name in WRITERS]


@landlock
def test_landlock_refuses_every_write_and_names_the_files(project):
    lines, protection = run([sys.executable, SCRIPT, *WRITERS], protection="landlock")
    assert not [line for line in lines if line.startswith("wrote")]
    assert protection.kind == "landlock"
    # Only the bare C++ writer, whose error the script hides, leaves no trace.
    for name in set(FILES.split()) - {"cpp.pt"}:
        assert any(f"out/{name}" in refusal for refusal in protection.refused), name
    assert "--allow FOLDER" in str(protection)


@pytest.mark.parametrize(
    "writer", [name for name in WRITERS if name not in ("cpp", "create", "rm", "shell", "isolated")]
)
def test_the_audit_hook_stops_a_script_before_it_changes_a_file(project, writer):
    with pytest.raises(ScriptError, match=r"about to change .*a,b/\w+.*--allow FOLDER"):
        run([sys.executable, SCRIPT, writer], protection="audit")


def test_the_audit_hook_refuses_new_files_and_programs_that_it_cannot_see_into(project):
    command = [sys.executable, SCRIPT, "create", "rm", "shell", "isolated"]
    lines, protection = run(command, protection="audit")
    assert (lines, protection.kind, len(protection.refused)) == ([], "audit", 4)
    with pytest.raises(ScriptError, match=r"trust that program with --allow /.*/sh"):
        run(["sh", "-c", "echo > out/shell.txt"], protection="audit")
    assert run(["env", "A=1", "sh", "-c", "uname"], protection="audit")[0] == [os.uname().sysname]


@each_protection
def test_what_every_script_does_is_not_refused(project, kind):
    code = """
import helper, multiprocessing, os, shutil, sys, tempfile
os.makedirs("out", exist_ok=True)
shutil.rmtree("missing", ignore_errors=True)
shutil.rmtree(sys.argv[1])
shutil.copytree("earlier", sys.argv[1])
open(os.devnull, "w"), multiprocessing.Lock()
with tempfile.TemporaryDirectory() as folder, multiprocessing.Manager():
    print(open(shutil.copy(sys.argv[1] + "/a/b.pt", folder)).read())
"""
    expected = ["a week of training"], Protection(kind=kind)
    assert run(python(code, "{scratch}"), protection=kind) == expected


@each_protection
def test_an_allowed_folder_is_really_changed(project, tmp_path, kind):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to("data")
    code = "open('../data/tokens', 'w').write('abc')"
    _, protection = run(python(code), protection=kind, allow=[tmp_path / "link"])
    assert (tmp_path / "data/tokens").read_text() == "abc"
    assert protection == Protection(kind=kind, allowed=(str(tmp_path / "data"),))


@each_protection
def test_caches_last_for_the_session_and_only_downloads_stay(project, tmp_path, monkeypatch, kind):
    (hub := tmp_path / "cache/huggingface/hub").mkdir(parents=True)
    for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    code = """
import os, sys
for folder in sys.argv[1], *map(os.getenv, ["TORCH_HOME", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"]):
    print(os.path.exists(folder + "/file"))
    os.makedirs(folder, exist_ok=True)
    open(folder + "/file", "w")
"""
    with Session(protection=kind) as session:
        first, second = (run_in(session, python(code, hub))[0] for _ in range(2))
    assert (first, second) == (["False"] * 4, ["True"] * 4)
    assert set((tmp_path / "cache").rglob("*")) == {hub.parent, hub, hub / "file"}


@overlay
def test_a_cache_setting_that_holds_the_project_opens_nothing(project, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", ".")
    assert run([sys.executable, SCRIPT, "open"])[0] == ["wrote open"]


@overlay
def test_a_mount_inside_the_project_is_covered_too(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "shard").write_text("tokens")
    before = state(disk)
    script = "id -u; cat backup/shard; for f in backup/shard helper.py new out/log.txt; do "
    script += "echo new > $f; cat $f; done"
    printed = run_as_user(["sh", "-ec", script], before=f"mount --bind {disk} backup")
    assert printed.split("\n", 1)[1].split() == ["1000", "tokensnew", "new", "new", "new"]
    assert state(disk) == before


@overlay
def test_a_file_system_that_takes_no_overlay_is_read_only(project):
    # Overlays stack two deep at most.
    options = "lowerdir=$1,upperdir=up,workdir=work,userxattr"
    stack = f"stack() {{ mkdir up work; mount -t overlay -o {options} overlay $2; }}"
    before = f"{stack}; mount -t tmpfs tmpfs backup; cd backup; mkdir 0 1 2 a b; echo old > 0/f; "
    before += "(cd a; stack ../0 ../1); (cd b; stack ../1 ../2); cd 2"
    code = "import contextlib\nwith contextlib.suppress(OSError): open('f', 'w')\nprint(*open('f'))"
    printed = run_as_user(python(code), before)
    assert f"Refused: {project}/backup/2/f" in printed
    assert printed.split()[-1] == "old"


@overlay
def test_a_temporary_folder_that_is_itself_an_overlay_as_in_a_container(project, tmp_path):
    mount = "mount -t overlay -o lowerdir=a,upperdir=b,workdir=c,userxattr overlay a"
    (disk := tmp_path / "disk").mkdir()
    before = (
        f"mount -t tmpfs tmpfs {disk}; (cd {disk}; mkdir a b c; {mount}); export TMPDIR={disk}/a"
    )
    printed = run_as_user([sys.executable, SCRIPT, "open"], before)
    assert printed.split() == f"{Protection(kind='overlay')} wrote open".split()


@overlay
def test_a_folder_that_a_user_cannot_rename_is_named(project):
    printed = run_as_user(python("import os; os.rename('out', 'out.bak')"))
    assert "Refused: OSError: [Errno 18] Invalid cross-device link: 'out' -> 'out.bak'" in printed
    assert "{scratch}" in printed


@overlay
@pytest.mark.skipif(os.geteuid() != 0, reason="it gives folders to another group")
def test_folders_of_a_lab_group_take_new_files(tmp_path, monkeypatch):
    (out := tmp_path / "lab/me/out").mkdir(parents=True)
    files = {out / "config.json", out / "old.pt"}
    for path in files:
        path.touch()
    for path in (*files, out, out.parent, out.parent.parent):
        os.chown(path, 0, 12345)
    monkeypatch.chdir(out.parent)
    printed = run_as_user([sys.executable, SCRIPT, "open", "create", "remove"]).splitlines()
    assert [line.strip() for line in printed if "Refused" in line or "wrote" in line] == [
        f"Refused: {out}/config.json",
        "wrote create",
        "wrote remove",
    ]
    assert set(out.iterdir()) == files


@overlay
@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
@pytest.mark.parametrize("kind", ["overlay", "audit"])
def test_data_that_is_staged_in_memory_is_kept(kind):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        code = f"try: open('{folder}/new', 'w')\nexcept PermissionError: pass"
        run(python(code), protection=kind)
        assert os.listdir(folder) == []


@landlock
def test_workers_out_of_reach_are_protected_and_the_report_says_how(project):
    with serving() as srun:
        lines, protection = run([*srun, "1", SCRIPT, "open", "rm"])
        assert (protection.kind, protection.is_late) == ("landlock", True)
        assert str(project / "out/config.json") in protection.refused
        job = 'rm out/child.txt; echo > out/shell.txt; echo "$1"'
        lines, protection = run([*srun, "1", "bash", "-c", job, "bash", "one argument"])
    assert lines[-1] == "one argument"
    assert (protection.kind, protection.is_late, len(protection.refused)) == ("landlock", True, 2)


@overlay
def test_the_users_own_bash_env_is_read(tmp_path, monkeypatch):
    (tmp_path / "modules").write_text("module() { echo loaded; }")
    monkeypatch.setenv("BASH_ENV", str(tmp_path / "modules"))
    assert run(["bash", "-euc", "module"]) == (["loaded"], Protection(kind="overlay"))


def test_several_launches_report_the_weakest_protection():
    strong = Protection(kind="overlay", refused=("a",))
    weak = Protection(kind="landlock", is_late=True, refused=("a", "b"))
    assert strong | weak == weak | strong == weak
