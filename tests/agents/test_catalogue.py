"""The registry, the presets, and what each algorithm refuses."""

import functools
import warnings
from importlib import resources
from pathlib import Path

import gymnasium
import pytest

import canter
from canter.agents.presets import presets_of
from canter.agents.registry import ALGORITHMS, OFFLINE
from canter.envs.families import FAMILIES
from canter.envs.probes import ConstantReward, Rescaled
from canter.runs.config import resolve_config

QUIET = {"compile": "off", "progress": False, "eval_every_steps": 0}
IDLE_BUT_INHERITED = {"rainbow": {"epsilon"}, "iqn": {"epsilon"}, "crossq": {"tau"}, "sac": {"tau"}} | {
    name: {"return_lambda", "clip_value"} for name in ("ppo-td", "ppo-fhtd")
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_entry_agrees_with_its_class(name):
    entry = ALGORITHMS[name]
    agent_class = entry.load()
    assert (entry.takes, entry.sees) == (agent_class.takes, agent_class.sees)
    for flag in ("squashes_actions", "values_actions") if entry.takes == "any" else ():
        assert getattr(entry, flag) == getattr(agent_class, flag)
    assert entry.class_name in canter.agents.__all__
    assert entry.class_name in dir(canter.agents)
    assert getattr(canter.agents, entry.class_name) is agent_class


def test_every_file_of_presets_belongs_to_an_algorithm():
    files = (file.name for file in resources.files("canter.agents.presets").iterdir())
    assert {name.removesuffix(".toml") for name in files if name.endswith(".toml")} == ALGORITHMS.keys() - set(OFFLINE)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_preset_is_valid_and_says_nothing_without_effect(name):
    for preset, values in presets_of(name).items():
        config = resolve_config(name, None, {"preset": preset}, has_own_source=True)
        assert values.keys() <= config.values().keys(), preset
        inherited = IDLE_BUT_INHERITED.get(name, set())
        assert values.keys() & config.agent.inapplicable().keys() <= inherited, preset


def test_every_preset_is_named_after_a_family_or_an_environment():
    families = tuple(family.name for family in FAMILIES)
    for preset in {preset for name in ALGORITHMS for preset in presets_of(name) if not preset.startswith(families)}:
        assert gymnasium.spec(preset).id == preset


@pytest.mark.parametrize("name", ["ppo-td", "dis-ppo", "aux-ppo"])
def test_a_table_inherited_for_one_task_does_not_hide_the_papers_own_for_its_family(name):
    presets = presets_of(name)
    tasks = [each for each in presets if each in gymnasium.registry and "mujoco" in gymnasium.spec(each).entry_point]
    assert tasks
    assert all(presets[task] == presets["mujoco"] for task in tasks)


def test_rainbow_has_its_published_rate_and_steps_on_atari():
    settings = resolve_config("rainbow", None, {"preset": "atari"}, has_own_source=True).agent
    assert (settings.lr.start, settings.n_step) == (6.25e-5, 3)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", "CartPole-v1", {"shared": True, "critic_lr": 1e-3}, "critic_lr cannot combine with shared"),
        ("ppo", "CartPole-v1", {"kl_mode": "skip-actor", "target_kl": 0.01}, "needs target_kl, and critic_lr"),
        ("ppo", "CartPole-v1", {"initial_log_std": -1}, "initial_log_std cannot apply.*entropy_weight"),
        ("ppo", "CartPole-v1", {"optimizer": "sgd", "optimizer_eps": 1}, "optimizer_eps=1 cannot apply.*sgd"),
        ("ppo", "CartPole-v1", {"vision": "gamma"}, "no observation is an image"),
        ("a2c", "CartPole-v1", {"batch_size": 9}, "batch_size=9 cannot apply.*rollout_steps"),
        ("dqn", "CartPole-v1", {"noisy": True, "epsilon": 0.1}, "epsilon=0.1 cannot apply.*noisy"),
        ("rainbow", "CartPole-v1", {"epsilon": 0.1}, "epsilon=0.1 cannot apply.*noisy"),
        ("dqn", "CartPole-v1", {"importance_exponent": 1}, "cannot apply.*add priority_exponent"),
        ("dqn", "CartPole-v1", {"atoms": 51}, "no setting 'atoms'. It is a setting of c51, rainbow"),
        ("dueling-dqn", "CartPole-v1", {}, "There is no algorithm 'dueling-dqn'"),
        ("pqn", "CartPole-v1", {"priority_exponent": 0.5}, "It is a setting of dqn"),
        ("c51", "CartPole-v1", {"support": (5, -5)}, "is empty: give the lowest"),
        ("c51", "CartPole-v1", {"loss": "huber"}, "must be.*cross-entropy"),
        ("iqn", "CartPole-v1", {"hidden": ()}, "give hidden at least one width"),
        ("sac", "Pendulum-v1", {"learn_alpha": False, "target_entropy": -2}, "cannot apply.*set learn_alpha"),
        ("dqn", "CartPole-v1", {"munchausen": True, "double": True}, "cannot combine.*Set double=False"),
        ("dqn", "CartPole-v1", {"munchausen_bonus": 0.5}, "cannot apply.*add munchausen=True"),
        ("c51", "CartPole-v1", {"munchausen": True}, "categorical target. Use dqn, qr-dqn or iqn"),
        ("rainbow", "CartPole-v1", {"munchausen": True}, "categorical target. Use dqn, qr-dqn or iqn"),
        ("dqn", "CartPole-v1", {"tau": 0.1, "target_every_steps": 9}, "cannot apply.*give one of the two"),
        ("sac", "Pendulum-v1", {"tau": 0.1, "target_every_steps": 9}, "cannot apply.*give one of the two"),
        ("crossq", "Pendulum-v1", {"tau": 0.1}, "cannot apply.*no target networks"),
        ("crossq", "Pendulum-v1", {"batch_size": 1}, "batch_size=1 is not valid.*at least 2"),
        ("tqc", "Pendulum-v1", {"quantiles": 2}, "leaves none of the 2 x 2.*Drop fewer"),
        ("flash-sac", "Pendulum-v1", {"hidden": (8, 16)}, "one width for each residual block"),
        ("flash-sac", "Pendulum-v1", {"critic_hidden": ()}, "one width for each residual block"),
        ("sunrise", "Pendulum-v1", {"member": 3}, "no member=3: they count from 0 to 2"),
        ("sunrise", "Pendulum-v1", {"exploration": "random", "optimism": 5}, "cannot apply.*ucb"),
        ("trpo", "CartPole-v1", {"shared": True}, "cannot apply.*use ppo"),
        ("sac", "Pendulum-v1", {"entropy_share": 0.9}, "no action is discrete. Set target_entropy"),
        ("sac", "CartPole-v1", {"entropy_share": 0.9, "target_entropy": 0.1}, "target_entropy takes its place"),
        ("tqc", "CartPole-v1", {}, "only continuous actions.*sac"),
        ("ppo", "CartPole-v1", {"noise": "pink"}, "no action is continuous"),
        ("flash-sac", "Pendulum-v1", {"noise": "pink"}, "cannot apply.*longest_noise_steps"),
        ("td3", "CartPole-v1", {}, "only continuous actions.*dqn"),
        ("option-critic", "Pendulum-v1", {}, "only discrete actions.*td3"),
        ("q-learning", "CartPole-v1", {}, "needs discrete observations.*dqn"),
        ("q-learning", "FrozenLake-v1", {"hidden": (8,)}, "a table is not a network; use dqn"),
        ("q-learning", "FrozenLake-v1", {"frame_stack": 9}, "would have over 10,000,000 entries. Use dqn"),
    ],
)
def test_what_cannot_combine_or_apply_is_refused_with_the_remedy(algorithm, env, settings, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.train(algorithm, env, steps=8, **QUIET | settings)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("reward", "settings", "warns"),
    [
        (100, {"normalize_reward": False}, True),
        (-100, {"normalize_reward": False}, True),
        (100, {"normalize_reward": False, "target_every_steps": 10_000}, True),
        (100, {"normalize_reward": False, "support": (0, 100)}, False),
        (100, {"normalize_reward": False, "clip_reward": True}, False),
        (100, {}, False),
    ],
    ids=str,
)
def test_returns_that_leave_the_support_of_c51_get_one_warning(reward, settings, warns):
    small = {"steps": 40, "warmup_steps": 8, "hidden": (8,), "batch_size": 4, "target_every_steps": 16}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", canter.CanterWarning)
        canter.train("c51", lambda: Rescaled(ConstantReward(), reward_scale=reward), **QUIET | small | settings)
    assert ["Widen support, or set normalize_reward" in str(each.message) for each in caught] == [True] * warns


def test_flash_sac_gets_that_warning_too():
    small = {"steps": 12, "warmup_steps": 8, "hidden": (4,), "critic_hidden": None, "batch_size": 4}
    large = functools.partial(Rescaled, ConstantReward(continuous=True), reward_scale=100)
    with pytest.warns(canter.CanterWarning, match="Widen support") as caught:
        canter.train("flash-sac", large, normalize_reward=False, **QUIET | small)
    assert len(caught) == 1


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"q-learning", "naive-q", *OFFLINE}))
def test_each_deep_online_algorithm_has_presets_for_the_families_that_its_actions_suit(name):
    suited = {"discrete": {"atari", "minatar"}, "continuous": {"mujoco", "dm-control", "dm-control-pixels"}}
    takes, presets = ALGORITHMS[name].takes, presets_of(name)
    assert suited.get(takes, suited["discrete"] | suited["continuous"]) <= presets.keys()
    assert takes == "discrete" or presets["dm-control-pixels"]["vision"] in ("small", "strided")
