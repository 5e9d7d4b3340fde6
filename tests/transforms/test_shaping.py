"""Curiosity, a user's shaping and hindsight, as settings of whole runs."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from applied import Yard
from feeder import GAMMA
from gymnasium import spaces
from outcomes import StopAt, assert_same_run, differing, final_state, no_stray_warnings, stored_policy

import canter
from canter.accel import Accelerator, engine
from canter.agents import PPO
from canter.core.errors import SettingError
from canter.core.records import Batch, Obs
from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions
from canter.envs.probes import ConstantReward, CueMatching
from canter.envs.sparse import BitFlipping, Maze
from canter.transforms.curiosity import build_curiosity
from canter.transforms.rnd import Whiten

pytestmark = no_stray_warnings

COMMON = {"steps": 96, "num_envs": 2, "preset": "none", "compile": "off", "progress": False, "eval_every_steps": 0}
REPLAY = {"hidden": (8,), "warmup_steps": 20, "batch_size": 16, "update_every_steps": 8}
OWN = {"ppo": {"hidden": (8,), "rollout_steps": 8, "epochs": 1, "batch_size": 8}, "q-learning": {"rollout_steps": 8}}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_steps": 4}


def train(algorithm, env, out="run", **settings):
    return canter.train(algorithm, env, out=out, **COMMON | OWN.get(algorithm, REPLAY) | settings)


def three_bits():
    return BitFlipping(3)


# The curiosity module.


def curiosity_for(observation_space, action_space, **settings):
    codec = Codec.from_spaces(observation_space, action_space, EnvOptions(), masked=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build_curiosity(PPO(codec.spaces, PPO.Settings(**{"curiosity": "icm"} | settings)))


def steps_of(cells, actions, next_cells):
    zeros, flags = torch.zeros(len(cells)), dict.fromkeys(("terminated", "truncated", "continues"), None)
    obs, next_obs = (Obs(leaves={"obs": torch.as_tensor(each)[:, None]}) for each in (cells, next_cells))
    more = {"reward": zeros + 2, "discount": zeros, "weight": zeros + 1, "extras": {}, "info": {}}
    return Batch(obs=obs, action=torch.as_tensor(actions), next_obs=next_obs, **flags, **more)


def walks(cells):
    """On a ring of 12 cells, from each of these, either way."""
    cells, actions = np.repeat(cells, 2), np.tile([0, 1], len(cells))
    return steps_of(cells, actions, (cells + 2 * actions - 1) % 12)


def test_the_errors_and_the_bonus_by_hand():
    actions = spaces.Dict(a=spaces.MultiDiscrete([2, 3], start=[4, 7]), b=spaces.Box(-5, 5, (1,)))
    curiosity = curiosity_for(spaces.Discrete(3), actions, curiosity_weight=0.5)
    with torch.no_grad():
        curiosity.inverse[-1].weight.zero_()
        curiosity.inverse[-1].bias.copy_(torch.tensor([0, math.log(3), 0, 0, math.log(2), 0.5]))
        curiosity.predictor[-1].weight.zero_()
        curiosity.predictor[-1].bias.zero_()
    batch = steps_of([0], [[0.0, 2.0, -7.0]], [1])  # The environment got -1.
    inverse, forward = curiosity.errors(batch)
    assert inverse.item() == pytest.approx(-math.log(1 / 4) - math.log(2 / 4) + 1.5**2)
    assert forward.item() == pytest.approx(curiosity.body(batch.next_obs).square().sum().item() / 2)
    assert curiosity.reward_with_bonus(batch).item() == pytest.approx(2 + 0.5 * forward.item())


def test_the_forward_model_does_not_train_the_features():
    curiosity = curiosity_for(spaces.Discrete(12), spaces.Discrete(2))
    curiosity.errors(walks([1, 2]))[1].sum().backward()
    trained = {name.partition(".")[0] for name, weight in curiosity.named_parameters() if weight.grad is not None}
    assert trained == {"predictor"}


@pytest.mark.parametrize("kind", ["icm", "inverse"])
def test_the_bonus_falls_on_repeated_steps_and_stays_on_unseen_ones(kind):
    curiosity = curiosity_for(spaces.Discrete(12), spaces.Discrete(2), curiosity=kind, curiosity_weight=1)
    seen, unseen = walks([1, 2, 3, 4]), walks([7, 8, 9, 10])
    before = curiosity.reward_with_bonus(seen).mean() - 2
    for _ in range(160):
        metrics = curiosity.update(seen)
    assert metrics["curiosity/inverse_loss"] < 0.02  # A softmax before the cross-entropy could not get below 0.31.
    assert 10 * (curiosity.reward_with_bonus(seen).mean() - 2) < min(
        before, curiosity.reward_with_bonus(unseen).mean() - 2
    )


def test_a_normalised_bonus_is_in_units_of_the_running_deviation():
    curiosity = curiosity_for(spaces.Discrete(12), spaces.Discrete(2), normalize_curiosity=True, curiosity_weight=3)
    errors = []
    for batch in (walks([1, 2]), walks([5, 9])):
        errors.append(curiosity.errors(batch)[1].detach())
        curiosity.update(batch)
    expected = 2 + 3 * curiosity.errors(batch)[1] / torch.cat(errors).std(correction=0)
    assert curiosity.reward_with_bonus(batch).tolist() == pytest.approx(expected.tolist(), rel=1e-3)


# Random network distillation.


def rnd_for(observation_space, **settings):
    return curiosity_for(observation_space, spaces.Discrete(2), curiosity="rnd", **settings)


def test_a_predictor_with_the_targets_weights_finds_nothing_new():
    rnd, batch = rnd_for(spaces.Discrete(12)), walks([1, 5, 9])
    assert rnd.error(batch.next_obs).min() > 0
    rnd.predictor.load_state_dict(rnd.target.state_dict())
    assert rnd.reward_with_bonus(batch).tolist() == [2] * 6
    assert rnd.update(batch) == {"curiosity/loss": 0, "curiosity/bonus": 0}
    assert rnd.reward_with_bonus(batch).tolist() == [2] * 6  # The deviation is now 0.


def test_inputs_are_standardised_over_all_batches_and_clipped():
    whiten = Whiten({"x": (2,)})
    whiten.measures = True
    for batch in ([[0.0, 7], [2, 7]], [[6.0, 7], [8, 7]]):  # Together: means of 4 and 7, and variances of 10 and 0.
        whiten({"x": torch.tensor(batch)})
    whiten.measures = False
    whitened = whiten({"x": torch.tensor([[9.0, 7], [-99, 7.5]]), "other": torch.tensor(99.0)})
    assert whitened["x"].flatten().tolist() == pytest.approx([5 / 10**0.5, 0, -5, 5])
    assert whitened["other"] == 99


def test_a_constant_input_is_exactly_zero():
    whiten = Whiten({"x": (50,)})
    whiten.measures = True
    assert not whiten({"x": torch.linspace(0.1, 9, 50).expand(37, -1)})["x"].any()


def test_numbers_that_the_run_standardises_are_only_clipped():
    rnd = rnd_for(spaces.Box(-9, 9, (1,)))
    rnd.update(steps_of([[1.0]] * 2, [0, 0], [[1.0]] * 2))
    error = rnd.error(steps_of([[0.0]] * 4, [0] * 4, [[1.0], [1.001], [5.0], [9.0]]).next_obs)
    assert error[1].item() == pytest.approx(error[0].item(), rel=0.02)  # As after a small drift of the statistics.
    assert error[3].item() == pytest.approx(error[2].item())


class Scaled(torch.nn.Module):
    """Two outputs: the cell's number times these factors."""

    def __init__(self, *factors):
        super().__init__()
        self.factors = torch.nn.Parameter(torch.tensor(factors))

    def forward(self, obs):
        return obs.leaves["obs"] * self.factors


