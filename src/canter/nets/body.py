"""The part of a network that turns any observation into features."""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import SettingError
from canter.core.records import Obs
from canter.core.settings import Code
from canter.core.spaces import Leaf, sets_of
from canter.nets.encoders import DefaultEncoder, Vision
from canter.nets.inputs import ObsInputs
from canter.nets.layers import Activation, Linear, evaluating, mlp, orthogonal
from canter.nets.memory import CELLS, MemoryKind, history_of
from canter.nets.set_encoder import SetEncoder, SetOptions

# While an agent acts: what each body has been given, with the body's key.
shown_to_bodies: ContextVar[list[tuple[str, Obs]] | None] = ContextVar("shown_to_bodies", default=None)


class Body(nn.Module):
    """Normalisation, an encoder, memory if asked for, then hidden layers. `Obs` [...] -> [..., features].

    A body with memory finds its state in `obs.carry[key]`. A copy of it, such as a target, has the same key,
    and so starts from the states that the original stored (Kapturowski et al. 2019).
    """

    encoder: nn.Module  # Yours or Canter's, from the leaves to one vector.
    hidden: nn.Sequential  # The layers after it, with their activations.
    features: int  # The width of its output.

    def __init__(
        self,
        leaves: Sequence[Leaf],
        *,
        hidden: Sequence[int],
        activation: Activation,
        linear: Linear = nn.Linear,
        layer_norm: bool = False,
        encoder: Code | None = None,
        vision: Vision = "auto",
        frames: int = 1,
        normalize: bool = False,
        clip: bool = False,
        memory: MemoryKind | None = None,
        memory_size: int = 64,
        remembers_raw: bool = False,
        key: str = "state",
        critic: bool = False,
        sets: SetOptions = SetOptions(),  # noqa: B008
        points_to: str = "",
    ) -> None:
        super().__init__()
        self.key, self.critic, self.first_leaf = key, critic, leaves[0]
        self.remembers_raw = remembers_raw
        self.inputs = ObsInputs(leaves, frames, normalize, clip)
        images = [leaf.name for leaf in leaves if leaf.kind == "image"]
        self.has_custom_encoder = encoder is not None
        if isinstance(encoder, nn.Module):
            raise SettingError(
                f"encoder takes a class, which each network builds anew: pass {type(encoder).__name__} itself."
            )
        shapes = dict(self.inputs.shapes)
        self.points_to, self.pointed_set = points_to, sets_of(leaves).get(points_to)
        own = functools.partial(
            SetEncoder, shapes=dict(shapes), frames=frames, options=sets, vision=vision, layer_norm=layer_norm
        )
        if encoder:
            self.encoder = encoder(shapes)
        else:
            self.encoder = (
                own(leaves) if SetEncoder.is_needed(leaves) else DefaultEncoder(shapes, images, vision, layer_norm)
            )
        width, entities = self._try_encoder()
        # An encoder that gives no entities leaves them to one of Canter's.
        self.entity_encoder = (
            own([x for x in leaves if x.kind != "image"]) if points_to and points_to not in entities else None
        )
        if self.entity_encoder is not None:
            entities = self.entity_encoder(self.inputs.blank(2))[1]
        self.entity_features: int = entities[points_to].shape[-1] if points_to else 0
        for layer in self.encoder.modules():  # A frozen layer's batch statistics must not move either.
            if (weights := list(layer.parameters())) and not any(weight.requires_grad for weight in weights):
                layer.eval()
        self.embed = mlp([width, memory_size] if memory else [], activation, layer_norm=layer_norm)
        self.cell = CELLS[memory](memory_size, memory_size) if memory else None
        width = 2 * memory_size if memory else width
        self.hidden = mlp([width, *hidden], activation, linear, layer_norm)
        self.features = hidden[-1] if hidden else width

    def forward(self, obs: Obs) -> Tensor:
        return self._run(obs, with_entities=False)[0]

    def with_entities(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """The features, and those of each entity that the action points to, [..., N, entity_features]."""
        features, entities = self._run(obs, with_entities=True)
        return features, entities

    def _run(self, obs: Obs, with_entities: bool) -> list[Tensor]:
        if (shown := shown_to_bodies.get()) is not None:
            shown.append((self.key, obs))
        features, *entities = (
            self._encode(obs.leaves, with_entities)
            if self.cell is None
            else self._encode_with_memory(obs, with_entities)
        )
        return [self.hidden(features), *entities]

    def next_state(self, obs: Obs) -> Tensor:
        """The recurrent state to carry to the next observation."""
        assert self.cell is not None
        return self.cell(self._encode(obs.leaves)[0], obs.carry[self.key])  # type: ignore[no-any-return]

    def init_orthogonal(self) -> "Body":
        """Re-initialises the layers that are Canter's own."""
        for part in (self.embed, self.hidden) if self.has_custom_encoder else (self.encoder, self.embed, self.hidden):
            orthogonal(part)
        return self

    def _encode(self, leaves: dict[str, Tensor], with_entities: bool = False) -> list[Tensor]:
        """Encoders take one batch axis, so the leading axes are flattened for the call."""
        axes = leaves[self.first_leaf.name].dim() - len(self.first_leaf.shape) - 1
        leading = leaves[self.first_leaf.name].shape[:axes]
        inputs = self.inputs({name: leaves[name].flatten(0, axes - 1) for name in self.inputs.names})
        of_own = self.entity_encoder(inputs)[1] if with_entities and self.entity_encoder is not None else {}
        features, entities = _features_and_entities(self.encoder(inputs))
        encoded = [self.embed(features), *([(entities | of_own)[self.points_to]] if with_entities else [])]
        return encoded if axes == 1 else [each.unflatten(0, leading) for each in encoded]

    def _encode_with_memory(self, obs: Obs, with_entities: bool) -> list[Tensor]:
        """The encoded observation joined to the cell's output, so that what needs no memory is learned as fast."""
        assert self.cell is not None
        if (history := obs.history if self.remembers_raw else history_of(obs)) is not None:
            present, *entities = self._encode(history.leaves, with_entities)
            state = self.cell.unroll(present, history, self.key)
        elif self.key in obs.carry:
            present, *entities = self._encode(obs.leaves, with_entities)
            state = self.cell(present, obs.carry[self.key])
        else:
            raise SettingError(
                "A network with memory was given an Obs without its state. Make that Obs with "
                "dataclasses.replace(obs, leaves=...), which keeps it."
            )
        encoded = [torch.cat([present, state[..., : self.cell.size]], -1), *entities]
        return encoded if history is None or obs.position is None else [_at(each, obs.position) for each in encoded]

    def _try_encoder(self) -> tuple[int, dict[str, Tensor]]:
        """The width of its features, and its entities."""
        if not isinstance(self.encoder, nn.Module):
            raise SettingError(f"encoder(shapes) must give a torch.nn.Module, not {type(self.encoder).__name__}.")
        with evaluating(self.encoder):
            output, entities = _features_and_entities(self.encoder(self.inputs.blank(2)))
        if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != 2:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise SettingError(
                f"The encoder must map a dict of [B, *shape] tensors to [B, F], but for B = 2 it gave {found}. "
                "Flatten its output with .flatten(1)."
            )
        if self.pointed_set and self.points_to in entities:
            shape, rows = getattr(entities[self.points_to], "shape", ()), (2, self.pointed_set.capacity)
            if len(shape) != 3 or shape[:2] != rows:
                raise SettingError(
                    f"For B = 2, the encoder's entities of {self.points_to!r} have the shape {tuple(shape)}. "
                    f"Give a row for each: ({rows[0]}, {rows[1]}, E)."
                )
        return output.shape[1], entities


def _features_and_entities(output: Any) -> tuple[Any, dict[str, Tensor]]:
    """An encoder gives features, and may give each set's entities by name after them."""
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], dict)
    return output if is_pair else (output, {})


def _at(history: Tensor, position: Tensor) -> Tensor:
    """[S, B, ...] at positions [T, B] or [B]."""
    flat = history.flatten(2)
    places = position.view(-1, flat.shape[1], 1).expand(-1, -1, flat.shape[-1])
    return flat.gather(0, places).view(*position.shape, *history.shape[2:])
