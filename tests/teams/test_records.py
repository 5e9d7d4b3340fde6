"""What an agent learns from: one record from each of its decisions to the next."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from games import Crowd, Scripted, Together, train
from gymnasium import spaces
from outcomes import differing, no_stray_warnings
from pettingzoo import make

import canter
from canter.policies.weights import whole_state

pytestmark = no_stray_warnings

RELAY = [
    {"a": ("acts", 0), "b": ("waits", 0)},
    {"a": ("waits", 1), "b": ("waits", 100)},
    {"a": ("waits", 2), "b": ("acts", 200), "c": ("acts", 300)},
    {"a": ("acts", 4), "b": ("wins", 8), "c": ("waits", 16)},
    {"a": ("waits", 32), "b": ("loses", 999), "c": ("both", 64)},
    {"a": ("is cut", 128)},
]


def batches_of(base, env, **settings):
    """Copies of the fields of each rollout, or of each sample of the replay."""
    seen = []

    class Spy(base):
        def learn(self, experience):
            batch = experience.rollout.batch if base is canter.agents.PPO else self.sample(experience)
            fields = {name: getattr(batch, name) for name in ("action", "reward", "discount", "continues")}
            for name in ("obs", "next_obs"):
                obs = getattr(batch, name)
                fields |= {f"{name}/{key}": leaf for key, leaf in obs.leaves.items()} | {f"{name}/mask": obs.mask}
            if base is canter.agents.PPO:
                fields |= (
                    self.target(batch) | batch.extras | {"log_prob_now": self.actor(batch.obs).log_prob(batch.action)}
                )
            lead = batch.reward.dim() - 1
            seen.append(
                {name: x.detach().flatten(0, lead).numpy().copy() for name, x in fields.items() if x is not None}
            )
            yield {}

    raw = {"gamma": 0.5, "normalize_reward": False, "normalize_obs": False, "num_envs": 1}
    run = train(Spy, env, **raw | settings)
    return run, {name: np.concatenate([batch[name] for batch in seen]) for name in seen[0]}


def records(batch):
    """Seat, time, reward, discount and the successor's time."""
    (time, seat), (next_time, next_seat) = batch["obs/obs"][:, -1].T, batch["next_obs/obs"][:, -1].T
    assert (seat == next_seat).all()
    return set(map(tuple, np.stack([seat, time, batch["reward"], batch["discount"], next_time], 1).tolist()))


@pytest.mark.parametrize("base", [canter.agents.PPO, canter.agents.DQN])
def test_rewards_and_discounts_add_up_between_decisions(base):
    single_steps = {"n_step": 1} if base is canter.agents.DQN else {}
    run, batch = batches_of(base, functools.partial(Scripted, RELAY), **single_steps)
    assert records(batch) == {
        (0, 0, 1 + 2 / 2 + 4 / 4, 0.125, 3),
        (0, 3, 32 + 128 / 2, 0.25, 5),  # A time limit bootstraps from the final observation.
        (1, 2, 8, 0, 3),  # Closed once, and without what came before its first decision.
        (2, 2, 16 + 64 / 2, 0, 4),  # Of both flags, termination wins.
    }
    assert run.episodes.iloc[-1].to_dict() == {
        "step": 120,
        "return": 855,
        "length": 5,
        "return/a": 167,
        "return/b": 308,
        "return/c": 380,
    }
    last = run.metrics.iloc[-1]
    assert (last["decisions"], last["return/b"]) == (4 * 24, 308)
    assert last["success_rate"] == pytest.approx(1 / 3)


def test_a_discount_for_each_decision_takes_the_plain_sum():
    _, batch = batches_of(canter.agents.PPO, functools.partial(Scripted, RELAY), discount_per="decision")
    assert records(batch) == {(0, 0, 7, 0.5, 3), (0, 3, 160, 0.5, 5), (1, 2, 8, 0, 3), (2, 2, 80, 0, 4)}


def test_a_team_reward_is_learned_from_but_not_reported():
    run, batch = batches_of(canter.agents.PPO, functools.partial(Scripted, RELAY), team_reward=True)
    of_a = {(0, 0, 101 + 502 / 2 + 28 / 4, 0.125, 3), (0, 3, 96 + 128 / 2, 0.25, 5)}
    assert records(batch) == of_a | {(1, 2, 28, 0, 3), (2, 2, 28 + 96 / 2, 0, 4)}
    assert set(run.episodes["return/a"]) == {167}