def test_the_bonus_is_the_error_less_its_recent_mean_in_running_deviations(monkeypatch):
    rnd = rnd_for(spaces.Discrete(12), curiosity_weight=3)
    rnd.target, rnd.predictor = Scaled(1.0, 1.0), Scaled(2.0, 0.0)  # The error is the square of the next cell.
    monkeypatch.setattr(rnd.optimizer, "step", lambda loss: None)
    first, second = steps_of([7, 7], [0, 0], [0, 2]), steps_of([7, 7], [0, 0], [2, 4])
    assert rnd.update(first) == {"curiosity/loss": 2, "curiosity/bonus": pytest.approx(3 * 2 / 2)}
    rnd.update(second)  # The errors 0, 4, 4 and 16 have a mean of 6, and a deviation of 6.
    assert rnd.reward_with_bonus(second).tolist() == pytest.approx([2 + 3 * (4 - 6) / 6, 2 + 3 * (16 - 6) / 6])
    for _ in range(198):
        rnd.update(first)
    assert rnd.recent_error.item() == pytest.approx(2, abs=1e-3)  # The mean of all would be 2.04.


def test_only_the_predictor_learns_and_only_from_updates():
    rnd = rnd_for(spaces.Discrete(12), curiosity_weight=1)
    seen, unseen, target = walks([1, 2, 3, 4]), walks([8, 9]), [each.clone() for each in rnd.target.parameters()]
    for _ in range(100):
        rnd.update(seen)
    assert all(map(torch.equal, target, rnd.target.parameters()))
    before = {name: each.clone() for name, each in rnd.named_buffers()}
    assert 100 * (rnd.reward_with_bonus(seen) - 2).abs().max() < (rnd.reward_with_bonus(unseen) - 2).min()
    assert all(torch.equal(each, before[name]) for name, each in rnd.named_buffers())


