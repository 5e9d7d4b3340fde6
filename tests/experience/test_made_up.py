"""Made-up transitions: their ring, their share of a batch, what is refused, and whole runs that make some."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from feeder import GAMMA, OFFSET, Feeder
from gymnasium.spaces import Box
from outcomes import StopAt, assert_same_run, final_state
from subjects import WhollyCompiled, without_curve

import canter
from canter.core.errors import SettingError
from canter.envs.probes import ConstantReward, CueMatching, Recall
from canter.experience.replay import ROW

TINY = {"progress": False, "eval_every_steps": 0, "threads": 1, "compile": "off", "hidden": (8,), "batch_size": 16}
TINY |= {"warmup_steps": 16, "replay_capacity": 500, "preset": "none"}


def train(*args, **settings):
    with without_curve():
        return canter.train(*args, **TINY | settings)


def filled(**options):
    feeder = Feeder(2, 100, frames=2)
    feeder.wander(30)
    return feeder, feeder.replay(**options)


def add(replay, rewards, **more):
    """Each is known by its reward, of which its successor is a copy."""
    batch, rewards = replay.sample(len(rewards), real_share=1), torch.tensor(rewards)
    leaves = batch.next_obs.leaves | {"x": rewards[:, None].expand(-1, 2)}
    replay.add(batch.obs, batch.action, rewards.float(), replace(batch.next_obs, leaves=leaves), **more)


def held(replay):
    return set(replay.sample(300, real_share=0).reward.tolist())


@pytest.mark.parametrize("options", [{}, {"n": 2, "exponent": 0.5}, {"newest": 3}], ids=str)
def test_a_batch_has_the_share_of_real_ones_that_is_asked_for_and_both_kinds_are_whole(options):
    feeder, replay = filled(**options)
    add(replay, [100, 101, 102], terminated=torch.tensor([False, True, False]))
    batch = replay.sample(40, real_share=0.25)
    is_real = batch.extras[ROW] >= 0
    assert is_real.sum() == 10
    assert is_real[: options.get("newest", 0)].all()
    assert len(feeder.check(replace(batch, weight=batch.weight * is_real), options.get("n", 1))) == 10
    reward = batch.reward[~is_real]
    assert torch.equal(batch.next_obs.leaves["x"][~is_real, -1].float(), reward)
    assert torch.equal(batch.discount[~is_real], GAMMA * (reward != 101))
    assert (batch.weight[~is_real] == 1).all()
    assert len(feeder.check(replay.sample(40, real_share=1), options.get("n", 1))) == 40


def test_without_a_share_they_are_drawn_in_proportion_to_their_number():
    feeder, replay = filled()
    add(replay, [100] * (3 * feeder.storage.stop))
    assert (replay.sample(4_000).reward == 100).float().mean() == pytest.approx(0.75, abs=0.03)


def test_the_real_ones_that_stay_are_not_the_oldest_of_a_prioritised_batch():
    _, replay = filled(exponent=0.5)
    add(replay, [100])
    rows = torch.cat([replay.sample(40, real_share=0.25).extras[ROW] for _ in range(50)])
    assert rows[rows >= 0].float().mean() == pytest.approx(replay.rows().float().mean().item(), rel=0.1)


def test_the_newest_are_kept_whatever_the_capacity_does():
    _, replay = filled()
    add(replay, [1, 2, 3], capacity=4)
    add(replay, [4, 5, 6], where=torch.tensor([True, False, True]))
    assert held(replay) == {2, 3, 4, 6}
    add(replay, [7], capacity=6)
    assert held(replay) == {2, 3, 4, 6, 7}
    add(replay, [8], capacity=2)
    assert (held(replay), replay.made_up) == ({7, 8}, 2)
    add(replay, [9, 10, 11, 12, 13])
    assert held(replay) == {12, 13}


def test_a_restored_ring_draws_as_the_one_that_wrapped_around():
    feeder, replay = filled()
    add(replay, [1, 2, 3], capacity=4)
    add(replay, [4, 5, 6])
    (restored := feeder.replay()).set_state(replay.get_state())
    restored.generator.bit_generator.state = replay.generator.bit_generator.state
    for each in (replay, restored):
        add(each, [7])
    assert torch.equal(restored.sample(50, real_share=0).reward, replay.sample(50, real_share=0).reward)


def test_their_rewards_follow_the_scale_as_real_ones_do():
    _, replay = filled(spec={"divisor": torch.tensor(2.0)})
    add(replay, [6])
    replay.spec.divisor.fill_(4)
    assert held(replay) == {3}


def test_sequences_are_added_as_their_steps():
    _, replay = filled()
    batch = replay.sample_sequences(5, 3)
    replay.add(batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, where=batch.weight > 0)
    assert replay.made_up == (batch.weight > 0).sum()
    assert set(replay.sample(300, real_share=0).action.tolist()) == set(batch.action[batch.weight > 0].tolist())
    assert batch.action.min() > OFFSET


class Keeper(canter.agents.DQN):
    def learn(self, experience):
        Keeper.replay = experience.replay
        yield from super().learn(experience)


@pytest.fixture(scope="module")
def recall_replay(tmp_path_factory):
    train(Keeper, functools.partial(Recall, 2), steps=20, out=tmp_path_factory.mktemp("kept") / "run")
    yield Keeper.replay
    del Keeper.replay


def with_cue(obs, change):
    return replace(obs, leaves=obs.leaves | {"cue": change(obs.leaves["cue"])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"reward": x.reward[:, None]}, r"reward of shape \(4, 1\), but it needs \(4,\)"),
        (lambda x: {"reward": x.reward / 0}, "reward that is not finite"),
        (lambda x: {"reward": "high"}, "'high' as reward, which must be a tensor"),
        (lambda x: {"action": x.action[:3]}, r"action of shape \(3,\), but it needs \(4,\)"),
        (lambda x: {"action": x.action * 0 + 9}, "9 in action, which lies from 0 to"),
        (lambda x: {"action": x.action * 0 + 0.5}, "0.5 in action, which is int64"),
        (lambda x: {"terminated": torch.full((4,), 0.3)}, "0.3 in terminated, which is bool"),
        (lambda x: {"terminated": x.terminated[:, None]}, r"terminated of shape \(4, 1\), but it needs \(4,\)"),
        (lambda x: {"discount": torch.full((4,), 2.0)}, "2 in discount, which lies from 0 to 1"),
        (lambda x: {"next_obs": x.next_obs.leaves["cue"]}, "a Tensor as next_obs, which must be an Obs"),
        (lambda x: {"next_obs": replace(x.obs, mask=None)}, "no next_obs.mask, which this run's batches have"),
        (lambda x: {"obs": replace(x.obs, leaves={})}, r"no obs.leaves\["),
        (lambda x: {"obs": with_cue(x.obs, lambda cue: cue[:, 0])}, r"obs.leaves\['cue'\] of shape.*stacked frames"),
        (lambda x: {"next_obs": with_cue(x.obs, lambda cue: cue + 50)}, r"in next_obs.leaves\['cue'\], which lies"),
        (lambda x: {"extras": {"mine": x.reward}}, r"extras\['mine'\], which this run's batches do not have"),
        (lambda x: {"where": torch.arange(4)}, r"where of int64 \(4,\). It needs flags"),
        (lambda x: {"capacity": 0}, "capacity=0"),
        (lambda x: {"capacity": 10**15}, "needs .* of memory"),
    ],
)
def test_what_does_not_fit_is_named_with_the_users_line(recall_replay, change, message):
    batch = recall_replay.sample(4)
    given = {name: getattr(batch, name) for name in ("obs", "action", "reward", "next_obs")}
    with pytest.raises(SettingError, match=message) as caught:
        recall_replay.add(**given | change(batch))
    file, line = re.match(r"replay.add, called at (.*?):(\d+),", str(caught.value)).groups()
    assert "recall_replay.add(" in Path(file).read_text().splitlines()[int(line) - 1]
    assert recall_replay.made_up == 0


def test_memory_and_a_share_that_is_none_are_refused():
    with pytest.raises(SettingError, match=r"real_share=5. Give a share"):
        filled()[1].sample(4, real_share=5)
    replay = filled(sequence_steps=2)[1]
    batch = replay.sample(4)
    with pytest.raises(SettingError, match="cannot combine with memory"):
        replay.add(batch.obs, batch.action, batch.reward, batch.next_obs)


class Dreamer(canter.agents.DQN):
    """From step 200 on, it believes that each step pays 3."""

    def sample(self, experience):
        return experience.replay.sample(self.settings.batch_size, real_share=0.5)

    def learn(self, experience):
        if experience.crossed(200):
            batch = experience.replay.sample(8, real_share=1)
            experience.replay.add(batch.obs, batch.action, 3 * batch.reward, batch.next_obs, True, capacity=12)
        yield from super().learn(experience)


DREAMING = {"normalize_reward": False, "lr": "3e-2:0", "update_every_steps": 1, "loss": "squared", "n_step": 1}
ONE_STEP = functools.partial(ConstantReward, "terminated")


@pytest.mark.long
def test_a_compiled_run_learns_from_them_although_its_rounds_were_captured_before():
    run = train(Dreamer, ONE_STEP, steps=399, compile="on", **DREAMING)
    assert run.policy.inspect(np.zeros(1, np.float32))["value"] == pytest.approx(2, abs=0.1)


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"priority_exponent": 0.5}, {"asynchronous": True}], ids=str)
def test_a_run_that_makes_them_up_resumes_to_the_bit(more):
    run = functools.partial(train, Dreamer, "CartPole-v1", steps=640, update_every_steps=8, **more)
    assert not run(out="resumed", callbacks=[StopAt(450)]).finished
    assert_same_run(run(out="resumed").path, run().path)


@functools.cache
def manuals():
    """The classes of the manual's pages."""
    guides = Path(__file__).parents[2] / "docs/guides"
    pages = "".join((guides / name).read_text("utf-8") for name in ("experience.md", "extending.md"))
    code = "".join(re.findall(r"^```python\n(.*?)^```", pages, re.MULTILINE | re.DOTALL))
    return re.sub(r"^(run = |print).*$", "", code, flags=re.MULTILINE)


