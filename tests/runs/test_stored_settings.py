"""A run that is continued takes from its folder whatever it is not given, whatever has become of the defaults."""

import re
import shutil
import tomllib
from pathlib import Path

import gymnasium
import pytest
import quick
import tomli_w
from gymnasium.envs.classic_control import CartPoleEnv
from next_release import next_release
from outcomes import StopAt, assert_same_run, no_stray_warnings
from subjects import without_curve

import canter
from canter.agents import DQN, PPO
from canter.agents.presets import presets_of
from canter.cli import main
from canter.envs import families
from canter.runs.config import resolve_config
from canter.runs.config_file import VALUES_BEFORE_THEY_EXISTED

pytestmark = no_stray_warnings
WITH_PRESET = {name: value for name, value in quick.SETTINGS.items() if name != "preset"}


@pytest.fixture(autouse=True)
def _quickly():
    with without_curve():
        yield


def train(out="run", algorithm="ppo", env="CartPole-v1", **settings):
    return canter.train(algorithm, env, out=out, **settings)


def config_of(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


@pytest.mark.parametrize(
    "go_on",
    [
        lambda: train(**WITH_PRESET),
        train,
        lambda: train(preset="CartPole-v1", config="run/config.toml"),
        lambda: main(["resume", "run"]),
        lambda: main(["train", "ppo", "CartPole-v1", "--out", "run"]),
    ],
    ids=["the same call", "no settings", "its own config", "canter resume", "canter train"],
)
@pytest.mark.long(but_first=True)
def test_a_run_goes_on_as_it_began_under_other_defaults_and_presets(go_on):
    train("unbroken", **WITH_PRESET)
    train(callbacks=[StopAt(110)], **WITH_PRESET)
    with next_release():
        go_on()
        new = train("new", **WITH_PRESET).agent.settings
    assert_same_run("run", "unbroken")
    assert (new.gamma, new.gae_lambda) == (0.5, 0.5)


def test_a_preset_that_is_gone_and_a_protocol_that_has_changed_lock_nobody_out(monkeypatch):
    small = {"steps": 20, "hidden": (8,), "compile": "off", "eval_every_steps": 0, "progress": False}
    train(algorithm="sac", env="Pendulum-v1", callbacks=[StopAt(10)], **small)
    assert config_of("run")["preset"] == "Pendulum-v1"
    classic = families.Family("classic", "gymnasium.envs.classic_control", settings={"frame_stack": 2})
    monkeypatch.setattr(families, "FAMILIES", (classic,))
    with next_release():
        config = resolve_config("sac", "Pendulum-v1", {"out": "run"}, "run/config.toml")
        assert resolve_config("sac", "Pendulum-v1", {"out": "run"}).values() == config.values()
        assert resolve_config("sac", "Pendulum-v1", {}).agent.frame_stack == 2
    assert (config.run.preset, config.agent.frame_stack) == ("Pendulum-v1", 1)


@pytest.mark.parametrize(
    ("given", "difference"),
    [({"gamma": 0.5}, "gamma was"), ({"preset": "none"}, "gae_lambda was"), ({"preset": "atari"}, "clip was")],
)
def test_what_is_given_and_differs_is_refused(given, difference):
    train(env="Acrobot-v1", callbacks=[StopAt(10)], **WITH_PRESET)
    with pytest.raises(canter.CanterError, match=difference):
        train(env="Acrobot-v1", **given)


def test_another_preset_with_the_same_values_leaves_the_budget_alone():
    own = {name: value for name, value in presets_of("ppo")["CartPole-v1"].items() if name != "steps"}
    train(callbacks=[StopAt(10)], **WITH_PRESET | own)
    assert train(preset="none", **own).steps == 240


def test_the_budget_is_the_last_that_was_given_and_what_is_kept_is_said(capsys):
    quick.train(steps=60, lr=1e-3, entropy_weight=0)
    with pytest.raises(ZeroDivisionError):  # Before any checkpoint has the new budget.
        train(steps=120, callbacks=[quick.At(62, lambda _: 1 / 0)])
    assert train(progress=True).steps == 120
    assert re.search("as stored, since none were given: .*steps=120", capsys.readouterr().err)


@pytest.mark.parametrize(("double", "said"), [(True, ""), (False, "double=False")])
def test_a_value_that_the_settings_fill_in_is_not_said_to_be_kept(double, said):
    assert resolve_config("dqn", "CartPole-v1", {"preset": "none"}, stored={"double": double}).describe_kept() == said


@pytest.mark.parametrize("algorithm", ["dqn", "td3"])
def test_an_agent_that_always_acts_at_random_learns_from_single_steps_unless_told_otherwise(algorithm):
    def n_step(stored=None, **given):
        return resolve_config(algorithm, None, given, stored=stored or {}, has_own_source=True).agent.longest_n_step

    always = {"random_steps": "all"}
    assert n_step(**always) == n_step(always) == 1 < n_step()
    assert n_step(**always, n_step=3) == n_step(always | {"n_step": 3}) == 3


def test_a_restart_takes_nothing():
    quick.train(gamma=0.5, callbacks=[StopAt(10)])
    assert quick.train(restart=True, callbacks=[StopAt(10)]).agent.settings.gamma == 0.99


def test_an_environment_gets_its_stored_arguments_but_code_is_asked_for_again():
    class Heavy(CartPoleEnv):
        def __init__(self, weights):
            super().__init__()
            assert weights == (1, 2)

    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    quick.train(env=Heavy, env_kwargs={"weights": (1, 2)}, wrappers=wrappers, callbacks=[StopAt(10)])
    with pytest.raises(canter.CanterError, match="Your own wrappers cannot be stored"):
        train(env=Heavy)
    with pytest.raises(canter.CanterError, match="environment was"):
        train()
    assert train(env=Heavy, wrappers=wrappers).steps == 240


@pytest.mark.parametrize("named", [{"encoder": "trap.py:x"}, {"wrappers": ["trap.py:x"]}, {"eval_env": "trap:X-v0"}])
def test_nothing_that_the_folder_names_is_executed(named):
    with pytest.raises(ZeroDivisionError):  # Before any checkpoint, whose copy would overrule config.toml.
        quick.train(callbacks=[quick.At(68, lambda _: 1 / 0)])
    Path("trap.py").write_text("open('ran', 'w').close()")
    Path("run/config.toml").write_text(tomli_w.dumps(config_of("run") | named))
    with pytest.raises(canter.CanterError, match="different run"):
        train()
    assert not Path("ran").exists()


def test_a_setting_that_the_run_lacks_takes_its_old_value_and_not_the_default():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "ppo", "run")
    with pytest.raises(canter.CanterError, match="seed_globals was False"):
        train(seed_globals=True)
    of_its_file = resolve_config("ppo", "CartPole-v1", {}, "run/config.toml").values()
    with pytest.warns(canter.CanterWarning, match="The budget changes|may not be exact, since .* was"):  # Elsewhere.
        train(steps=130)
    for name in ("seed_globals", "clip_obs"):
        usual = resolve_config("ppo", "CartPole-v1", {}).values()[name]
        assert config_of("run")[name] == of_its_file[name] == VALUES_BEFORE_THEY_EXISTED[name] != usual


