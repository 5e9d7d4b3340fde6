"""What happens when, in real runs: on which clock, how often, and to which data."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from outcomes import no_stray_warnings
from subjects import OFF_POLICY, without_curve
from torch import nn

import canter
from canter.agents.registry import ALGORITHMS
from canter.core.errors import SettingError
from canter.core.records import Obs
from canter.core.settings import settings_of
from canter.envs.probes import ConstantReward, CueMatching, DelayedReward, Recall
from canter.nets.target import Target

pytestmark = no_stray_warnings

SMALL = {"hidden": (8,), "preset": "none", "compile": "off", "progress": False, "eval_every_steps": 0, "threads": 1}


def train(algorithm, env="CartPole-v1", **settings):
    with without_curve():
        return canter.train(algorithm, env, **SMALL | settings)


def weights(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


class Watch(canter.Callback):
    """Keeps `look(training, metrics)` from each update."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def on_update(self, training, metrics):
        self.seen.append(self.look(training, metrics))


def watch(algorithm, look, env="CartPole-v1", **settings):
    callback = Watch(look)
    train(algorithm, env, callbacks=[callback], **settings)
    return callback.seen


def spy_on(monkeypatch, algorithm, method, look):
    """Keeps `look(agent, *arguments)` from before each call of the method."""
    owner, seen = ALGORITHMS[algorithm].load(), []
    original = getattr(owner, method)

    def spying(self, *arguments):
        seen.append(look(self, *arguments))
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, spying)
    return seen


def changes(values):
    """The numbers, from one, of the values that differ from the one before."""
    return [number for number, pair in enumerate(itertools.pairwise(values), 2) if not torch.equal(*pair)]


@pytest.mark.parametrize(("delay", "moves"), [(1, [2, 3, 4, 5, 6, 7, 8]), (2, [2, 4, 6, 8]), (3, [3, 6])])
def test_td3s_actor_and_targets_move_when_the_critics_updates_are_a_multiple_of_the_delay(delay, moves):
    def look(training, metrics):
        agent = training.agent
        return [weights(each) for each in (agent.critics, agent.actor, agent.actor_target, agent.critics_target)]

    rounds = {"steps": 16, "warmup_steps": 8, "update_every_steps": 2, "updates_per_round": 2, "batch_size": 4}
    critics, *delayed = zip(*watch("td3", look, "Pendulum-v1", actor_every_updates=delay, **rounds), strict=True)
    assert changes(critics) == [2, 3, 4, 5, 6, 7, 8]
    assert [changes(each) for each in delayed] == [moves] * 3


@pytest.mark.parametrize(
    ("algorithm", "target", "rounds"),
    [
        ("dqn", "q_target", {"warmup_steps": 0, "update_every_steps": 6, "updates_per_round": 3, "batch_size": 4}),
        ("nstep-dqn", "q_target", {"rollout_steps": 2}),
        ("option-critic", "network_target", {"rollout_steps": 2}),
    ],
)
def test_targets_are_copied_when_the_summed_steps_cross_their_period(algorithm, target, rounds):
    def look(training, metrics):
        return training.step, weights(getattr(training.agent, target))

    steps, copies = zip(*watch(algorithm, look, steps=54, num_envs=3, target_every_steps=16, **rounds), strict=True)
    assert [steps[number - 1] for number in changes(copies)] == [18, 36, 48]


REPLAYING = {"n_step": 1, "warmup_steps": 0, "update_every_steps": 4, "batch_size": 4}
ROLLING = {"num_envs": 1, "rollout_steps": 4}
WITH_TARGETS = dict.fromkeys(("dqn", "c51", "qr-dqn", "iqn", "rainbow", "ddpg", "sac", "tqc", "sunrise"), REPLAYING) | {
    **dict.fromkeys(("quota-continuous", "ace", "bi-res-ddpg", "iql", "cql"), REPLAYING),
    **dict.fromkeys(("nstep-dqn", "option-critic", "quota"), ROLLING),
    **dict.fromkeys(("td3", "mvpi", "td3-bc"), REPLAYING | {"actor_every_updates": 1}),
    **{key: {"num_envs": 4, "warmup_steps": 0, "batch_size": 4} for key in OFF_POLICY},
    "droq": REPLAYING | {"updates_per_round": 1},
    "flash-sac": REPLAYING | {"critic_hidden": None},
}


def online_and_target_weights(algorithm, **settings):
    def look(training, metrics):
        targets = [module for module in training.agent.modules() if isinstance(module, Target)]
        return torch.cat([weights(each.online) for each in targets]), torch.cat(list(map(weights, targets)))

    env = "Pendulum-v1" if ALGORITHMS[algorithm].takes == "continuous" else "CartPole-v1"
    seen = watch(algorithm, look, env, steps=20, lr=0.01, **WITH_TARGETS[algorithm] | settings)
    return zip(*seen, strict=True)


