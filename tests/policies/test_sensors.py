"""What `init_from` brings along: the architecture, the critics, and the sensors that are still there."""

import functools

import games
import gymnasium
import numpy as np
import plant
import pytest
import torch
from equations import weights
from gymnasium import spaces
from plant import COLUMNS

import canter
from canter import CanterError

BRIEF = {"progress": False, "compile": "off", "preset": "none", "eval_every_steps": 0, "num_envs": 1}
LEARNING = {"ppo": {"rollout_steps": 32}, "sac": {"warmup_steps": 32}}


def pendulum(*keys, row=False):
    """With `row`, the sensors are one array."""

    def observe(obs):
        found = {"cos": obs[:1], "sin": obs[1:2] + 3, "speed": obs[2:], "heat": 500 + 10 * obs[:1] ** 2}
        return np.concatenate([found[key] for key in keys]) if row else {key: found[key] for key in keys}

    one = spaces.Box(-np.inf, np.inf, (len(keys) if row else 1,))
    space = one if row else spaces.Dict([(key, one) for key in keys])
    return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1", max_episode_steps=20), observe, space)


def trained(algorithm, env, **settings):
    return canter.train(algorithm, env, steps=64, **BRIEF | LEARNING[algorithm] | settings)


def at_the_start(algorithm, env, run, **settings):
    spaces_of = env()
    with canter.Learner(
        algorithm, spaces_of.observation_space, spaces_of.action_space, init_from=run.path, progress=False, **settings
    ) as learner:
        return learner.policy


def assert_alike(first, obs, second, other):
    for _ in range(3):  # So that memory has a part.
        assert second.inspect(other)["value"] == pytest.approx(first.inspect(obs)["value"], rel=1e-4)
        assert second(other) == pytest.approx(first(obs), abs=1e-5)


OBS = {"cos": np.array([0.3]), "sin": np.array([2.6]), "speed": np.array([2.0])}


@pytest.mark.parametrize("algorithm", LEARNING)
@pytest.mark.parametrize("network", [{"hidden": (7, 5), "activation": "elu"}, {"memory": "gru", "frame_stack": 2}])
@pytest.mark.long(but_first=True)
def test_a_new_sensor_changes_nothing_at_first_and_a_lost_one_reads_its_mean(algorithm, network):
    run = trained(algorithm, functools.partial(pendulum, "cos", "sin", "speed"), **network)
    policy = at_the_start(algorithm, functools.partial(pendulum, "speed", "heat", "cos"), run, changed_sensors=["heat"])
    mean = run.agent.obs_statistics.moments[1].mean.numpy()
    assert_alike(run.policy, OBS | {"sin": mean}, policy, OBS | {"heat": np.array([505.0])})


def test_a_key_that_is_only_added_or_only_removed_needs_no_word():
    run = trained("ppo", functools.partial(pendulum, "cos", "speed"))
    assert_alike(run.policy, OBS, at_the_start("ppo", functools.partial(pendulum, "cos", "sin", "speed"), run), OBS)
    mean = run.agent.obs_statistics.moments[0].mean.numpy()
    assert_alike(run.policy, OBS | {"cos": mean}, at_the_start("ppo", functools.partial(pendulum, "speed"), run), OBS)


def test_a_key_in_the_place_of_another_is_renamed_only_if_that_is_said():
    run = trained("ppo", functools.partial(pendulum, "cos", "sin", "speed"))
    start = functools.partial(at_the_start, "ppo", functools.partial(pendulum, "cos", "heat", "speed"), run)
    assert_alike(run.policy, OBS, start(changed_sensors=["sin=heat"]), OBS | {"heat": OBS["sin"], "sin": None})
    for changed, message in [
        (
            [],
            r"lacks its keys \['sin'\] and has \['heat'\].*as 'sin=heat' if it was renamed, or as 'heat' if it is new",
        ),
        (["heat", "haet"], r"has \['haet'\], and no such sensor"),
        (["sin=heat", "cos=heat"], "two renamings"),
    ]:
        with pytest.raises(CanterError, match=message):
            start(changed_sensors=changed)
    with pytest.raises(CanterError, match=r"none of them.*changed_sensors=\['cos=heat'\]"):
        at_the_start("ppo", functools.partial(pendulum, "heat"), run)


def rows(*groups):
    """A Tuple of arrays, each with the sensors of one group."""
    env = pendulum("cos", "sin", "speed", "heat")
    space = spaces.Tuple(spaces.Box(-np.inf, np.inf, (len(keys),)) for keys in groups)
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: tuple(np.concatenate([obs[key] for key in keys]) for keys in groups), space
    )


def test_members_of_a_tuple_and_several_arrays_change_as_they_are_told_to():
    run, obs = trained("ppo", functools.partial(rows, ["cos"], ["speed"])), ([0.3], [2])
    longer = functools.partial(at_the_start, "ppo", functools.partial(rows, ["cos"], ["heat"], ["speed"]), run)
    with pytest.raises(CanterError, match=r"a Tuple has gained \['2'\]"):
        longer()
    assert_alike(run.policy, obs, longer(changed_sensors=[1, "1=2"]), ([0.3], [505], [2]))

    wider = functools.partial(at_the_start, "ppo", functools.partial(rows, ["sin", "cos"], ["speed", "heat"]), run)
    with pytest.raises(CanterError, match=r"its '1' has 1 numbers, not 2.*changed_sensors=\['1:1'\]"):
        wider(changed_sensors=["0:0"])
    assert_alike(run.policy, obs, wider(changed_sensors=["0:0", "1:1"]), ([2.6, 0.3], [2, 505]))