def test_windows_and_frame_stacks_follow_one_agent():
    _, batch = batches_of(canter.agents.DQN, functools.partial(Scripted, RELAY), n_step=2, frame_stack=2)
    assert (0, 0, 3 + 0.125 * 96, 0.125 * 0.25, 5) in records(batch)
    stacks = {tuple(stack.ravel()) for stack in batch["obs/obs"]}
    assert stacks == {(0, 0, 0, 0), (0, 0, 3, 0), (2, 1, 2, 1), (2, 2, 2, 2)}


def test_value_targets_are_raw_returns_along_each_agents_own_records():
    _, batch = batches_of(canter.agents.PPO, functools.partial(Scripted, RELAY), gae_lambda=1, rollout_steps=8)
    time, seat = batch["obs/obs"][:, 0].T
    np.testing.assert_allclose(batch["return_"][seat == 1], 8, rtol=1e-6)  # One-step episodes keep their size.
    np.testing.assert_allclose(batch["return_"][seat == 2], 48, rtol=1e-6)
    joined = (seat == 0) & (time == 0) & batch["continues"]
    following = batch["return_"][(seat == 0) & (time == 3)]
    assert joined.any()
    np.testing.assert_allclose(batch["return_"][joined], 3 + 0.125 * following[0], rtol=1e-5)


def test_a_cut_between_tasks_is_a_truncation():
    endless = functools.partial(Scripted, [{"a": ("acts", 1)}] * 50)
    run, batch = batches_of(canter.agents.PPO, [endless, endless], steps=16)
    assert records(batch) == {(0, time, 1, 0.5, time + 1) for time in range(8)}
    assert run.episodes[["step", "return/a"]].to_numpy().tolist() == [[8, 8]]


class Ants(Crowd):
    possible_agents = ("ant_0", "ant_1")

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        del self.arrivals["bee"]
        return result


def test_every_reward_is_in_one_record_and_used_once_with_the_action_that_earned_it():
    run, batch = batches_of(
        canter.agents.PPO,
        Ants,
        steps=300,
        num_envs=3,
        memory="gru",
        critic_only=["state"],
        identity=True,
    )
    assert (batch["reward"] == (batch["action"] == batch["obs/obs"][:, 0] - 5)).all()
    assert batch["obs/mask"][np.arange(len(batch["action"])), batch["action"]].all()
    assert not batch["obs/mask"].all()
    assert batch["next_obs/mask"].any(1).all()
    np.testing.assert_allclose(batch["log_prob"], batch["log_prob_now"], atol=1e-6)
    waited = batch["next_obs/state"][:, 0, 0] - batch["obs/state"][:, 0, 0]
    assert waited.max() > 1
    assert ((batch["discount"] == 0.5**waited) | (batch["discount"] == 0)).all()
    assert set(batch["obs/identity"].ravel()) == {0, 1}
    unfinished = run.metrics["decisions"].max() - len(batch["action"])
    assert 0 <= unfinished < 6 * 4 + 6  # Less than a rollout, and those still open.


def test_a_mask_is_needed_only_where_an_agent_must_act():
    class Masked(Scripted):
        def _frame(self):
            *others, infos = super()._frame()
            mask = {"action_mask": [0, 1, 0]}
            return *others, {agent: info | mask if info["action_required"] else info for agent, info in infos.items()}

    env = functools.partial(Masked, [*RELAY[:-1], {"a": ("wins", 0)}])
    _, batch = batches_of(canter.agents.PPO, env, share_policy=False)
    assert {seat for seat, *_ in records(batch)} == {0, 1, 2}
    assert set(batch["action"]) == {1}


def test_a_waiting_agents_memory_stands_still():
    carried = []

    class Counting(canter.agents.PPO):
        def carry_shapes(self):
            return {"decisions": ()}

        def act(self, obs, random, greedy):
            decision = super().act(obs, random, greedy)
            return canter.Decision(decision.action, decision.extras, {"decisions": obs.carry["decisions"] + 1})

        def learn(self, experience):
            obs = experience.rollout.batch.obs
            carried.extend(
                torch.cat([obs.leaves["obs"][:, :, 0], obs.carry["decisions"][..., None]], -1).flatten(0, 1).tolist()
            )
            yield {}

    train(Counting, functools.partial(Scripted, RELAY))
    assert set(map(tuple, carried)) == {(0, 0, 0), (3, 0, 1), (2, 1, 0), (2, 2, 0)}


