import pytest
import torch
from in_tensors import LikeIsaacLab, LikeManiSkill, LikeMjlab

import canter
from canter.core.errors import EnvError
from canter.runs.log_tables import episode_columns, metric_columns

QUICK = {"steps": 72, "rollout_steps": 6, "hidden": (4,), "epochs": 1, "progress": False}
batches = []


class Watching(canter.agents.PPO):
    def learn(self, experience):
        batches.append(experience.rollout.batch)
        yield from super().learn(experience)


@pytest.mark.parametrize(
    ("simulator", "compile"), [(LikeIsaacLab, "off"), (LikeManiSkill, "off"), (LikeMjlab, "off"), (LikeMjlab, "on")]
)
@pytest.mark.long(but_first=True)
def test_a_time_limit_has_its_true_successor(simulator, compile):
    batches.clear()
    run = canter.train(Watching, simulator, eval_every_steps=72, eval_episodes=1, compile=compile, **QUICK)
    for batch in batches:
        before, after = (obs.leaves["critic"][..., 0, 0] for obs in (batch.obs, batch.next_obs))
        assert torch.equal(after, before + 1)
        assert torch.equal(batch.truncated, after == torch.arange(2, 5))
        assert (batch.discount > 0).all()
    episodes, metrics = episode_columns(run.path / "episodes.csv"), metric_columns(run.path / "metrics.csv")
    assert (len(batches), set(episodes["return"])) == (4, {3, 6, 10})
    assert 3 in metrics["eval_return"]
    assert ("success_rate" in metrics) == (simulator is LikeManiSkill)
    assert [field.leaf.name for field in run.policy.observed] in (["policy"], ["actor"])


def test_an_instance_is_left_open_and_with_its_own_settings():
    canter.train("ppo", simulator := LikeMjlab(), **QUICK)
    assert (simulator.cfg.auto_reset, simulator.is_closed) == (True, False)


def test_a_simulator_that_loses_the_last_observation_is_refused():
    del (simulator := LikeIsaacLab()).cfg.compute_final_obs
    with pytest.raises(EnvError, match="at step 6: an episode ended, and the simulator did not give its last obs"):
        canter.train("ppo", simulator, **QUICK)


def test_a_resume_starts_new_episodes_and_says_so():
    canter.train("ppo", LikeIsaacLab, out="run", eval_every_steps=0, **QUICK)
    with pytest.warns(canter.CanterWarning) as caught:
        canter.train("ppo", LikeIsaacLab, out="run", eval_every_steps=0, **QUICK | {"steps": 90})
    assert any("keeps its state to itself" in str(each.message) for each in caught)
