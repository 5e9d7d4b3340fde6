"""MR.Q (Fujimoto et al. 2025): TD3 on the features of a latent model, which neither plans nor imagines.

It departs from the authors' agent in two ways: the reward of a terminating step counts toward the n-step return, and a
greedy choice has no noise. Without a preset `saturation_weight` is larger too: with the paper's 1e-5, the actor can
stick at a bound.
"""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from canter.agents.agent import Agent
from canter.agents.noise import NoiseSettings
from canter.agents.overrides import PerSample, Scalar
from canter.agents.settings import NStep, Rate, ReplaySettings, SmallCount
from canter.core.errors import SettingError
from canter.core.marks import tensor_only
from canter.core.random import Random
from canter.core.ranks import mean_over_ranks
from canter.core.records import Batch, Decision, Metrics, Obs
from canter.core.schedule import Schedule
from canter.core.settings import Count, CountOrZero, NonNegative, Positive, Share, Within
from canter.core.spaces import Spaces
from canter.experience.experience import Experience
from canter.maths.augmentation import random_shift
from canter.maths.cloning import cloning_loss
from canter.maths.losses import huber, td_error
from canter.maths.returns import cross_entropy
from canter.maths.two_hot import two_hot
from canter.nets.actions import ActionInput
from canter.nets.latent import RelaxedActor, StateActionModel, latent_critics
from canter.nets.layers import Activation
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target

_LEAST_SIDE = 36  # In a smaller image a pixel is mostly a cell of a board, whose place matters.