def test_every_algorithm_with_a_target_is_tried_with_both_kinds():
    having = {name for name, entry in ALGORITHMS.items() if "tau" in settings_of(entry.load().Settings)}
    assert having - {"crossq"} == WITH_TARGETS.keys()


@pytest.mark.parametrize("algorithm", WITH_TARGETS)
def test_soft_targets_take_a_share_after_each_update(algorithm):
    online, target = online_and_target_weights(algorithm, tau=0.25)
    assert changes(target) == [2, 3, 4, 5]
    for update in range(1, 5):
        torch.testing.assert_close(target[update], target[update - 1].lerp(online[update], 0.25))


@pytest.mark.parametrize("algorithm", WITH_TARGETS)
def test_hard_targets_are_whole_copies_and_still_in_between(algorithm):
    online, target = online_and_target_weights(algorithm, target_every_steps=12)
    assert changes(target) == [3]
    assert torch.equal(target[2], online[1])


@pytest.mark.parametrize(
    ("algorithm", "settings", "moves"),
    [
        ("crossq", {}, [3, 6]),
        ("flash-sac", {"critic_hidden": None}, [3, 5, 7]),  # And the first.
        ("droq", {"updates_per_round": 4, "update_every_steps": 4}, [4, 8]),
    ],
)
def test_a_delayed_actor_and_its_temperature_move_only_in_their_updates(algorithm, settings, moves):
    def look(training, metrics):
        return weights(training.agent.critics), weights(training.agent.actor), training.agent.alpha

    seen = watch(algorithm, look, "Pendulum-v1", steps=16, warmup_steps=8, batch_size=4, **settings)
    critics, *delayed = zip(*seen, strict=True)
    assert changes(critics) == [2, 3, 4, 5, 6, 7, 8]
    assert [changes(each) for each in delayed] == [moves] * 2


def test_droq_fits_its_critics_to_a_fresh_batch_each_time(monkeypatch):
    rewards = spy_on(monkeypatch, "droq", "target", lambda agent, batch, random: tuple(batch.reward.tolist()))
    train("droq", "Pendulum-v1", steps=51, warmup_steps=50, batch_size=8)
    assert len(set(rewards)) == len(rewards) == 20


def test_the_target_is_frozen_for_a_burst_however_short_its_period():
    burst = {"steps": 48, "warmup_steps": 0, "update_every_steps": 16, "updates_per_round": 5, "batch_size": 4}
    copies = watch("dqn", lambda training, _: weights(training.agent.q_target), target_every_steps=2, **burst)
    assert changes(copies) == [6, 11]


def test_logs_and_evaluations_fire_although_the_clock_jumps_over_their_multiples():
    periods = {"log_every_steps": 20, "eval_every_steps": 25, "eval_episodes": 1}
    metrics = train("a2c", steps=63, num_envs=7, rollout_steps=1, **periods).metrics
    assert metrics.dropna(subset="entropy")["step"].tolist() == [21, 42, 63]
    assert metrics.dropna(subset="eval_return")["step"].tolist()[:2] == [28, 56]


@pytest.mark.parametrize("updates_per_round", [1, 3])
def test_schedules_follow_the_steps_and_not_the_updates(monkeypatch, updates_per_round):
    def look(agent, experience):
        return experience.step, agent.settings.epsilon.item(), experience.replay.priorities.importance_exponent.item()

    seen = spy_on(monkeypatch, "dqn", "learn", look)
    rounds = {"warmup_steps": 0, "update_every_steps": 10, "updates_per_round": updates_per_round, "batch_size": 4}
    train("dqn", steps=40, num_envs=2, epsilon="1:0.25@20 exp", priority_exponent=0.5, **rounds)
    np.testing.assert_allclose(seen, [(10, 0.5, 0.55), (20, 0.25, 0.7), (30, 0.25, 0.85), (40, 0.25, 1)], rtol=1e-6)


class Counter(gymnasium.Env):
    """Its observations are 0, 1, 2... and it never ends."""

    observation_space = spaces.Box(0, np.inf, (1,))

    def __init__(self, continuous):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), 0.0, False, False, {}


