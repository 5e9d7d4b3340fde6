import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from canter.core.errors import RunError
from canter.runs.checkpoints import Checkpoints
from canter.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def claim(out="out", restart=False):
    return RunFolder.claim(out, "ppo", restart)


def make_run(text="first", restart=False):
    with claim(restart=restart) as folder:
        folder.config_path.write_text(text)
        folder.checkpoints_path.mkdir()
        Checkpoints(folder.checkpoints_path).path(5).touch()


def everything():
    return {
        path.as_posix(): path.is_file() and path.read_bytes() for path in Path().rglob("*") if "lock" not in path.name
    }


def test_numbered_folders_are_safe_and_never_shared():
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: RunFolder.claim(None, "../dqn ALE/Pong-v5", False), range(16)))
    assert {folder.path for folder in folders} == {Path(f"runs/dqn-ALE-Pong-v5-{n}") for n in range(1, 17)}
    for folder in folders:
        folder.release()


@pytest.mark.parametrize("restart", [False, True])
def test_second_claim_in_this_process_is_refused(restart):
    make_run()
    with claim(), pytest.raises(RunError, match="in use"):
        claim(restart=restart)
    with claim() as folder:
        assert folder.has_run


def test_live_process_blocks_and_killed_one_does_not():
    script = """
from canter.runs.folder import RunFolder
from canter.runs.files import replacing
folder = RunFolder.claim("out", "ppo", False)
folder.config_path.write_text("")
with replacing(folder.policy_path) as temporary:
    temporary.write_text("half")
    input("ready\\n")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"ready"
        with pytest.raises(RunError, match="in use"):
            claim(restart=True)
        assert list(Path("out").glob("*partial*"))
        process.kill()
    with claim() as folder:
        assert not folder.has_run
        assert not list(Path("out").glob("*partial*"))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("name", ["thesis.txt", "config.toml", "policy.safetensors", ".git", "catalog"])
def test_someone_elses_folder_is_left_alone(name, restart):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(RunError, match=f"not a run's folder: it holds {name}"):
        claim(restart=restart)
    assert [path.as_posix() for path in Path().rglob("*")] == ["out", f"out/{name}"]


def test_logs_and_hidden_files_neither_block_nor_get_removed():
    Path("out").mkdir()
    for name in (".DS_Store", "train.log", "slurm-12.out", "log.txt", "stderr", "Thumbs.db"):
        Path("out", name).write_text("mine")
    before = everything()
    folder = claim(restart=True)
    folder.config_path.write_text("")
    folder.discard()
    assert everything() == before


@pytest.mark.parametrize(
    ("out", "message"), [("file", "is a file"), ("file/run", "is a file"), ("a/" + "x" * 300, "writable")]
)
def test_unusable_out_leaves_nothing(out, message):
    Path("file").touch()
    with pytest.raises(RunError, match=message):
        claim(out)
    assert list(everything()) == ["file"]


@pytest.mark.parametrize("out", [None, "a/b é/c"])
def test_discard_removes_parents_too(out):
    folder = claim(out)
    folder.config_path.write_text("")
    folder.checkpoints_path.mkdir()
    folder.discard()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("restart", [False, True])
def test_discard_leaves_an_existing_run_in_its_place(restart):
    make_run()
    before = everything()
    claim(restart=restart).discard()
    assert everything() == before


def test_restart_moves_each_old_run_to_a_free_name():
    for text in ("first", "second", "third"):
        make_run(text, restart=True)
    texts = {path.name: (path / "config.toml").read_text() for path in Path().iterdir()}
    assert texts == {"out.old-1": "first", "out.old-2": "second", "out": "third"}


def test_restart_does_not_move_the_working_folder(monkeypatch):
    make_run()
    monkeypatch.chdir("out")
    with pytest.raises(RunError, match="from inside"):
        claim(".", restart=True)


def test_policies_without_their_run_are_moved_aside():
    with claim() as folder:
        folder.best_policy_path.write_text("best")
    with claim() as folder:
        assert not folder.best_policy_path.exists()
        assert RunFolder(folder.moved_to).best_policy_path.read_text() == "best"


def test_a_copy_without_hidden_files_is_still_a_run():
    make_run()
    for path in Path("out").glob(".*"):
        path.unlink()
    with claim() as folder:
        assert folder.has_run
