"""What a run reports of a finished episode."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Episode:
    step: int  # The run's clock when it ended.
    return_: float  # The undiscounted sum of raw rewards, late ones included.
    length: int
    info: dict[str, float] = field(default_factory=dict)  # The entries that `log_info` names, and `is_success`.
    components: dict[str, float] = field(default_factory=dict)  # The sum of each component of its late reward.
    agent_returns: dict[str, float] = field(default_factory=dict)  # With several agents: each one's share.
