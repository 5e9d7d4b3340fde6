"""A compiled run skips its checks only while none of the user's code can have replaced a tensor."""

import pytest
import quick
import torch

import canter


def force_action_one(agent):
    agent.actor.head.bias.data = torch.tensor([-50.0, 50.0])


class Forcing(canter.agents.PPO):
    def learn(self, experience):
        yield from super().learn(experience)
        if experience.step == 64:
            force_action_one(self)


@pytest.mark.parametrize(
    "how", [{"algorithm": Forcing}, {"callbacks": [quick.At(64, lambda training: force_action_one(training.agent))]}]
)
def test_a_replaced_weight_is_acted_and_learned_with_at_once(how):
    run = quick.train(compile="on", **how)
    assert run.episodes.query("step > 100")["length"].max() < 12  # Always pushing right.
    assert run.metrics["entropy"].iloc[-1] < 1e-6
