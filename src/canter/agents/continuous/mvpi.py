"""Mean-variance policy iteration (Zhang, Liu and Whiteson 2021): TD3, on rewards that are charged for their variance.

The charge is `risk_aversion`, a setting of every agent, so there is nothing else to write.
"""

from canter.agents.continuous.td3 import TD3


class MVPI(TD3):
    """Risk-averse TD3, for bounded continuous actions."""

    class Settings(TD3.Settings):
        risk_aversion: float = 1.0

    settings: Settings
