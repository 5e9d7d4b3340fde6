"""`track`, against the real libraries: Weights & Biases offline, and MLflow in a local database."""

import json
import os
import shutil
import signal
import struct
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import gymnasium
import psutil
import pytest
import quick
from outcomes import assert_same_run, no_stray_warnings
from waiting import is_gone, wait_until

import canter
from canter.cli import main
from canter.tracking import tracker

pytestmark = no_stray_warnings

EVALUATED = {"eval_every_steps": 100, "eval_episodes": 1}


@pytest.fixture(autouse=True)
def _local_only(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    places = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (places | quiet | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}"}).items():
        monkeypatch.setenv(name, value)


def in_wandb():
    """The records, by id, from the files that `wandb sync` would send. Each is a log in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = {}
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (room := -at % 2**15) < 7:
                at += room
            _, length, kind = struct.unpack_from("<IHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            if kind not in (1, 4):  # It is not the last part.
                continue
            entry, whole = Record.FromString(whole), b""
            if entry.HasField("header"):
                continue
            if entry.HasField("run"):
                new = {"name": entry.run.display_name, "group": entry.run.run_group, "settings": {}, "metrics": []}
                record = records.setdefault(entry.run.run_id, new)
            record["settings"] |= (
                {x.key: json.loads(x.value_json) for x in entry.config.update} if entry.config.update else {}
            )
            if entry.HasField("history"):
                row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in entry.history.item}
                record["metrics"] += [(row["step"], *x) for x in row.items() if x[0] != "step" and x[0][0] != "_"]
            for file in entry.artifact.manifest.contents:
                record["policy"] = Path(file.local_path).read_bytes()
            if entry.HasField("exit"):
                record["failed"] = bool(entry.exit.exit_code)
    return records


def in_mlflow():
    import mlflow

    client, records = mlflow.MlflowClient(), {}
    for run in client.search_runs([client.get_experiment_by_name("canter").experiment_id]):
        history = (each for name in run.data.metrics for each in client.get_metric_history(run.info.run_id, name))
        records[run.info.run_id] = record = {
            "name": run.info.run_name,
            "group": run.data.tags.get("group", ""),
            "settings": run.data.params | run.data.tags,
            "metrics": [(each.step, each.key, each.value) for each in history],
            "failed": run.info.status == "FAILED",
        }
        if client.list_artifacts(run.info.run_id):
            record["policy"] = Path(client.download_artifacts(run.info.run_id, "policy.safetensors")).read_bytes()
    return records


READERS = {"wandb": in_wandb, "mlflow": in_mlflow}
both = pytest.mark.parametrize("kind", READERS)
either = pytest.mark.parametrize("kind", ["wandb", pytest.param("mlflow", marks=pytest.mark.long)])


def logged(run):
    rows = (row.dropna().to_dict() for _, row in run.metrics.iterrows())
    return sorted((row["step"], name, value) for row in rows for name, value in row.items() if name != "step")


def pole(pwd, data, pin):
    return gymnasium.make("CartPole-v1")


@both
@pytest.mark.long(but_first=True)
def test_a_run_that_fails_and_is_resumed_and_extended_has_one_record_with_each_value_once(kind):
    settings = {"env": pole, "env_kwargs": {"pwd": "hunter2", "data": "/home/ada/pole.csv", "pin": 86421357}}
    with pytest.raises(ZeroDivisionError):  # Past its checkpoint at 140, and past a row that it will write again.
        quick.train(track=kind, callbacks=[quick.At(160, lambda _: 1 / 0)], **EVALUATED | settings)
    (first,) = READERS[kind]().values()
    assert (first["failed"], "policy" in first, max(first["metrics"])[0]) == (True, False, 150)

    with pytest.warns(canter.CanterWarning, match="The budget changes"):
        run = quick.train(steps=260, **EVALUATED | settings)  # The run remembers its tracker.
    (record,) = READERS[kind]().values()
    assert len(record["metrics"]) == len(logged(run)) > 50
    # The row at 150 was sent under the old budget's schedules.
    assert [each for each in sorted(record["metrics"]) if each[0] != 150] == [x for x in logged(run) if x[0] != 150]
    assert (record["name"], record["failed"]) == ("run", False)
    assert record["policy"] == Path("run/policy.safetensors").read_bytes()
    sent = {name: str(record["settings"][name]) for name in ("algorithm", "steps", "batch_size", "env_kwargs.pin")}
    assert sent == {"algorithm": "ppo", "steps": "260", "batch_size": "32", "env_kwargs.pin": "withheld"}
    files = [*Path().glob("wandb/**/*.wandb"), *Path().glob("mlflow.db")]
    assert not [
        word for word in (b"hunter2", b"/home/ada", b"86421357") if any(word in path.read_bytes() for path in files)
    ]


@either
def test_a_finished_run_is_sent_afterwards_and_tracking_changes_no_result(kind):
    run = quick.train(**EVALUATED)
    assert main(["resume", "run", "--track", kind]) == 0
    assert_same_run(quick.train("tracked", track=kind, **EVALUATED).path, run.path)
    assert [sorted(record["metrics"]) for record in READERS[kind]().values()] == [logged(run)] * 2


@pytest.mark.long
@both
@pytest.mark.parametrize("how", [{"jobs": 2}, {"jobs": 1, "vectorize": True}], ids=["processes", "seed batch"])
def test_a_studys_runs_are_named_and_their_seeds_grouped(kind, how):
    settings = quick.SETTINGS | {"grid": {"lr": [1e-3, 1e-2]}, "track": kind}
    canter.compare("ppo", "CartPole-v1", seeds=2, score_episodes=2, out="runs/rates", **settings | how)
    found = sorted((record["group"], record["name"], "policy" in record) for record in READERS[kind]().values())
    titles = [f"ppo (lr={lr}) on CartPole-v1" for lr in (0.001, 0.01)]
    assert found == [(f"runs/rates: {title}", f"{title}, seed {seed}", True) for title in titles for seed in (0, 1)]


@pytest.mark.long
def test_rows_that_died_with_the_librarys_process_are_sent_again(monkeypatch):
    monkeypatch.setattr(tracker, "_SEND_EVERY_SECONDS", 0)
    before = set(psutil.Process().children(recursive=True))

    def kill_once_rows_are_taken(training):
        own = training.recorder._tracker
        wait_until(lambda: own.poll() or own._sent == len(own._rows) > 0)
        for process in set(psutil.Process().children(recursive=True)) - before:
            process.kill()
        wait_until(lambda: all(is_gone(each.pid) for each in set(psutil.Process().children()) - before))

    run = quick.train(track="wandb", callbacks=[quick.At(120, kill_once_rows_are_taken)])
    assert [sorted(set(record["metrics"])) for record in in_wandb().values()] == [logged(run)]


@pytest.mark.long
def test_what_was_sent_while_switched_off_does_not_count_and_a_copy_gets_its_own_record(monkeypatch):
    with monkeypatch.context() as patches:
        patches.setenv("WANDB_MODE", "disabled")
        run = quick.train(track="wandb")
    quick.train()
    shutil.copytree("run", "copy")
    quick.train("copy")
    Path("run").rename("moved")
    quick.train("moved")
    assert [sorted(record["metrics"]) for record in in_wandb().values()] == [logged(run)] * 2


@pytest.mark.long
def test_of_auto_only_the_winner_is_tracked_from_its_first_step():
    run = canter.train("auto", "CartPole-v1", steps=60_000, track="wandb", progress=False, stop_at_return=100)
    assert [sorted(record["metrics"]) for record in in_wandb().values()] == [logged(run)]


@both
def test_a_missing_tracker_is_refused_before_anything_is_made(kind, monkeypatch):
    folder_of_records = ModuleType(kind)  # What `import wandb` finds beside a folder of that name.
    folder_of_records.__spec__ = ModuleSpec(kind, None, is_package=True)
    monkeypatch.setitem(sys.modules, kind, folder_of_records if kind == "wandb" else None)
    for start in (
        lambda: quick.train(track=kind),
        lambda: canter.train("auto", "CartPole-v1", track=kind),
        lambda: canter.compare("ppo", "CartPole-v1", track=kind),
    ):
        with pytest.raises(canter.CanterError, match=rf"canter\[{kind}\]"):
            start()
    assert not list(Path().iterdir())


@pytest.mark.long
def test_a_tracker_that_fails_stops_nothing_and_gets_it_all_later(monkeypatch):
    Path("blocked").touch()
    with monkeypatch.context() as patches:
        patches.setenv("MLFLOW_TRACKING_URI", "sqlite:///blocked/mlflow.db")
        with pytest.warns(canter.CanterWarning, match="Tracking with mlflow failed.*the same command sends"):
            assert quick.train(track="mlflow").finished
    run = quick.train()
    assert [sorted(record["metrics"]) for record in in_mlflow().values()] == [logged(run)]


def test_a_tracker_that_hangs_holds_up_neither_training_nor_the_end(monkeypatch):
    if not hasattr(signal, "SIGSTOP"):
        pytest.skip("needs SIGSTOP")
    for name in ("_QUIET_SECONDS", "_PATIENCE_SECONDS"):
        monkeypatch.setattr(tracker, name, 0.1)
    monkeypatch.setattr(tracker.TrackingService, "grace_seconds", 0)
    before, frozen = set(psutil.Process().children()), []

    def freeze(_):
        wait_until(lambda: frozen.extend(set(psutil.Process().children()) - before) or frozen)
        wait_until(lambda: "serve()" in " ".join(frozen[0].cmdline()))  # Before its exec, it would freeze us too.
        frozen[0].suspend()

    with pytest.warns(canter.CanterWarning, match="it does not answer"):
        assert quick.train(track="wandb", callbacks=[quick.At(20, freeze)]).finished
    assert not frozen[0].is_running()


@pytest.mark.long
@both
def test_gradients_vectors_and_the_quantiles_of_histograms_are_sent(kind):
    class Watched(canter.agents.PPO):
        def update(self, batch, random):
            return super().update(batch, random) | {"v": batch.reward[:2], "histogram/reward": batch.reward}

    run = quick.train(algorithm=Watched, track=kind, log_gradients=True)
    (record,) = READERS[kind]().values()
    assert sorted(record["metrics"]) == logged(run)
    assert {"v/1", "histogram/reward/median", "grad_norm/actor.head"} <= {name for _, name, _ in record["metrics"]}


@pytest.mark.long
def test_any_metrics_name_is_made_fit_for_mlflow():
    names = ["a*b", "../up", "/root", "x//y", "温度"]
    quick.train(track="mlflow", callbacks=[quick.At(20, lambda training: [training.log(name, 1) for name in names])])
    (record,) = in_mlflow().values()
    assert {"a_b", "_../up", "_/root", "x/_/y", "温度"} <= {name for _, name, _ in record["metrics"]}