def test_a_learner_keeps_its_settings_and_its_masks():
    env = CartPoleEnv()
    spaces, obs = (env.observation_space, env.action_space), env.reset(seed=0)[0]
    with canter.Learner("dqn", *spaces, out="run", masks=True, hidden=(8,), compile="off", progress=False) as learner:
        learner.act(obs, [1, 0])
        learner.observe(1.0, obs, True)
    with next_release(), canter.Learner("dqn", *spaces, out="run") as learner:
        assert (learner.step, learner.agent.settings.dueling, learner.act(obs, [0, 1])) == (1, False, 1)


class Patient(PPO):
    class Settings(PPO.Settings):
        value_weight: float = 0.1
        gae_lambda: float = 0.98  # As its parent's.
        epochs: int  # No default of its own.


class Deeper(Patient):
    class Settings(Patient.Settings):
        clip: canter.Schedule = 0.3


class Wide(PPO.Settings):
    hidden: tuple[int, ...] = (9,)


class Rates:
    value_weight: float = 0.1
    gae_lambda: float = 0.98


class OfTwoParents(PPO):
    class Settings(Wide, Patient.Settings):
        pass


class WithMixin(PPO):
    class Settings(Rates, PPO.Settings):
        pass


@pytest.mark.parametrize("algorithm", [Patient, Deeper, OfTwoParents, WithMixin])
@pytest.mark.parametrize("preset", ["auto", "Acrobot-v1"])
def test_own_defaults_beat_a_preset_and_lose_to_a_keyword(algorithm, preset):
    tuned, own = (resolve_config(each, "Acrobot-v1", {"preset": preset}).agent for each in (PPO, algorithm))
    assert (tuned.value_weight, tuned.gae_lambda, tuned.epochs) == (1.0, 0.94, 4)
    assert (own.value_weight, own.gae_lambda, own.epochs) == (0.1, 0.98, 4)
    assert resolve_config(algorithm, "Acrobot-v1", {"gae_lambda": 0.1}).agent.gae_lambda == 0.1


def test_an_own_default_beats_a_protocol(monkeypatch):
    class Recurrent(DQN):
        class Settings(DQN.Settings):
            frame_stack: int = 1

    protocol = {"frame_stack": 4, "clip_reward": True}
    monkeypatch.setattr(families, "FAMILIES", (families.Family("any", "gymnasium.envs", settings=protocol),))
    settings = resolve_config(Recurrent, "CartPole-v1", {}).agent
    assert (settings.frame_stack, settings.clip_reward) == (1, True)


@pytest.mark.parametrize("edit", ["lr: canter.Schedule = canter.Schedule(0.02)", "gamma: float = 0.5"])
def test_a_subclass_answers_for_its_own_defaults_and_not_for_those_that_it_inherits(edit):
    def cell(line=""):
        source = "class Mine(PPO):\n class Settings(PPO.Settings):\n  lr: canter.Schedule = canter.Schedule(0.01)\n  "
        exec(source + line, names := {"__name__": "__main__", "canter": canter, "PPO": PPO})
        return names["Mine"]

    quick.train(algorithm=cell(), callbacks=[StopAt(10)])
    with next_release():
        assert train(algorithm=cell(), callbacks=[StopAt(20)]).steps == 20
    with pytest.raises(canter.CanterError, match=f"Settings.{edit.partition(':')[0]} (changed|is new)"):
        train(algorithm=cell(edit))