class MRQ(Agent):
    """One set of settings for vectors and pixels, and for discrete and bounded continuous actions."""

    squashes_actions = True

    class Settings(ReplaySettings, NoiseSettings):
        hidden: tuple[int, ...] = (512, 512)  # The hidden widths of each network. The last is the latent state's.
        activation: Activation = "elu"  # What follows each hidden layer, but for the actor's, which have a ReLU.
        normalize_obs: bool = False
        normalize_reward: bool = False
        warmup_steps: CountOrZero = 10_000
        n_step: NStep = 3
        priority_exponent: Share = 0.4
        priority_offset: Positive = 1e-8  # Added to each error, which counts as at least 1.
        importance_exponent: Annotated[Schedule, Within(0, 1)] = Schedule(0)
        model_lr: Rate = Schedule(1e-4)  # The model's learning rate.
        weight_decay: NonNegative = 1e-4  # Each step shrinks the weights by this share of its rate.
        critic_grad_norm: Positive = 20.0  # The critics' gradients are shortened to this length.
        target_every_updates: Count = 250  # Updates between two copies of all networks into their targets.
        model_updates: CountOrZero = 250  # Updates of the model after each copy into the targets.
        model_steps: SmallCount = 5  # How far the model is rolled out in its loss.
        reward_weight: NonNegative = 0.1  # The weight of the predicted reward in the model's loss.
        ending_weight: NonNegative = 0.1  # The weight of the predicted termination in the model's loss.
        saturation_weight: NonNegative = 0.1  # The penalty on the actor's squared outputs, with continuous actions.
        logit_weight: NonNegative = 1e-5  # The penalty on the actor's squared logits, if all actions are discrete.
        noise_std: Rate = Schedule(0.2)  # The exploration noise's deviation, with bounds at -1 and 1.
        smoothing_std: NonNegative = 0.2  # The noise on the target's action.
        smoothing_clip: NonNegative = 0.3  # The largest size of the noise on the target's action.
        shift_pixels: CountOrZero = 4  # A batch's images, if at least 36 wide, are moved at random by up to this.

        def __post_init__(self) -> None:
            super().__post_init__()
            if not self.hidden:
                raise SettingError("mrq's latent state is as wide as its last hidden layer: give hidden a width.")

        def inapplicable(self) -> dict[str, str]:
            reasons = {"layer_norm": "its layers are always normalised"}
            return super().inapplicable() | reasons | {"normalize_reward": "it divides values by the mean reward"}

    reward_size: Tensor  # The unit of the critics' values.
    reward_size_target: Tensor  # That of the target critics' values.
    has_terminated: Tensor

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__(spaces, settings)
        hidden = settings.hidden
        self.model = StateActionModel(self.make_body(hidden=()), spaces, hidden, settings.activation)
        self.actor = RelaxedActor(spaces, hidden, self.make_head(hidden[-1], spaces.policy_outputs))
        self.critics, self.action_input = latent_critics(hidden, settings.activation), ActionInput(spaces)
        self.model_target, self.actor_target, self.critics_target = map(Target, (self.model, self.actor, self.critics))
        self.model_optimizer = self.make_optimizer(self.model.parameters(), self.settings.model_lr)
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), self.settings.lr)
        self.critic_optimizer = self.make_optimizer(self.critics.parameters(), self.settings.lr)
        self.critic_optimizer.max_grad_norm = settings.critic_grad_norm
        for name, start in {"reward_size": 1.0, "reward_size_target": 1.0, "has_terminated": False}.items():
            self.register_buffer(name, torch.tensor(start))

    def act(self, obs: Obs, random: Random, greedy: bool) -> Decision:
        outputs = self.actor(*self.model(obs))
        if greedy:
            return Decision(self.actor.policy(outputs, obs.mask).mode())
        widths = self.spaces.numbers, outputs.shape[-1] - self.spaces.numbers  # Only the first draw may be pink.
        draws = [random.normal((*outputs.shape[:-1], width)) for width in widths if width]
        noise = self.settings.noise_std * torch.cat(draws[::-1], -1)
        return Decision(self.actor.noisy(outputs, noise, obs.mask, random))

    def learn(self, experience: Experience) -> Iterator[Metrics]:
        settings, replay = self.settings, experience.replay
        for _ in range(settings.updates_per_round):
            batch, metrics = self.sample(experience), {}
            if experience.updates % settings.target_every_updates == 0:
                for target in (self.model_target, self.actor_target, self.critics_target):
                    target.follow()
                self.reward_size_target.copy_(self.reward_size)
                self.reward_size.copy_(mean_over_ranks(replay.rewards().abs().mean()).clamp(min=1e-8))
                for _ in range(settings.model_updates):  # All in a row, or the critics' inputs would drift.
                    sequences = replay.sample_sequences(settings.batch_size, settings.model_steps)
                    metrics = self.update_model(sequences, experience.random)
            yield metrics | self.update(batch, experience.random)

    def model_loss(self, batch: Batch, random: Random) -> Scalar:
        """On sequences [T, B], along which each predicted state is fed back with its gradient."""
        with torch.no_grad():
            next_state, next_keys = self.model_target(self.shifted(batch.next_obs, random))
        (state, keys), predictions = self.model(self.shifted(batch.obs.at(0), random)), []
        for time, action in enumerate(self.action_input(batch.action)):
            predictions.append(self.model.predict(self.model.features(state, keys, action)))
            state, keys = predictions[-1][0], None if next_keys is None else next_keys[time]
        state, logits, ending = map(torch.stack, zip(*predictions, strict=True))
        reward_loss, _ = cross_entropy(logits, two_hot(batch.reward, self.model.bins))
        ending_loss = self.has_terminated * (ending - batch.terminated.float()).square()
        loss = (state - next_state).square().mean(-1) + self.settings.reward_weight * reward_loss
        return batch.mean(loss + self.settings.ending_weight * ending_loss) * (batch.weight > 0).float().sum(0).mean()

    def target(self, batch: Batch, random: Random) -> PerSample:
        """TD3's, in the critics' unit. Their targets were trained in the one before."""
        model, actor, clip = self.model_target.network, self.actor_target.network, self.settings.smoothing_clip
        state, keys = model(self.shifted(batch.next_obs, random))
        outputs = actor(state, keys)
        noise = (self.settings.smoothing_std * random.normal(outputs.shape)).clamp(-clip, clip)
        action = self.action_input(actor.noisy(outputs, noise, batch.next_obs.mask, random))
        next_value: Tensor = self.critics_target(model.features(state, keys, action))[..., 0].amin(0)
        return (batch.reward + batch.discount * self.reward_size_target * next_value) / self.reward_size

    def critic_loss(self, batch: Batch, error: Tensor) -> Scalar:
        """Huber's loss of `error` [K, ...], the target less each critic's value."""
        return batch.mean(huber(error).mean(0))

    def actor_loss(self, batch: Batch) -> Scalar:
        """Minus the critics' mean value, plus the penalty on the actor's raw outputs.

        `batch.extras` has those `outputs`, and the model's `features` of the action that they choose.
        """
        q = self.critics(batch.extras["features"])[..., 0].mean(0)
        weight = self.settings.saturation_weight if self.spaces.numbers else self.settings.logit_weight
        return batch.mean(weight * batch.extras["outputs"].square().mean(-1) - q)

    @tensor_only
    def update_model(self, batch: Batch, random: Random) -> Metrics:
        """One step of the model, on sequences."""
        self.has_terminated.copy_(self.has_terminated | (batch.mean(batch.terminated.float()) > 0))
        loss = self.model_loss(batch, random)
        self.descend(self.model_optimizer, loss, self.settings.model_lr)
        return {"model_loss": loss}

    @tensor_only
    def update(self, batch: Batch, random: Random) -> Metrics:
        """The critics' step, and then the actor's. The model stays as it is."""
        with torch.no_grad():
            target, (state, keys) = self.target(batch, random), self.model(self.shifted(batch.obs, random))
            features = self.model.features(state, keys, self.action_input(batch.action))
        error = td_error(self.critics(features)[..., 0], target)  # [K, B]
        critic_loss = self.critic_loss(batch, error)
        self.descend(self.critic_optimizer, critic_loss, self.settings.lr)
        outputs = self.actor(state, keys)
        features = self.model.features(state, keys, self.actor.relaxed(outputs, batch.obs.mask, random))
        actor_loss = self.actor_loss(batch.with_extras(outputs=outputs, features=features))
        self.descend(self.actor_optimizer, actor_loss, self.settings.lr)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "priority": error.abs().amax(0).clamp(min=1)}

    def descend(self, optimizer: Optimizer, loss: Tensor, lr: Tensor) -> None:
        """A step with decoupled weight decay."""
        optimizer.step(loss)
        with torch.no_grad():
            for weight in optimizer.weights:
                weight.sub_(lr * self.settings.weight_decay * weight)

    def shifted(self, obs: Obs, random: Random) -> Obs:
        return random_shift(obs, self.spaces, random, self.settings.shift_pixels, _LEAST_SIDE)

    def idle_settings(self) -> dict[str, str]:
        if self.spaces.numbers:
            return {"logit_weight": "some actions are continuous, so saturation_weight takes its place"}
        return {"saturation_weight": "no action is continuous, so logit_weight takes its place"}

    def imitation_loss(self, obs: Obs, action: Tensor, noise: float, random: Random) -> Tensor:
        return cloning_loss(self.actor.policy(self.actor(*self.model(obs)), obs.mask), action, noise)

    def value(self, obs: Obs) -> Tensor:
        state, keys = self.model(obs)
        action = self.action_input(self.actor.policy(self.actor(state, keys), obs.mask).mode())
        q: Tensor = self.critics(self.model.features(state, keys, action))[..., 0]
        return self.reward_size * q.amin(0)
