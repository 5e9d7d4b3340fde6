"""The variants of PPO that discount in other ways, against PPO and numbers worked by hand."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from equations import EXACT, batch_for, carrying, copy_layers, make, shake, weights
from subjects import Subject
from torch.testing import assert_close

import canter
from canter.agents import PPO, PPOFHTD, PPOTD, AuxPPO, DisPPO
from canter.agents.presets import presets_of
from canter.agents.research.discounting import trial_successors
from canter.core.random import Random
from canter.envs.factory import EnvFactory
from canter.envs.objectives import FiniteHorizon
from canter.envs.puzzles import Gamble
from canter.experience.experience import TRIAL_ACTION, TRIAL_OBS, TRIAL_REWARD, TRIAL_TERMINATED
from canter.runs.config import resolve_config
from canter.training.sources.trials import check_clonable, clone_env

exact = pytest.mark.usefixtures("float64")


def minibatch(agent):
    extras = {"advantage": torch.randn(6), "return_": torch.randn(6), "log_prob": -1 - torch.rand(6) / 4}
    return carrying(batch_for(agent, extras=extras), time=torch.arange(6.0))


def updated(kinds, **settings):
    """From equal weights, on one batch."""
    agents = [make(kind, normalize_advantage="rollout", entropy_weight=0, **settings) for kind in kinds]
    shake(agents[0])
    batch = minibatch(agents[0])
    for agent in agents:
        copy_layers(*((each.actor.body, each.actor.head, each.critic) for each in (agents[0], agent)))
        if isinstance(agent, AuxPPO):
            agent.copy_head()
    for agent in agents:
        agent.update(batch, Random(0))
    return [(weights(agent.actor.body), weights(agent.actor.head)) for agent in agents]


@exact
def test_without_a_discount_dis_ppo_and_aux_ppo_are_ppo():
    plain, discounted, auxiliary = updated([PPO, DisPPO, AuxPPO], gamma=1)
    assert_close(discounted, plain, **EXACT)
    assert_close(auxiliary, plain, **EXACT)


@exact
def test_aux_ppo_trains_its_body_as_ppo_does_and_its_head_as_dis_ppo_does():
    plain, discounted, auxiliary = updated([PPO, DisPPO, AuxPPO], gamma=0.5)
    assert_close(auxiliary, (plain[0], discounted[1]), **EXACT)
    assert not torch.allclose(plain[1], discounted[1])


def test_time_counts_from_each_episodes_start_across_rollouts_and_is_no_part_of_the_policy(monkeypatch):
    times, target, subject = [], DisPPO.target, Subject("dis-ppo", False)
    monkeypatch.setattr(
        DisPPO, "target", lambda *given: times.append(given[1].obs.carry["time"].clone()) or target(*given)
    )
    run = subject.train(subject.recall(), steps=8, num_envs=1, rollout_steps=4)
    assert torch.cat(times).flatten().tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert canter.agents.stateful_policy.StatefulPolicy(run.agent, critics=False).carry_shapes == {}


@exact
def test_the_td_critic_bootstraps_from_its_present_weights_without_a_gradient():
    agent = make(PPOTD)
    batch = minibatch(agent)
    value, target = agent.critic(batch.obs), batch.reward + batch.discount * agent.critic(batch.next_obs).detach()
    losses = agent.critic_loss(batch, value), (value - target).square().mean() / 2
    assert_close(
        *(torch.autograd.grad(each, [*agent.critic.parameters()], retain_graph=True) for each in losses), **EXACT
    )


@exact
def test_advantages_may_have_a_discount_of_their_own():
    agent = make(PPOTD, gamma=0.9, advantage_gamma=1, gae_lambda=0)
    batch = batch_for(agent, (3, 2))
    expected = batch.reward + ~batch.terminated * agent.critic(batch.next_obs) - agent.critic(batch.obs)
    assert_close(agent.target(batch)["advantage"], expected.detach(), **EXACT)


@exact
def test_extra_transitions_are_averaged_with_the_real_one_in_its_units():
    agent = make(PPOTD, gamma=0.5, extra_transitions=2)
    agent.reward_scale.divisor.fill_(2)
    agent.critic.forward = lambda obs: obs.leaves["obs"][..., -1, 0]
    tried = {
        TRIAL_OBS + "obs": torch.tensor([[[8.0, 0, 0], [100, 0, 0]]]),
        TRIAL_REWARD: torch.tensor([[2.0, 4.0]]),
        TRIAL_TERMINATED: torch.tensor([[False, True]]),
    }
    batch = batch_for(agent, (1,), reward=torch.full((1,), 2.0), discount=torch.zeros(1), extras=tried)
    assert agent.critic_loss(batch, torch.zeros(1)).item() == ((2 + (1 + 4) + 2) / 3) ** 2 / 2


class Line(gymnasium.Env):
    """The action is added to the position."""

    observation_space, action_space = gymnasium.spaces.Box(-99, 99, (1,)), gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(1, np.float32)
        return self.position.copy(), {}

    def step(self, action):
        self.position += action
        return self.position.copy(), float(self.np_random.random()), False, False, {}


def test_extra_transitions_leave_from_the_same_state_and_time_and_disturb_nothing(monkeypatch):
    subject, checked, critic_loss = Subject("ppo-td", True), [], PPOTD.critic_loss

    def spy(agent, batch, value):
        stored, here = batch.extras, {name: leaf[:, -1:] for name, leaf in batch.obs.leaves.items()}
        assert_close(stored[TRIAL_OBS + "obs"], here["obs"] + stored[TRIAL_ACTION].clamp(-1, 1))
        assert_close(stored[TRIAL_OBS + "time"], here["time"].expand(-1, 3, -1) + 0.2)
        assert torch.equal(stored[TRIAL_TERMINATED], batch.terminated[:, None].expand(-1, 3))
        assert len(stored[TRIAL_REWARD].unique()) == stored[TRIAL_REWARD].numel()
        successors = trial_successors(batch).leaves["obs"]
        assert torch.equal(successors[:, :, 0], here["obs"].expand(-1, 3, -1))
        checked.append(batch)
        return critic_loss(agent, batch, value)

    plain = subject.train(lambda: FiniteHorizon(Line(), 5), steps=64)
    monkeypatch.setattr(PPOTD, "critic_loss", spy)
    run = subject.train(lambda: FiniteHorizon(Line(), 5), steps=64, extra_transitions=3, frame_stack=2)
    assert checked
    assert run.episodes.equals(plain.episodes)


def test_a_twin_of_mujoco_has_its_state():
    pytest.importorskip("mujoco")
    check_clonable(source := EnvFactory("Hopper-v5"))
    with source.make() as env:
        env.reset(seed=0)
        env.step(np.ones(3))
        assert np.array_equal(clone_env(env).step(np.ones(3))[0], env.step(np.ones(3))[0])


class OneWay(Line):
    action_space = gymnasium.spaces.Discrete(9)

    def allowed(self):
        return [4]

    def step(self, action):
        assert action == 4
        return super().step(np.ones(1, np.float32))


def test_the_check_of_a_copy_obeys_a_mask_under_another_name():
    assert Subject("ppo-td", False).train(OneWay, steps=64, extra_transitions=1, masks="allowed").finished


class Locked(Line):
    def __init__(self):
        self.lock = threading.Lock()


class Wired(Line):
    """Its state is in a simulator outside it."""

    def __init__(self):
        position = np.zeros(1, np.float32)
        self.move = lambda action: np.add(position, action, out=position).copy()

    def step(self, action):
        return self.move(action), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Locked, {}, "it cannot be copied"),
        (Wired, {}, "a copy does not step as the original does"),
        (Line(), {}, "not an instance"),
        (Line, {"clip_reward": True}, "have raw rewards"),
    ],
)
def test_a_simulator_that_cannot_be_copied_is_refused(env, settings, message):
    with pytest.raises(canter.CanterError, match=message):
        canter.train("ppo-td", env, extra_transitions=1, **settings)


@exact
def test_with_a_horizon_of_one_the_critic_predicts_the_reward():
    agent = make(PPOFHTD, horizon=1)
    batch = minibatch(agent)
    value = agent.critic(batch.obs)
    assert_close(agent.critic_loss(batch, value), (value - batch.reward).square().mean() / 2, **EXACT)


def test_with_a_reward_of_one_for_ever_each_horizon_is_worth_its_length():
    agent = make(PPOFHTD, horizon=3, horizons=5, hidden=(), lr=2.5)
    batch = batch_for(agent, (1,), reward=torch.ones(1), discount=torch.ones(1))
    batch.obs.leaves["obs"].zero_()
    batch.next_obs.leaves["obs"].zero_()
    for _ in range(50):
        agent.optimizer.step(agent.critic_loss(batch, None))
    assert agent.critic.all_horizons(batch.obs)[0].tolist() == pytest.approx([1, 2, 3, 4, 5], abs=1e-3)
    assert agent.value(batch.obs).item() == pytest.approx(3, abs=1e-3)


def test_a_horizon_that_the_critic_lacks_is_refused():
    with pytest.raises(canter.CanterError, match="horizons=4 stops short of horizon=8"):
        canter.train("ppo-fhtd", Gamble, horizon=8, horizons=4)


@pytest.mark.parametrize("preset", ["none", *presets_of("ppo-fhtd")])
def test_no_preset_lets_the_fixed_horizon_advantage_discount_or_look_further(preset):
    settings = resolve_config("ppo-fhtd", None, {"preset": preset}, has_own_source=True).agent
    assert (settings.gamma, settings.gae_lambda) == (1, 0)