@pytest.mark.parametrize("algorithm", ["dqn", "td3", "a2c", "nstep-dqn"])
def test_the_normaliser_counts_each_fresh_observation_once_and_no_replayed_one(algorithm):
    replay = {"warmup_steps": 0, "update_every_steps": 20, "updates_per_round": 2, "replay_capacity": 50}
    rounds = replay if algorithm in ("dqn", "td3") else {"rollout_steps": 10}
    kind = {"continuous": algorithm == "td3"}
    (moments,) = train(algorithm, Counter, env_kwargs=kind, steps=60, num_envs=2, **rounds).agent.obs_statistics.moments
    each_once = np.arange(31)
    assert moments.count == 2 * len(each_once)
    assert (moments.mean.item(), moments.variance.item()) == pytest.approx((each_once.mean(), each_once.var()))


def test_replay_hands_out_raw_observations_while_the_statistics_move(monkeypatch):
    def look(agent, batch, random):
        return torch.cat([batch.obs.leaves["obs"], batch.next_obs.leaves["obs"]], -1)[:, 0]

    seen = spy_on(monkeypatch, "ddpg", "update_critics", look)
    rounds = {"warmup_steps": 0, "update_every_steps": 10, "replay_capacity": 30, "n_step": 1}
    train("ddpg", Counter, env_kwargs={"continuous": True}, steps=40, **rounds)
    assert {tuple(pair) for pair in torch.cat(seen).tolist()} == {(count, count + 1) for count in range(40)}


def test_batches_keep_the_types_of_images_and_actions(monkeypatch):
    seen = spy_on(
        monkeypatch, "dqn", "update", lambda _, batch, __: (batch.obs.leaves["obs"].dtype, batch.action.dtype)
    )
    picture = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    train("dqn", lambda: CueMatching(picture, spaces.Discrete(2)), steps=8, warmup_steps=4, batch_size=2)
    assert set(seen) == {(torch.uint8, torch.int64)}


@pytest.mark.parametrize("algorithm", ["c51", "qr-dqn", "sac"])
def test_n_step_pairs_the_summed_rewards_with_their_own_discount(monkeypatch, algorithm):
    def look(agent, batch, random):
        return set(zip(batch.reward.tolist(), batch.discount.tolist(), strict=True))

    def make():
        return gymnasium.wrappers.TransformReward(Counter(algorithm == "sac"), lambda _: 1.0)

    seen = spy_on(monkeypatch, algorithm, "update", look)
    train(algorithm, make, steps=12, warmup_steps=8, batch_size=8, n_step=3, gamma=0.5, normalize_reward=False)
    assert set.union(*seen) == {(1.75, 0.125)}


def test_n_step_follows_its_schedule(monkeypatch):
    seen = spy_on(monkeypatch, "sac", "update", lambda _, batch, __: set(batch.discount.tolist()))
    rounds = {"steps": 16, "warmup_steps": 0, "update_every_steps": 4, "batch_size": 8}
    train("sac", lambda: Counter(True), n_step="5:1", gamma=0.5, **rounds)
    assert seen == [{0.5**4}, {0.5**3}, {0.5**2}, {0.5}]


@pytest.mark.parametrize("n_step", [2.5, "4.5:1", "5:0", 257])
def test_n_step_counts_whole_steps(n_step):
    with pytest.raises(SettingError, match=r"n_step=.* is not valid"):
        train("sac", "Pendulum-v1", n_step=n_step)


@pytest.mark.parametrize("algorithm", ["dqn", "qr-dqn", "td3", "sac"])
def test_priorities_are_written_back_after_each_update(monkeypatch, algorithm):
    """Frozen weights and one rare reward: once its error is known, that transition fills the batches."""

    def make():
        env = Counter(algorithm in ("td3", "sac"))
        return gymnasium.wrappers.TransformReward(env, lambda _: 1e4 * (env.count == 5))

    method = "update_critics" if algorithm == "td3" else "update"
    shares = spy_on(monkeypatch, algorithm, method, lambda _, batch, __: (batch.reward > 0).float().mean().item())
    one_round = {"steps": 16, "warmup_steps": 8, "update_every_steps": 16, "updates_per_round": 2, "batch_size": 16}
    train(algorithm, make, lr=0, n_step=1, priority_exponent=1, normalize_reward=False, **one_round)
    assert shares == [1 / 16, 1]


@pytest.mark.parametrize(
    "settings",
    [{}, {"memory": "gru"}, {"memory": "lstm", "sequence_steps": 5, "shared": True}, {"frame_stack": 2}],
    ids=str,
)
@pytest.mark.parametrize("continuous", [False, True], ids=["masked", "continuous"])
def test_ppos_first_minibatch_meets_the_policy_that_acted(settings, continuous):
    """Episodes of four steps end in mid-rollout. The first rollout is left out: it founds the normaliser."""
    rounds = {"steps": 120, "num_envs": 3, "rollout_steps": 10, "epochs": 2, "batch_size": 64, "lr": 0.02}
    kls = watch("ppo", lambda _, metrics: metrics["kl"], lambda: Recall(3, continuous), **rounds | settings)
    assert len(kls) == 8
    assert max(kls[2::2]) < 1e-10
    assert min(kls[3::2]) > 1e-6


