"""MinAtar's Breakout (Young and Tian 2019), in tensors."""

from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.core.arrays import Array
from canter.core.random import Random
from canter.envs.families import require_probabilities
from canter.envs.families.minatar import picture_of
from canter.envs.tensors.env import TensorEnv

SIDE, LAST = 10, 9


class Board(NamedTuple):
    """Cells are numbered row by row, from the top left."""

    paddle: Tensor  # Its column.
    move: Tensor  # The last action that was carried out: none, left or right.
    ball: Tensor
    trail: Tensor  # Where the ball was before.
    across: Tensor  # The ball's direction: -1 or 1.
    down: Tensor
    bricks: Tensor  # [N, cells]
    in_wall: Tensor  # The ball met a brick at the last step too, and then passes through.


class Breakout(TensorEnv):
    observation_space = spaces.Box(0, 1, (SIDE, SIDE, 4), np.bool_)
    action_space = spaces.Discrete(3)
    render_fps = 15

    def __init__(self, sticky_action_prob: float = 0.1, max_episode_steps: int | None = None) -> None:
        require_probabilities(sticky_action_prob=sticky_action_prob)
        self.stickiness, self.max_episode_steps = sticky_action_prob, max_episode_steps
        self.cells = torch.arange(SIDE * SIDE)
        self.wall = (self.cells >= SIDE) & (self.cells < 4 * SIDE)

    def reset(self, count: int, random: Random) -> Board:
        from_right = (random.uniform((count,)) < 0.5).long()
        ball, zeros = 3 * SIDE + LAST * from_right, torch.zeros_like(from_right)
        return Board(
            zeros + 4, zeros, ball, ball, 1 - 2 * from_right, zeros + 1, self.wall.expand(count, -1), zeros > 0
        )

    def step(self, state: Board, action: Tensor, random: Random) -> tuple[Board, Tensor, Tensor]:
        move = torch.where(random.uniform(action.shape) < self.stickiness, state.move, action)
        paddle = (state.paddle - (move == 1).long() + (move == 2).long()).clamp(0, LAST)
        row, column = state.ball // SIDE, state.ball % SIDE
        new_row, new_column = (row + state.down).clamp(0, LAST), (column + state.across).clamp(0, LAST)
        at_side, at_top = new_column == column, row + state.down < 0

        target = self.cells == (SIDE * new_row + new_column)[:, None]
        at_brick = (state.bricks & target).any(1)
        breaks, at_bottom = at_brick & ~state.in_wall, new_row == LAST
        is_cleared = at_bottom & ~state.bricks.any(1)
        bricks = (state.bricks & ~(target & breaks[:, None])) | (self.wall & is_cleared[:, None])

        on_top = at_bottom & (column == paddle)
        on_edge = at_bottom & ~on_top & (new_column == paddle)  # Which sends it back the way that it came.
        bounces = breaks | on_top | on_edge
        ball = SIDE * torch.where(bounces, row, new_row) + new_column
        across = torch.where(at_side ^ on_edge, -state.across, state.across)
        down = torch.where(at_top | bounces, -state.down, state.down)
        return Board(paddle, move, ball, state.ball, across, down, bricks, at_brick), breaks, at_bottom & ~bounces

    def observe(self, state: Board) -> Tensor:
        spots = (self.cells == cell[:, None] for cell in (LAST * SIDE + state.paddle, state.ball, state.trail))
        return torch.stack([*spots, state.bricks], -1).view(-1, SIDE, SIDE, 4)

    def render(self, state: Board) -> Array:
        return picture_of(self.observe(state)[0].numpy(force=True))