def test_an_array_grows_and_shrinks_only_where_it_is_told_to():
    run = trained("sac", functools.partial(pendulum, "cos", "speed", row=True))
    last = functools.partial(pendulum, "cos", "speed", "heat", row=True)
    with pytest.raises(CanterError, match=r"has 2 numbers, not 3.*if they are its last, changed_sensors=\[2\]"):
        at_the_start("sac", last, run)
    policy = at_the_start("sac", last, run, changed_sensors=[2])
    assert_alike(run.policy, [0.3, 2], policy, [0.3, 2, 505])

    middle = functools.partial(pendulum, "cos", "heat", "speed", row=True)
    assert_alike(run.policy, [0.3, 2], at_the_start("sac", middle, run, changed_sensors=[1]), [0.3, 505, 2])
    with pytest.raises(CanterError, match="nothing says which 1 this run adds"):
        at_the_start("sac", middle, run, changed_sensors=[3])

    tuned = trained("sac", middle, init_from=run.path, changed_sensors=[1])
    moments = tuned.agent.obs_statistics.moments[0]
    assert 500 < moments.mean[1] < 510
    assert 0 < moments.variance[1] < 30
    assert tuned.policy([0.3, 500, 2]) != tuned.policy([0.3, 510, 2])
    smaller = at_the_start("sac", functools.partial(pendulum, "cos", "speed", row=True), tuned, changed_sensors=[1])
    assert_alike(tuned.policy, [0.3, moments.mean[1].item(), 2], smaller, [0.3, 2])


def test_each_group_of_a_team_has_changes_of_its_own():
    def team(*keys):
        return games.Together({"ant": pendulum(*keys, row=True), "bee": pendulum("sin", row=True)})

    settings = {"steps": 8, "lr": 0, "normalize_obs": False, "normalize_reward": False, "share_policy": False}
    run = games.train("ppo", functools.partial(team, "cos", "speed"), **settings)
    go_on = functools.partial(games.train, "ppo", functools.partial(team, "cos", "heat", "speed"), init_from=run.path)
    with pytest.raises(CanterError, match=r"no such sensor.*begins with 'bee/'"):
        go_on(changed_sensors=[1], **settings)
    tuned = go_on(changed_sensors=["ant/1"], **settings)
    assert_alike(run.policy["ant"], [0.3, 2], tuned.policy["ant"], [0.3, 505, 2])


def test_a_tables_columns_are_found_by_name():
    table = plant.table().assign(wind=np.arange(30.0))
    first = plant.train(table, columns=COLUMNS)
    second = plant.train(table, columns=COLUMNS | {"obs": ["price", "wind", "temperature"]}, init_from=first.path, lr=0)
    assert second.policy(table.iloc[3]) == pytest.approx(first.policy(table.iloc[3]), abs=0.02)


def test_a_column_in_the_place_of_another_is_renamed_only_if_that_is_said():
    first = plant.train(plant.table(), columns=COLUMNS)
    table, columns = plant.table().rename(columns={"price": "Tariff"}), COLUMNS | {"obs": ["Tariff", "temperature"]}
    go_on = functools.partial(plant.train, table, columns=columns, init_from=first.path, lr=0)
    with pytest.raises(CanterError, match=r"lacks its columns \['price'\] and has \['Tariff'\].*'price=Tariff'"):
        go_on()
    renamed, new = (go_on(changed_sensors=[each]).policy for each in ("price=Tariff", "Tariff"))
    assert renamed([5, 1]) == pytest.approx(first.policy([1, 5]), abs=1e-4)
    assert new([5, 1]) == new([0, 1]) != pytest.approx(first.policy([1, 5]), abs=1e-4)


def test_the_starting_policy_is_scored_first_and_stays_the_best_until_it_is_beaten():
    evaluated = {"eval_every_steps": 64, "eval_episodes": 2, "env_kwargs": {"max_episode_steps": 20}}
    first = trained("ppo", "Pendulum-v1", hidden=(9,), **evaluated)
    second = trained("ppo", "Pendulum-v1", init_from=first.path, **evaluated)
    scores = second.metrics.dropna(subset="eval_return")
    assert scores["step"].tolist() == [0, 64]
    assert scores["eval_return"].iloc[0] == first.metrics["eval_return"].dropna().iloc[-1]
    assert "at the start" in second.summary


@pytest.mark.parametrize(
    ("before", "after", "networks", "is_taught"),
    [
        ("iql", "iql", ["actor", "critics", "state_value"], False),
        ("td3-bc", "td3", ["actor", "critics"], False),
        ("iql", "sac", ["critics"], True),
        ("bc", "ppo", ["actor"], True),
    ],
)
def test_an_offline_policy_goes_on_online_with_the_networks_that_fit(before, after, networks, is_taught):
    canter.offline.collect(lambda obs: obs[:1], "Pendulum-v1", "logs", episodes=2, epsilon=0.5)
    run, env = plant.train("logs", before), gymnasium.make("Pendulum-v1")
    with canter.Learner(after, env.observation_space, env.action_space, init_from=run.path, progress=False) as learner:
        for name in networks:
            assert torch.equal(weights(getattr(learner.agent, name)), weights(getattr(run.agent, name)))
        assert learner.agent.reward_scale.divisor == run.agent.reward_scale.divisor
        obs, _ = env.reset(seed=0)
        assert (learner.act(obs) == run.policy(obs)).all() == is_taught  # Otherwise it explores around that.
