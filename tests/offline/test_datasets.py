import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import quick
from gymnasium import spaces

import canter
from canter import CanterError, CanterWarning, offline
from canter.cli import main
from canter.data.reading import read_log

minari = pytest.importorskip("minari")

BRIEF = "--gamma 0.5 --updates 5 --target-every-updates 1 --hidden 8"


@pytest.fixture(autouse=True)
def _own_minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    quick.train(folder, steps=32)
    return folder


def test_minari_reads_what_was_played(run):
    policy = canter.load(run)
    result = offline.collect(policy, "CartPole-v1", "minari/cart/mine-v2", episodes=3, seed=4)
    assert result.returns.tolist() == canter.evaluate(policy, "CartPole-v1", episodes=3, seed=4).returns.tolist()
    assert list(minari.list_local_datasets()) == ["cart/mine-v2"]
    dataset = minari.load_dataset("cart/mine-v2")
    assert dataset.spec.total_steps == result.lengths.sum() == len(read_log("cart/mine-v2"))
    env = dataset.recover_environment()
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata(range(3)), strict=True):
        replayed = [env.reset(seed=about["seed"])[0], *(env.step(action)[0] for action in episode.actions)]
        assert (episode.observations == replayed).all()
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [True]
        assert not episode.truncations.any()
    assert len(read_log(dataset.filter_episodes(lambda episode: episode.id == 1))) == result.lengths[1]


class Counter(gymnasium.Env):
    """It never ends, and refills one array."""

    observation_space, action_space = spaces.Dict({7: spaces.Box(0, 1000, (1,))}), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.obs = {7: np.zeros(1, np.float32)}
        return self.obs, {}

    def step(self, action):
        self.obs[7] += 1
        return self.obs, action, False, False, {}


def test_noise_is_logged_as_it_was_taken_and_a_cap_is_a_truncation():
    with pytest.warns(CanterWarning, match="capped"):
        offline.collect(lambda obs: 0, Counter, "my data", episodes=1, epsilon=0.4, max_steps=1000)
    (episode,) = minari.MinariDataset("my data/data")
    assert episode.observations["7"].ravel().tolist() == list(range(1001))
    assert (episode.actions == episode.rewards).all()
    assert np.bincount(episode.actions) / 1000 == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.04)
    assert (episode.truncations.sum(), episode.truncations[-1], episode.terminations.any()) == (1, True, False)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing():
    Path("kept").mkdir()
    Path("kept/notes").touch()
    with pytest.raises(CanterError, match="already exists"):
        offline.collect(lambda obs: 0, "CartPole-v1", "kept")
    with pytest.raises(CanterError, match="Cannot write"):
        offline.collect(lambda obs: 0, "CartPole-v1", "kept/notes/data")
    with pytest.raises(FileNotFoundError):  # The user's own error.
        offline.collect(lambda obs: Path("gone").read_text(), "CartPole-v1", "data")
    odd = type("Odd", (Counter,), {"observation_space": spaces.Dict({"a/b": spaces.Discrete(2)})})
    with pytest.raises(CanterError, match="cannot hold the key 'a/b'"):
        offline.collect(lambda obs: 0, odd, "data")
    assert sorted(map(str, Path().rglob("*"))) == ["kept", "kept/notes"]


def test_reading_imports_and_builds_nothing_that_a_dataset_names(monkeypatch):
    offline.collect(lambda obs: 0, "CartPole-v1", "data", episodes=2)
    Path("named.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    file = Path("data/data/metadata.json")
    metadata = json.loads(file.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "named:Env"})
    file.write_text(json.dumps(metadata))
    assert read_log("data").terminated.sum() == 2

    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(CanterError, match="never builds the environment"):
        read_log("data")
    with pytest.raises(CanterError, match="Nothing is downloaded"):
        read_log("D4RL/door/human-v2")
    assert not Path("ran").exists()
    assert not Path("minari").exists()


@pytest.mark.parametrize("name", ["metadata.json", "main_data.hdf5"])
def test_a_cut_file_is_called_damaged(name):
    offline.collect(lambda obs: 0, "CartPole-v1", "data", episodes=2)
    file = Path("data/data", name)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(CanterError, match="is damaged"):
        read_log("data")


@pytest.mark.parametrize(
    ("env", "message"),
    [("Acrobot-v1", r"actions \(Discrete\(3\)\) are not the policy's"), ("Blackjack-v1", r"has shape \(4,\)")],
)
def test_a_dataset_of_other_spaces_is_refused(run, env, message):
    offline.collect(lambda obs: 0, env, "data", episodes=1, env_kwargs={"max_episode_steps": 3})
    with pytest.raises(CanterError, match=message):
        offline.estimate(run, "data")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(CanterError, match=r"\[datasets\]"):
        offline.collect(lambda obs: 0, "CartPole-v1", "data")


def test_the_commands_log_a_noisier_policy_and_estimate_from_it(run, capsys):
    def command(line):
        return main(line.split()), *capsys.readouterr()

    assert command(f"eval {run} --sample --epsilon 0.3 --episodes 5 --dataset data")[0] == 0
    status, out, err = command(f"estimate {run} data {BRIEF} --methods fqe dual-dice --seeds 2 --sample --json")
    printed = json.loads(out)
    assert (status, printed["episodes"], list(printed["methods"])) == (0, 5, ["fqe", "dual-dice"])
    assert "dual-dice, fit 2 of 2" in err
    settings = {"gamma": 0.5, "updates": 5, "target_every_updates": 1, "hidden": 8, "seeds": 2, "methods": "fqe"}
    called = offline.estimate(canter.load(run, sample=True), "data", **settings, progress=False)
    assert printed["methods"]["fqe"]["values"] == called.values["fqe"].tolist()

    status, out, err = command(f"estimate {run} data {BRIEF} --methods fqe --no-progress")
    assert (status, err) == (0, "")
    assert "Discounted return (gamma 0.5)" in out
    assert "over 3 seeds" in out
    assert "Did you mean 'updates'" in command(f"estimate {run} data --update 3")[2]
    assert "no setting 'steps' for fqe" in command(f"estimate {run} data --steps 3")[2]
    with pytest.raises(SystemExit):
        command("estimate --help")
    assert "--normalization-weight" in capsys.readouterr().out


class Guarded(Counter):
    """Gives a mask only as it is reset."""

    def __init__(self, password):
        self.password = password

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"action_mask": [1, 1, 0, 0]}


def test_a_dataset_holds_no_argument_of_the_users_environment_and_no_made_up_mask(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Guarded-v0", f"{__name__}:Guarded", max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    offline.collect(lambda obs: 0, spec.id, "data", episodes=1, env_kwargs={"password": "hunter2"})
    assert not any(b"hunter2" in path.read_bytes() for path in Path("data").rglob("*.*"))
    assert "mask" not in read_log("data").columns