def test_in_a_game_of_turns_the_loser_learns_of_the_winning_move():
    run, batch = batches_of(canter.agents.PPO, lambda: make("aec", "classic/tictactoe-v3"), steps=200)
    outcomes = set(zip(batch["reward"].tolist(), batch["discount"].tolist(), strict=True))
    assert outcomes - {(0, 0)} == {(0, 0.25), (1, 0), (-0.5, 0)}
    assert run.metrics["decisions"].max() == 200  # A finished player's empty step is none of the run's.
    assert (run.episodes["return/player_1"] == -run.episodes["return/player_2"]).all()
    assert run.episodes["length"].between(5, 9).all()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("ppo", "CartPole-v1", {"memory": "gru"}), ("dqn", "CartPole-v1", {"n_step": 3}), ("sac", "Pendulum-v1", {})],
)
def test_one_agent_that_always_acts_is_the_single_agent_algorithm(algorithm, env, settings):
    make_one = functools.partial(gymnasium.make, env, max_episode_steps=15)
    alone, in_team = (train(algorithm, each, **settings) for each in (make_one, lambda: Together({"x": make_one()})))
    assert differing(whole_state(alone.agent), whole_state(in_team.agent)) == []
    assert alone.episodes["return"].tolist() == in_team.episodes["return/x"].tolist()
    assert alone.metrics["updates"].max() > 10


class Walk(gymnasium.Env):
    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, index):
        self.start = index

    def reset(self, *, seed=None, options=None):
        self.place, self.time = self.start, 0
        return np.array([self.place], np.float32), {}

    def step(self, action):
        self.place, self.time = self.place + 2 * action - 1, self.time + 1
        return np.array([self.place], np.float32), float(self.place), False, self.time == 5, {}


@pytest.mark.parametrize("names", [("a", "b", "c"), (3, 7, "x")])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_independent_agents_equal_as_many_environments_whatever_their_names(algorithm, names):
    def settings(clock):
        periods = {"warmup_steps": 8 * clock, "update_every_steps": 2 * clock, "target_every_steps": 10 * clock}
        return {"steps": 40 * clock, "num_envs": clock, "lr": 1e-2} | (
            periods | {"epsilon": 0.3} if algorithm == "dqn" else {}
        )

    apart = train(algorithm, Walk, **settings(3))
    together = train(algorithm, lambda: Together({name: Walk(i) for i, name in enumerate(names)}), **settings(1))
    assert differing(whole_state(apart.agent), whole_state(together.agent)) == []
    assert together.policy[names[1]](np.zeros(1)) == apart.policy(np.zeros(1))


@pytest.mark.parametrize("base", [canter.agents.PPO, canter.agents.DQN])
def test_an_agent_that_comes_back_starts_a_new_life(base):
    frames = [
        {"a": ("acts", 0), "b": ("acts", 0)},
        {"a": ("waits", 0), "b": ("loses", 1)},
        {"a": ("waits", 0)},
        {"a": ("waits", 0), "b": ("acts", 100)},
        {"a": ("waits", 0), "b": ("acts", 2)},
        {"a": ("loses", 0), "b": ("wins", 4)},
    ]
    env, single_steps = functools.partial(Scripted, frames), {"n_step": 1} if base is canter.agents.DQN else {}
    run, batch = batches_of(base, env, **single_steps)
    assert records(batch) == {(0, 0, 0, 0, 5), (1, 0, 1, 0, 1), (1, 3, 2, 0.5, 4), (1, 4, 4, 0, 5)}
    assert set(run.episodes["return"]) == {107}
    assert canter.evaluate("random", env, episodes=1).agent_returns["b"].tolist() == [107]


def test_a_rules_memory_is_reset_for_each_life():
    class Counter:
        lives = 0

        def reset(self):
            self.lives += 1

        def __call__(self, obs):
            return 0

    here, gone = {"a": ("acts", 0), "b": ("acts", 0)}, {"a": ("acts", 0), "b": ("loses", 0)}
    env, rules = Scripted([here, gone, here, {"a": ("wins", 0), "b": ("wins", 0)}]), {"a": Counter(), "b": Counter()}
    canter.evaluate(rules, env, episodes=1)
    assert (rules["a"].lives, rules["b"].lives) == (1, 2)


def test_a_limit_is_on_the_whole_teams_cost():
    class Worn(Scripted):
        def step(self, actions):
            *others, infos = super().step(actions)
            return *others, {agent: info | {"cost": 3.0} for agent, info in infos.items()}

    frames = [*[{"a": ("acts", 0), "b": ("acts", 0)}] * 2, {"a": ("wins", 0), "b": ("wins", 0)}]
    run, batch = batches_of(canter.agents.PPO, functools.partial(Worn, frames), cost_limit=1)
    assert set(run.episodes["cost"]) == {12}
    assert batch["reward"][-1] < 0
    assert canter.evaluate(run.policy, Worn(frames), episodes=1).costs == {"cost": 12}
