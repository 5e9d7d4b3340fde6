import pytest
import torch
from in_tensors import Corridor

import canter
from canter.accel.cpu.sequence import CallSequence
from canter.core.errors import EnvError


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    settings = {"memory": "gru", "memory_size": 4, "frame_stack": 2, "hidden": (8,), "lr": 0.01, "rollout_steps": 16}
    return canter.train(
        "ppo", Corridor, steps=256, out=tmp_path_factory.mktemp("run"), progress=False, **settings
    ).policy


@pytest.mark.filterwarnings("ignore:An episode had not ended")
@pytest.mark.parametrize("max_steps", [3, 100])
def test_whole_episodes_in_one_call_are_those_played_step_by_step(policy, max_steps, monkeypatch):
    calls, run = [], CallSequence.run
    monkeypatch.setattr(CallSequence, "run", lambda *arguments: calls.append(1) or run(*arguments))
    stepwise = canter.evaluate(policy, Corridor, episodes=12, max_steps=max_steps, table=True)
    assert not calls
    whole = canter.evaluate(policy, Corridor, episodes=12, max_steps=max_steps)
    assert len(calls) == 12
    assert whole.returns == pytest.approx(stepwise.returns, abs=1e-6)
    assert (whole.lengths.tolist(), whole.capped) == (stepwise.lengths.tolist(), stepwise.capped)
    assert whole.success_rate == stepwise.success_rate


def test_a_fault_in_such_an_episode_is_named(policy):
    with pytest.raises(EnvError, match=r"Evaluation episode 0: .*at step 1: the reward is NaN"):
        canter.evaluate(policy, Corridor(prize=torch.nan), episodes=1)
