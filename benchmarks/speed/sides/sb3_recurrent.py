"""sb3-contrib's RecurrentPPO, with the networks of Canter's `memory="lstm"` and gradients that reach as far back."""

from typing import Any

import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn


class Embedding(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any, features_dim: int) -> None:
        super().__init__(observation_space, features_dim)
        self.layer = nn.Linear(observation_space.shape[0], features_dim)

    def forward(self, obs: Tensor) -> Tensor:
        return self.layer(obs).tanh()


class PresentBesideMemory(RecurrentActorCriticPolicy):
    """The hidden layers read the LSTM's input as well as its output."""

    def _build_mlp_extractor(self) -> None:
        self.lstm_output_dim += self.features_dim
        super()._build_mlp_extractor()

    @staticmethod
    def _process_sequence(features: Tensor, *others: Any) -> tuple[Tensor, Any]:
        output, states = RecurrentActorCriticPolicy._process_sequence(features, *others)
        return torch.cat([features, output], -1), states


def recurrent_ppo(settings: dict[str, Any], arguments: dict[str, Any]) -> RecurrentPPO:
    policy = {
        "net_arch": settings["hidden"],
        "lstm_hidden_size": settings["memory_size"],
        "features_extractor_class": Embedding,
        "features_extractor_kwargs": {"features_dim": settings["memory_size"]},
        "share_features_extractor": False,
    }
    model = RecurrentPPO(PresentBesideMemory, policy_kwargs=policy, **arguments)
    get_samples = model.rollout_buffer._get_samples

    def get_short_sequences(indices: Any, starts: Any) -> Any:
        """Left alone, it unrolls up to a whole rollout, and pads the other sequences to that length."""
        starts[:: settings["sequence_steps"]] = 1
        return get_samples(indices, starts)

    model.rollout_buffer._get_samples = get_short_sequences
    return model
