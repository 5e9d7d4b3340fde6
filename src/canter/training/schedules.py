"""Keeps an agent's scheduled settings at their values for a step."""

from canter.agents.agent import Agent


class Schedules:
    def __init__(self, agent: Agent, budget: int) -> None:
        moving = {name: schedule for name, schedule in agent.schedules.items() if not schedule.constant}
        # Set at every step, and an array is filled ten times as fast as a tensor.
        values = (getattr(agent.settings, name) for name in moving)
        fills = (value.numpy().fill if value.is_cpu else value.fill_ for value in values)
        self.moving, self._budget = list(zip(fills, moving.values(), strict=True)), budget

    def move_to(self, step: int) -> None:
        for fill, schedule in self.moving:
            fill(schedule.at(step, self._budget))