def test_a_grid_is_standardised_beside_a_text_which_is_not():
    rnd = rnd_for(spaces.Dict(grid=spaces.MultiDiscrete(np.full((2, 2, 1), 3)), mission=spaces.Text(4)))
    assert [each.names for each in rnd.modules() if isinstance(each, Whiten)] == [["grid"]] * 2


# Curiosity in a run.


@pytest.mark.parametrize(
    ("kind", "algorithm", "env", "settings"),
    [
        ("icm", "ppo", "CartPole-v1", MEMORY),
        ("icm", "dqn", "CartPole-v1", {"n_step": 3, "priority_exponent": 0.5, "frame_stack": 2}),
        ("icm", "sac", "Pendulum-v1", {}),
        ("icm", "q-learning", lambda: Maze(max_steps=9), {}),
        ("rnd", "ppo", "CartPole-v1", {}),
        ("rnd", "dqn", "CartPole-v1", {"n_step": 3, "frame_stack": 2}),
    ],
)
@pytest.mark.long(but_first=True)
def test_curiosity_changes_what_is_learned_unless_its_weight_is_zero(kind, algorithm, env, settings):
    train(algorithm, env, "plain", **settings)
    train(algorithm, env, "idle", curiosity=kind, curiosity_weight=0, **settings)
    assert_same_run("plain", "idle", logs=["episodes.csv"])
    run = train(algorithm, env, "curious", curiosity=kind, **settings)
    assert differing(final_state("plain"), final_state("curious"))
    assert stored_policy("curious").weights.keys() == stored_policy("plain").weights.keys()
    assert run.metrics["curiosity/bonus"].min() > 0
    assert (run.episodes["return"] == run.episodes["length"] * (env == "CartPole-v1")).all()


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        ("CuriosityModule", {"curiosity": "icm", "normalize_curiosity": True}),
        pytest.param("RNDModule", {"curiosity": "rnd"}, marks=pytest.mark.long),
    ],
)
def test_curiosity_is_compiled_whole_and_agrees_with_eager(monkeypatch, module, settings):
    used = Accelerator()
    monkeypatch.setattr(engine, "Accelerator", lambda traces: used)

    def env():
        return CueMatching(spaces.Box(0, 1, (3,)), spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]))

    eager, compiled = (train("ppo", env, mode, compile=mode, steps=32, **settings).metrics for mode in ("off", "on"))
    programs = [program for program in used.programs if program.name.startswith(module)]
    assert {program.name for program in programs} == {f"{module}.reward_with_bonus", f"{module}.update"}
    assert not any(program.left_to_pytorch for program in programs)
    np.testing.assert_allclose(compiled.filter(like="curiosity"), eager.filter(like="curiosity"), rtol=1e-2)


@pytest.mark.parametrize(("kind", "loss"), [("icm", "forward_loss"), ("rnd", "loss")])
def test_curiosity_takes_images(kind, loss):
    def env():
        return CueMatching(spaces.Box(0, 255, (10, 10, 3), np.uint8), spaces.Discrete(2))

    assert train("dqn", env, curiosity=kind, frame_stack=2, steps=32).metrics[f"curiosity/{loss}"].min() > 0


