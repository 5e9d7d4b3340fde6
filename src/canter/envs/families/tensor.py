"""The ids of the environments that Canter has in tensors. Each is `tensor/` before its original's."""

from gymnasium.envs.registration import EnvSpec

_CLASSES = {
    "CartPole-v1": "classic:CartPole",
    "Pendulum-v1": "classic:Pendulum",
    "MountainCar-v0": "classic:MountainCar",
    "MountainCarContinuous-v0": "classic:MountainCarContinuous",
    "Acrobot-v1": "classic:Acrobot",
    "Breakout-v1": "breakout:Breakout",
}


class TensorSpec(EnvSpec):
    @property
    def original(self) -> tuple[str, str]:
        """The id and the family whose presets it takes."""
        name = self.id.removeprefix("tensor/")
        return (f"MinAtar/{name}", "minatar") if name.startswith("Breakout") else (name, "classic")


def specs() -> dict[str, EnvSpec]:
    found = (TensorSpec(f"tensor/{name}", f"canter.envs.tensors.{place}") for name, place in _CLASSES.items())
    return {spec.id: spec for spec in found}