@pytest.mark.parametrize(("mode", "updates"), [("stop", 2), ("skip-actor", 6)])
def test_only_the_stop_mode_ends_a_rollouts_updates_and_the_next_starts_afresh(mode, updates):
    rounds = {"steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 3, "batch_size": 16, "normalize_obs": False}
    limit = {"lr": 0.1, "critic_lr": 0.1, "target_kl": 1e-6, "kl_mode": mode}
    assert watch("ppo", lambda training, _: training.step, **rounds | limit) == [32] * updates + [64] * updates


@pytest.mark.parametrize("settings", [{}, {"shared": True}, {"critic_lr": 1.0}], ids=str)
def test_ppo_clips_gradients_and_weighs_the_critic_in_each_layout(monkeypatch, settings):
    before = spy_on(monkeypatch, "ppo", "update", lambda agent, *_: (weights(agent.actor), weights(agent.critic.head)))
    one_step = {"steps": 16, "num_envs": 2, "rollout_steps": 8, "epochs": 1, "optimizer": "sgd", "lr": 1.0} | settings

    def moved(**more):
        agent = train("ppo", **one_step | more).agent
        after = weights(agent.actor), weights(agent.critic.head)
        return [(new - old).norm().item() for new, old in zip(after, before[-1], strict=True)]

    light, heavy = (moved(max_grad_norm=None, value_weight=weight) for weight in (0.5, 1.5))
    assert heavy[1] == pytest.approx(3 * light[1], rel=1e-3)
    assert 0 < max(moved(max_grad_norm=1e-3)) < 1.01e-3 < min(light)


def test_ornstein_uhlenbeck_noise_is_each_environments_own_and_starts_each_episode_at_zero(monkeypatch):
    seen = spy_on(monkeypatch, "ddpg", "act", lambda _, obs, *__: obs.carry["noise"][:, 0].tolist())
    rounds = {"steps": 12, "num_envs": 2, "warmup_steps": 0, "update_every_steps": 12, "batch_size": 4}
    train("ddpg", DelayedReward, env_kwargs={"continuous": True}, noise="ou", **rounds)
    noise = np.array([each for each in seen if len(each) == 2][-6:])  # The findings ask for other numbers of actions.
    assert not noise[::2].any()
    assert noise[1::2].all()
    assert len(np.unique(noise[1::2])) == 6


def test_option_use_and_duration_are_logged():
    """Nothing is learned, and each episode is one step, so that is how long an option lasts."""
    rounds = {"steps": 400, "num_envs": 8, "lr": 0, "options": 4, "epsilon": 1}
    (row,) = train("option-critic", ConstantReward, **rounds).metrics.to_dict("records")
    assert [row[f"option_use/{option}"] for option in range(4)] == pytest.approx([0.25] * 4, abs=0.07)
    assert row["option_duration"] == 1


def test_an_option_lasts_across_rollouts_until_its_episode_ends():
    class Persistent(canter.agents.OptionCritic):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            nn.init.constant_(self.network.ending.bias, -99)

    rounds = {"steps": 360, "num_envs": 1, "rollout_steps": 3, "lr": 0, "epsilon": 1}
    durations = watch(Persistent, lambda _, metrics: metrics["option_duration"], lambda: Recall(3), **rounds)
    assert durations[-1] == pytest.approx(4, abs=0.2)


def test_a_fresh_table_tries_all_actions_without_epsilon():
    taken = []

    def make():
        env = CueMatching(spaces.Discrete(2), spaces.Discrete(4))
        return gymnasium.wrappers.TransformAction(env, lambda action: taken.append(int(action)) or action, None)

    canter.train("q-learning", make, steps=40, lr=0, epsilon=0, eval_every_steps=0, progress=False)
    assert set(taken) == {0, 1, 2, 3}


def test_iqn_is_made_cautious_when_it_is_loaded():
    run, obs = train("iqn", steps=12, warmup_steps=4, batch_size=4), np.zeros(4, np.float32)
    low_quantiles = run.agent.q.quantiles(Obs(leaves={"obs": torch.zeros(1, 1, 4)}), torch.tensor([0.05, 0.15]))
    expected = low_quantiles.mean(-1)[0] * run.agent.reward_scale.divisor
    found = canter.load(run.path, risk=0.2, acting_quantiles=2).inspect(obs)["q"]
    assert found.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    assert found.tolist() != pytest.approx(run.policy.inspect(obs)["q"].tolist(), rel=1e-5)