@pytest.mark.parametrize(
    ("env", "settings"),
    [("MiniGrid-Fetch-5x5-N2-v0", {}), (Yard, {"capacity": Yard.CAPACITY, "points_to": "jobs"})],
    ids=["text", "sets"],
)
def test_rnd_takes_texts_and_sets(env, settings):
    assert train("ppo", env, curiosity="rnd", steps=32, **settings).metrics["curiosity/loss"].min() > 0


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"curiosity": "icm", "normalize_curiosity": True, "reward_shaping": lambda batch: batch.reward / 2}),
        ("ppo", {"curiosity": "rnd"}),
        ("dqn", {"curiosity": "rnd", "n_step": 2, "replay_capacity": 30}),
        ("dqn", {"hindsight": "future", "curiosity": "inverse", "n_step": 2, "replay_capacity": 30, **MEMORY}),
        (
            "dqn",
            {"hindsight": "final", "replay_episodes": 5, "replay_newest": 2, "priority_exponent": 0.5, "steps": 200}
            | {"update_every_episodes": 3, "update_every_steps": 4, "asynchronous": True, "frame_stack": 2},
        ),
    ],
)
@pytest.mark.long(but_first=True)
def test_these_settings_combine_and_resume_exactly(algorithm, settings):
    assert train(algorithm, three_bits, "whole", **settings).metrics["updates"].max() > 8
    train(algorithm, three_bits, "cut", callbacks=[StopAt(70)], **settings)
    train(algorithm, three_bits, "cut", **settings)
    assert_same_run("whole", "cut")


# A user's shaping.


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_shaping_equals_an_environment_with_those_rewards_but_for_the_returns(algorithm):
    shaped = train(algorithm, "CartPole-v1", "shaped", reward_shaping=lambda batch: 100 * batch.reward - 7)
    paid = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 100 * reward - 7)]
    assert (
        train(algorithm, "CartPole-v1", "paid", wrappers=paid).episodes["return"].equals(93 * shaped.episodes["return"])
    )
    assert_same_run("shaped", "paid", logs=[])
    assert canter.load("shaped")(np.zeros(4, np.float32)) in (0, 1)  # Without the function.


def test_the_learned_value_is_that_of_the_shaped_rewards():
    def shaping(batch):
        return batch.reward.numpy() + 2 * batch.discount.numpy()  # 2 a step, and 4 in all.

    settings = {"gamma": GAMMA, "normalize_reward": False, "lr": 0.5, "rollout_steps": 1, "reward_shaping": shaping}
    env = lambda: gymnasium.wrappers.TransformObservation(  # noqa: E731
        ConstantReward(ending="truncated"), lambda obs: 0, spaces.Discrete(1)
    )
    assert train("q-learning", env, **settings).policy.inspect(0)["q"].max() == pytest.approx(4, abs=0.01)


# Hindsight.


@pytest.mark.long
def test_hindsight_learns_to_reach_goals_that_chance_rarely_does():
    settings = {"steps": 4000, "hidden": (64,), "batch_size": 64, "lr": 3e-3, "target_every_steps": 200, "gamma": 0.9}
    settings |= {"update_every_steps": 2, "env_kwargs": {"bits": 8}, "compile": "on"}
    policy = train("dqn", BitFlipping, hindsight="future", **settings).policy
    assert canter.evaluate(policy, BitFlipping(8), episodes=30).success_rate > 0.8


def test_a_learner_is_given_compute_reward_and_the_info_that_was_kept():
    def compute_reward(achieved, desired, info):
        seen.update(zip(achieved.sum(-1).tolist(), (each["ones"].item() for each in info), strict=True))
        return -np.abs(achieved - desired).sum(-1)

    env, seen, rewards = three_bits(), set(), set()
    settings = COMMON | REPLAY | {"num_envs": 1, "hindsight": "future", "info_keys": ("ones",), "out": "run"}
    with pytest.raises(SettingError, match=r"a Learner has none\. Give a function"):
        canter.Learner("dqn", env.observation_space, env.action_space, **settings)
    settings["reward_shaping"] = lambda batch: rewards.update(batch.reward.tolist()) or batch.reward
    with canter.Learner(
        "dqn", env.observation_space, env.action_space, compute_reward=compute_reward, **settings
    ) as it:
        obs, _ = env.reset(seed=0)
        while not it.finished:
            obs, _, terminated, truncated, _ = env.step(it.act(obs))
            reward = -np.abs(obs["achieved_goal"] - obs["desired_goal"]).sum()
            it.observe(reward, obs, terminated, truncated, {"ones": obs["achieved_goal"].sum()})
            obs = env.reset()[0] if terminated or truncated else obs
    assert seen == {(ones, ones) for ones in range(4)}
    assert rewards == {0, -1, -2, -3}