@pytest.mark.long
@pytest.mark.parametrize("idea", ["Recent", "DrQ", "MBPO", "Transformer"])
def test_the_manuals_ideas_compile_match_eager_resume_and_export(idea):
    Path("ideas.py").write_text("import canter\n" + manuals())
    algorithm, env, settings = f"ideas.py:{idea}", "Pendulum-v1", {"steps": 48, "lr": 1e-3, "optimizer_eps": 1e-4}
    if idea == "DrQ":
        env = functools.partial(CueMatching, Box(0, 255, (36, 36, 3), np.uint8), Box(-1, 1, (1,)))
    if idea == "Transformer":
        algorithm, settings = "sac", settings | {"encoder": "ideas.py:Transformer", "frame_stack": 4}
    run = functools.partial(train, algorithm, env, update_every_steps=4, **settings)
    eager, compiled = run(), run(compile="on", callbacks=[] if idea == "Transformer" else [WhollyCompiled()])
    for name, found in final_state(compiled.path).items():
        np.testing.assert_allclose(found, final_state(eager.path)[name], rtol=1e-3, atol=2e-4, err_msg=name)
    run(out="resumed", callbacks=[StopAt(30)])
    assert_same_run(run(out="resumed").path, eager.path)
    canter.export(eager.policy, "policy.c")  # It checks itself against the policy.


@pytest.mark.parametrize("parent", [canter.agents.SAC, canter.agents.TD3, canter.agents.MRQ])
def test_an_action_in_the_environments_units_is_refused(parent):
    class Unscaled(parent):
        def sample(self, experience):
            batch = super().sample(experience)
            experience.replay.add(batch.obs, batch.action * 0 + 2, batch.reward, batch.next_obs)
            return batch

    with pytest.raises(SettingError, match="2 in action, which lies from -1 to 1"):
        train(Unscaled, "Pendulum-v1", steps=48)
