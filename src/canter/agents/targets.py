"""How target networks follow: hard, as whole copies on the clock, or soft, by a share after each update.

An agent calls both `copy_targets` and `mix_targets`, and its settings leave one of them with nothing to do.
"""

from typing import Annotated

from canter.agents.settings import AgentSettings
from canter.core.settings import Count, Within
from canter.experience.experience import Experience
from canter.nets.target import Target

Tau = Annotated[float, Within(0, 1, open_low=True)]


class HardTargetSettings(AgentSettings):
    """A parent for `Settings`, with `target_every_steps` and `tau`. Targets are hard, unless `tau` is given."""

    target_every_steps: Count = 1_000  # Steps between two copies of the network into the target.
    tau: Tau | None = None  # Soft targets instead: the share of the network mixed in after each update.

    @property
    def has_soft_targets(self) -> bool:
        return self.tau is not None

    def inapplicable(self) -> dict[str, str]:
        idle = ("target_every_steps",) if self.has_soft_targets else ()
        return super().inapplicable() | dict.fromkeys(idle, "tau makes the target soft; give one of the two")


class SoftTargetSettings(AgentSettings):
    """The same for targets that are soft, unless `target_every_steps` is given."""

    tau: Tau = 0.005  # The share of each network mixed into its target after each update.
    target_every_steps: Count | None = None  # Hard targets instead: steps between two whole copies.

    @property
    def has_soft_targets(self) -> bool:
        return self.target_every_steps is None

    def inapplicable(self) -> dict[str, str]:
        idle = () if self.has_soft_targets else ("tau",)
        reason = "target_every_steps makes the targets hard; give one of the two"
        return super().inapplicable() | dict.fromkeys(idle, reason)


_HardOrSoft = HardTargetSettings | SoftTargetSettings


def copy_targets(settings: _HardOrSoft, experience: Experience, *targets: Target) -> None:
    """Updates hard targets, if their period has passed. Call it as a round of learning begins."""
    period = None if settings.has_soft_targets else settings.target_every_steps
    if period is not None and experience.crossed(period):
        for target in targets:
            target.follow()


def mix_targets(settings: _HardOrSoft, *targets: Target) -> None:
    """Updates soft targets. Call it as an update ends. It is tensor-only."""
    tau = settings.tau if settings.has_soft_targets else None
    if tau is not None:
        for target in targets:
            target.follow(tau)