def test_a_compute_reward_that_contradicts_the_steps_is_refused():
    doubled = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)]
    with pytest.raises(canter.CanterError, match="compute_reward gives -1 for a step that earned -2"):
        train("dqn", three_bits, hindsight="future", wrappers=doubled, clip_reward=True)
    assert train("dqn", three_bits, hindsight="future", wrappers=doubled, check_hindsight=False, restart=True).steps


def test_goals_that_lie_far_from_every_desired_one_are_still_told_apart():
    class FarGoal(gymnasium.Env):
        action_space = spaces.Discrete(2)
        observation_space = spaces.Dict({f"{kind}_goal": spaces.Box(-9, 9, (1,)) for kind in ("achieved", "desired")})

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.at, self.goal = np.zeros(1, np.float32), self.np_random.uniform(8, 8.1, 1)
            return {"achieved_goal": self.at, "desired_goal": self.goal}, {}

        def step(self, action):
            self.at = self.at + 1
            return {"achieved_goal": self.at, "desired_goal": self.goal}, 0.0, False, self.at[0] == 3, {}

        def compute_reward(self, achieved, desired, info):
            return (achieved == desired).all(-1)

    policy = train("dqn", FarGoal, hindsight="future").policy
    values = [policy.inspect({"achieved_goal": [0.0], "desired_goal": [goal]})["q"][0] for goal in (1.0, 2.0, 3.0)]
    assert len(set(values)) == 3


class Unrewarding(BitFlipping):
    compute_reward = None


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("dqn", "CartPole-v1", {"hindsight": "future"}, "needs a Dict observation with the arrays 'achieved_goal'"),
        ("dqn", Unrewarding, {"hindsight": "future"}, "Unrewarding has no method compute_reward"),
        ("dqn", [BitFlipping, BitFlipping], {"hindsight": "future"}, "a curriculum has several"),
        ("dqn", BitFlipping, {"hindsight": "future", "late_reward": len}, "cannot combine with late_reward"),
        ("dqn", BitFlipping, {"hindsight": True}, "one of 'future', 'final'"),
        ("dqn", BitFlipping, {"compute_reward": print}, "cannot apply without hindsight"),
        ("dqn", BitFlipping, {"compute_reward": lambda a, b: 0}, r"as compute_reward\(achieved_goal, desired_goal, "),
        ("dqn", BitFlipping, {"reward_shaping": lambda obs, reward: 0}, r"shaping\(batch\), but yours takes \(obs, "),
        ("dqn", BitFlipping, {"late_reward": lambda: 0}, r"as late_reward\(episode\), but yours takes \(\)"),
        ("dqn", BitFlipping, {"hindsight_share": 0.5}, "no goal is relabelled"),
        ("ppo", BitFlipping, {"hindsight": "future"}, "ppo has no setting 'hindsight'. It is a setting of dqn"),
        ("ppo", BitFlipping, {"curiosity_weight": 1}, "has no curiosity"),
        ("ppo", BitFlipping, {"curiosity": "rnd", "normalize_curiosity": True}, "always divided"),
        ("dqn", BitFlipping, {"replay_newest": 17}, "more than the 16 transitions"),
        ("dqn", BitFlipping, {"replay_newest": 5, **MEMORY}, "more than the 4 sequences"),
        ("dqn", BitFlipping, {"update_every_episodes": 2}, "update_every_episodes takes its place"),
    ],
)
def test_what_cannot_apply_is_refused_with_the_reason(algorithm, env, settings, message):
    with pytest.raises(SettingError, match=message):
        train(algorithm, env, **settings)


def test_rounds_follow_the_episodes_that_end_after_the_warm_up():
    run = train(
        "dqn", three_bits, update_every_episodes=3, update_every_steps=4, updates_per_round=2, log_every_steps=8
    )
    for step, updates in run.metrics[["step", "updates"]].to_numpy().tolist():
        assert updates == 2 * (run.episodes["step"].between(21, step).sum() // 3)
    assert updates > 10
