"""An algorithm from scratch: REINFORCE (Williams 1992), with the rollout's mean return as its baseline.

canter train examples/reinforce.py:Reinforce CartPole-v1
"""

import canter
from canter.maths.returns import discounted_sum
from canter.nets.heads import PolicyNetwork


class Reinforce(canter.Agent):
    class Settings(canter.RolloutSettings):
        num_envs: int = 4
        rollout_steps: int = 256
        lr: canter.Schedule = canter.Schedule("1e-2:0")
        entropy_weight: float = 0.01  # The weight of the entropy bonus.

    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        body = self.make_body()
        self.actor = PolicyNetwork(body, self.make_head(body.features, spaces.policy_outputs), spaces)
        self.optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)

    def act(self, obs, random, greedy):
        policy = self.actor(obs)
        return canter.Decision(policy.mode() if greedy else policy.sample(random))

    def learn(self, experience):
        batch = experience.rollout.batch
        return_ = discounted_sum(batch.reward, batch.discount * batch.continues)
        yield self.update(experience.rollout.as_one_batch(return_=return_))

    @canter.tensor_only
    def update(self, batch):
        policy, return_ = self.actor(batch.obs), batch.extras["return_"]
        entropy = batch.mean(policy.entropy())
        loss = -batch.mean(policy.log_prob(batch.action) * (return_ - batch.mean(return_)))
        self.optimizer.step(loss - self.settings.entropy_weight * entropy)
        return {"loss": loss, "entropy": entropy}
