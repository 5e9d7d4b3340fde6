"""How target networks follow: hard, as whole copies on the clock, or soft, by a share after each update.

An agent calls both `copy_targets` and `mix_targets`, and its settings leave one of them with nothing to do.
"""

from typing import Annotated

from canter.agents.agent import Agent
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


def copy_targets(agent: Agent, experience: Experience) -> None:
    """Call it as a round of learning begins."""
    _, period = _schedule(agent.settings)
    if period and experience.crossed(period):
        _follow(agent, 1.0)


def mix_targets(agent: Agent) -> None:
    """Call it as an update ends. It is tensor-only."""
    tau, _ = _schedule(agent.settings)
    if tau is not None:
        _follow(agent, tau)


def _schedule(settings: AgentSettings) -> tuple[float | None, int | None]:
    """The share and the period, of which one is None."""
    assert isinstance(settings, HardTargetSettings | SoftTargetSettings)
    is_soft = settings.tau is not None if isinstance(settings, HardTargetSettings) else not settings.target_every_steps
    return (settings.tau, None) if is_soft else (None, settings.target_every_steps)


def _follow(agent: Agent, tau: float) -> None:
    for child in agent.children():
        if isinstance(child, Target):
            child.follow(tau)
