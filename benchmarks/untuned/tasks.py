"""The suite's tasks, and which of them are put aside."""

import hashlib
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import borrowed
import deadlines
import markets
import plants
import regimes

from canter.agents.registry import ALGORITHMS
from canter.envs.factory import EnvFactory

RULES_PATH = Path(__file__).with_name("rules.toml")
STEPS = 300_000
AUTO_FACTOR = 4  # "auto" gets this many times one run's steps.
LIMITED = {"max_episode_steps": 1_000}


@dataclass(frozen=True)
class Task:
    name: str
    env: str | type
    actions: str  # "discrete", "continuous" or "mixed". Stated, so that the tables need no other package.
    episodes: int  # Of a score: more where returns are noisy, and fewer where episodes are long.
    rule: type | None = None
    env_kwargs: dict = field(default_factory=dict)
    steps: int = STEPS

    def make(self):
        return EnvFactory(self.env, self.env_kwargs).make(0)

    def is_taken_by(self, algorithm):
        if algorithm == "sac":  # Its marks are for continuous tasks, beside td3's.
            return self.actions == "continuous"
        return algorithm not in ALGORITHMS or ALGORITHMS[algorithm].takes in ("any", self.actions)

    def tuned_rule(self):
        return self.rule(**tomllib.loads(RULES_PATH.read_text()).get(self.name, {}))


GROUPS = {
    "random demand or prices": (
        Task("stock", markets.Stock, "discrete", 200, markets.StockRule),
        Task("tickets", markets.Tickets, "continuous", 400, markets.TicketsRule),
        Task("battery", markets.Battery, "discrete", 100, markets.BatteryRule),
    ),
    "hidden regimes, catastrophes": (
        Task("bearing", regimes.Bearing, "discrete", 300, regimes.BearingRule),
        Task("reservoir", regimes.Reservoir, "continuous", 300, regimes.ReservoirRule),
        Task("trading", regimes.Trading, "discrete", 150, regimes.TradingRule),
    ),
    "a reward only at the end": (
        Task("docking", deadlines.Docking, "continuous", 100, deadlines.DockingRule),
        Task("fermenter", deadlines.Fermenter, "continuous", 50, deadlines.FermenterRule),
        Task("freight", deadlines.Freight, "discrete", 400, deadlines.FreightRule),
    ),
    "a narrow optimum": (
        Task("chlorine", plants.Chlorine, "continuous", 50, plants.ChlorineRule),
        Task("kiln", plants.Kiln, "mixed", 100, plants.KilnRule),
        Task("lathe", plants.Lathe, "mixed", 100, plants.LatheRule),
    ),
    "locomotion and flight": (
        Task("hopper", "Hopper-v5", "continuous", 20),
        Task("swimmer", "Swimmer-v5", "continuous", 10),
        Task("lander", "LunarLander-v3", "discrete", 50),
    ),
    "memory": (
        Task("repeat-previous", "popgym:popgym-RepeatPreviousEasy-v0", "discrete", 100, borrowed.RepeatPreviousRule),
        Task("blind-cartpole", "popgym:popgym-PositionOnlyCartPoleEasy-v0", "discrete", 100),
        Task("blind-pendulum", "popgym:popgym-PositionOnlyPendulumEasy-v0", "continuous", 100),
    ),
    "sparse goals": (
        Task("door-key", "MiniGrid-DoorKey-5x5-v0", "discrete", 50),
        Task("frozen-lake", "FrozenLake8x8-v1", "discrete", 400),
        Task("mountain-car", "MountainCarContinuous-v0", "continuous", 20, borrowed.MountainCarRule),
    ),
    "small images": (
        Task("breakout", "MinAtar/Breakout-v1", "discrete", 100, env_kwargs=LIMITED),
        Task("asterix", "MinAtar/Asterix-v1", "discrete", 100, env_kwargs=LIMITED),
        Task("seaquest", "MinAtar/Seaquest-v1", "discrete", 100, env_kwargs=LIMITED),
    ),
}
SUITE = [task for group in GROUPS.values() for task in group]
# One of each group, so that both parts are varied, and by a hash, so that nobody chooses it.
ASIDE = [min(group, key=lambda task: hashlib.sha256(task.name.encode()).digest()) for group in GROUPS.values()]
DEVELOPMENT = [task for task in SUITE if task not in ASIDE]
# These show the bias of a greedy continuous action, and are in none of the suite's averages.
BOUNDS = [
    Task("offset", plants.Offset, "continuous", 100, plants.OffsetRule, steps=20_000),
    Task("mixed-offset", plants.MixedOffset, "mixed", 100, plants.MixedOffsetRule, steps=20_000),
]
PARTS = {"development": DEVELOPMENT, "aside": ASIDE, "bounds": BOUNDS}
TASKS = {task.name: task for task in SUITE + BOUNDS}
