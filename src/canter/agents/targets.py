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
    """For agents whose targets are hard, unless `tau` is given."""

    target_every_steps: Count = 1_000  # Steps between two copies of the network into the target.
    tau: Tau | None = None  # Soft targets instead: the share of the network mixed in after each update.

    def inapplicable(self) -> dict[str, str]:
        idle = ("target_every_steps",) if self.tau else ()
        return super().inapplicable() | dict.fromkeys(idle, "tau makes the target soft; give one of the two")


class SoftTargetSettings(AgentSettings):
    """For agents whose targets are soft, unless `target_every_steps` is given."""

    tau: Tau = 0.005  # The share of each network mixed into its target after each update.
    target_every_steps: Count | None = None  # Hard targets instead: steps between two whole copies.

    def inapplicable(self) -> dict[str, str]:
        idle = ("tau",) if self.target_every_steps else ()
        reason = "target_every_steps makes the targets hard; give one of the two"
        return super().inapplicable() | dict.fromkeys(idle, reason)


TargetSettings = HardTargetSettings | SoftTargetSettings


def copy_targets(settings: TargetSettings, experience: Experience, *targets: Target) -> None:
    """Call it as a round of learning begins."""
    _, period = _share_or_period(settings)
    if period is not None and experience.crossed(period):
        for target in targets:
            target.follow()


def mix_targets(settings: TargetSettings, *targets: Target) -> None:
    """Call it as an update ends. It is tensor-only."""
    tau, _ = _share_or_period(settings)
    if tau is not None:
        for target in targets:
            target.follow(tau)


def _share_or_period(settings: TargetSettings) -> tuple[float | None, int | None]:
    is_soft = settings.tau is not None if isinstance(settings, HardTargetSettings) else not settings.target_every_steps
    return (settings.tau, None) if is_soft else (None, settings.target_every_steps)
