"""Replay of transitions, sequences or whole episodes, over one step or several."""

import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.arrays import Array
from canter.core.capturing import holds, is_capturing, note_input, spoil_capture
from canter.core.errors import SettingError
from canter.core.nests import leaves_of, with_leaves
from canter.core.records import Batch, Lender, Obs
from canter.experience.batches import (
    CHANNELS,
    BatchBuffer,
    BatchSpec,
    SequenceBuffer,
    TransitionBuffer,
    padding_weights,
)
from canter.experience.batches import ROW as ROW
from canter.experience.draws import BatchDraw
from canter.experience.made_up import MadeUp
from canter.experience.misuse import misuse
from canter.experience.priorities import Priorities
from canter.experience.sampler import MOST_TRIES, Choice, NothingToSampleError, Sampler
from canter.experience.sequences import SequenceDraw, cut_at_terminations
from canter.experience.storage import Storage
from canter.experience.transform import Pipeline
from canter.experience.windows import Episodes, Window, Windows

PREFETCH_BYTES = 2**18  # A smaller batch is gathered sooner than another thread is woken.
_MOST_SHAPED = 4096
_TAKEN = 2  # Chosen rows get buffers of their own, since one of a pair may be filling in another thread.


class Replay:
    """An agent's past steps, as `experience.replay`. Every batch is its holder's own, to keep or to change."""

    sampler_class = Sampler

    def __init__(
        self,
        storage: Storage,
        spec: BatchSpec,
        generator: np.random.Generator,
        *,
        n_step: int = 1,
        burn_in: int = 0,
        priorities: Priorities | None = None,
        newest: int = 0,
        episodes: int | None = None,
        pipeline: Pipeline | None = None,
        recent: int = 0,
    ) -> None:
        """Each batch begins with the `newest` transitions. With `episodes`, it holds only that many, whole.

        `recent` is how many rows at most usually come between two rounds.
        """
        self.storage, self.spec, self.generator = storage, spec, generator
        self.n_step, self.burn_in, self.priorities = n_step, burn_in, priorities
        self.is_numbered = True  # Its batches' `ROW` says what was drawn.
        self._sequences: dict[tuple[int, int], SequenceDraw] = {}  # By shape.
        self._row_bytes = storage.row_bytes
        self._draws: dict[tuple[int, int], BatchDraw] = {}  # By size, and which of a pair it is, or `_TAKEN`.
        self._last_rows: Tensor | None = None  # The last batch's `ROW`.
        self._made_up: MadeUp | None = None
        self.on_first_look: Callable[[Batch], None] | None = None  # For batches with priorities.
        self._gatherer: Executor | None = None
        self._ahead: dict[int, tuple[bool, Future[None]]] = {}  # By size.
        self._episode_buffers: dict[tuple[int, ...], TransitionBuffer] = {}  # By shape.
        self._newest, self._most_episodes, self._pipeline = newest, episodes, pipeline or Pipeline(storage, spec)
        self.windows = Windows(storage.ring, n_step) if n_step > 1 else None
        only_from = self._episodes if episodes else None
        self.sampler = self.sampler_class(storage, spec.frames, self.windows, priorities, only_from, recent)
        self._stays_in_tensors = not (newest or episodes or self._pipeline.revises)

    @functools.cached_property
    def _episodes(self) -> Episodes:
        return Episodes(self.storage, self._most_episodes)

    def follow(self, n_step: Tensor | None, importance_exponent: Tensor | None) -> None:
        """From now on these tensors say how many rewards a transition sums, and how far weights undo priorities."""
        if self.windows and n_step is not None and n_step is not self.windows.reach:
            self.windows.reach = n_step
        if self.priorities and importance_exponent is not None:
            self.priorities.importance_exponent = importance_exponent

    def take_in_rows(self) -> None:
        """Shows the sampler the rows that are new. A captured round must do so even if there are none."""
        sampler = self.sampler
        if sampler.catch_up() or (sampler.follows_rows and self._stays_in_tensors and is_capturing()):
            sampler.take_in_recent()

    def sample(self, batch_size: int, *, real_share: float | None = None) -> Batch:
        """Transitions [B], or for an agent with memory as many in sequences [T, B / T].

        `batch.extras["replay_row"]` has the number of each one's row: -1 for padding, logged data and made-up ones.
        `real_share` is the share that is not made up, once `add` has stored any. By default, as of what is held.
        """
        lender = self.gather(batch_size)
        if self._made_up is not None or real_share is not None:
            self._mix(lender, batch_size, real_share)
        return self._pipeline.finish(lender.lend())

    def sample_sequences(self, count: int, steps: int) -> Batch:
        """Sequences [steps, count] of single real steps, which any agent may ask for: it needs no `memory`.

        Each begins at a transition that is drawn as `sample` draws, and never leaves its episode. One that reaches
        the episode's end, or the newest step, is padded from there on with a `weight` of 0. `n_step` does not apply.
        """
        count, steps = _count("sample_sequences", "count", count), _count("sample_sequences", "steps", steps)
        return self._pipeline.finish(self.gather_sequences(count, steps).lend())

    def rows(self, newest: int | None = None) -> Tensor:
        """The numbers of the rows that `take` takes now, oldest first: all, or the `newest` so many. [N], on the CPU.

        A row keeps its number for the whole run, and no other ever has it. The call's cost grows with N.
        """
        self._catch_up()
        count = self.storage.capacity if newest is None else _count("rows", "newest", newest)
        steps = self.spec.sequence_steps
        if not len(rows := self.sampler.newest(count, self.burn_in + steps + 1 if steps else 2)[-1]):
            raise NothingToSampleError
        return rows

    def take(self, rows: Tensor, steps: int | None = None) -> Batch:
        """The batch that `sample` would give had it drawn these rows [B], or with `steps`, `sample_sequences`.

        No weight corrects for the choice, and priorities go back to these rows. Each new length is compiled anew.
        """
        self._catch_up()
        chosen = torch.as_tensor(rows).cpu()
        if chosen.dtype not in (torch.int64, torch.int32) or chosen.dim() != 1 or not len(chosen):
            found = f"{chosen.dtype} of shape {tuple(chosen.shape)}"
            raise misuse("take", f"needs a vector of whole numbers, chosen from replay.rows(), but was given {found}.")
        if steps is None:
            draw = self._draw_of(len(chosen) * (self.spec.sequence_steps or 1), _TAKEN)
        else:
            draw = self._sequences_of(len(chosen), _count("take", "steps", steps))
        chain, is_usable = self.sampler.chains_to(chosen.long(), draw.length)
        if not is_usable.all():
            raise misuse(
                "take",
                f"was given row {int(chosen[~is_usable][0])}, which is not among replay.rows(): it is overwritten, "
                "begins an episode, or is not whole yet. Choose rows anew in each round.",
            )
        draw.buffer.lender.recall()
        self._last_rows = draw.rows
        choice = Choice(chain, torch.tensor(len(chosen)), None, torch.ones(len(chosen), dtype=torch.float64))
        draw.buffer.fill(*self._for_filling(draw, draw.arguments_for(choice)))
        return self._pipeline.finish(draw.buffer.lender.lend())

    def add(
        self,
        obs: Obs,
        action: Tensor,
        reward: Tensor,
        next_obs: Obs,
        terminated: Tensor | bool = False,
        *,
        discount: Tensor | None = None,
        extras: Mapping[str, Tensor] | None = None,
        info: Mapping[str, Tensor] | None = None,
        where: Tensor | None = None,
        capacity: int | None = None,
    ) -> None:
        """Stores made-up transitions for `sample` to mix in. They are copied, checked, and saved with the run.

        Give them as a batch holds them, in its units and with any leading axes. `discount` is by default `gamma`, or 0
        where `terminated`. `extras` and `info` are needed where the run's batches have any. Only those are stored for
        which `where` is true. The newest `capacity` are kept: at first a million, or as many as fit in 1 GB.
        """
        spoil_capture()
        if self.spec.sequence_steps is not None:
            raise misuse("add", "cannot combine with memory: a made-up transition has no past. Use frame_stack.")
        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "terminated": terminated}
        made_up = self._made_up or self._new_made_up()
        made_up.add(given | {"discount": discount, "extras": extras, "info": info}, where, capacity)
        self._made_up = made_up

    @property
    def made_up(self) -> int:
        """How many made-up transitions it holds."""
        return 0 if self._made_up is None else self._made_up.count

    def rewards(self) -> Tensor:
        """The reward of each real step [N], in a batch's units. If they are shaped, of at most 4,096, evenly spaced."""
        spoil_capture()
        storage, spec = self.storage, self.spec
        rows = storage.arrivals(0)
        if self._pipeline.shapes_rewards:
            rows = rows[:: len(rows) // _MOST_SHAPED + 1]
            rows = rows[storage.frames(storage.previous(rows), spec.frames)[:, 0] >= storage.start]
            rewards = self._pipeline.rewards(rows)
        else:
            rewards = spec.clip_in_place(storage.take("reward", rows))
        for name, price in spec.prices.items():
            rewards -= price.item() * storage.take(CHANNELS + name, rows)
        return (torch.from_numpy(rewards) / spec.divisor).to(spec.device)

    def sample_episodes(self, count: int) -> Batch:
        """Finished episodes [T, count], all equally likely, as single steps from the first on. The rest is padding."""
        spoil_capture()
        if (drawn := self._episodes.draw(count, self.generator)) is None:
            raise NothingToSampleError
        rows, valid = drawn
        if rows.shape not in self._episode_buffers:
            unrolled = self.spec.sequence_steps is not None
            self._episode_buffers[rows.shape] = TransitionBuffer(self.storage, rows.shape, self.spec, unrolled=unrolled)
        buffer, weights = self._episode_buffers[rows.shape], padding_weights(torch.from_numpy(valid)).numpy()
        buffer.lender.recall()
        buffer.fill(*cut_at_terminations(rows, self.storage.previous(rows), self._revised(rows, None), weights))
        return self._pipeline.finish(buffer.lender.lend())

    def gather(self, batch_size: int) -> Lender:
        """Draws a batch into the buffers of the lender that it gives. The transforms' last stage is still to come."""
        if self.sampler.catch_up():
            self.sampler.take_in_recent()
        is_spare, gathered = self._ahead.pop(batch_size, (False, None))
        draw = self._draw_of(batch_size, is_spare)
        self._last_rows = draw.rows
        if gathered:
            gathered.result()
        else:
            self._fill(draw)
        is_large = batch_size * self.spec.frames * self._row_bytes >= PREFETCH_BYTES
        if self._gatherer and is_large and not self._newest:  # The newest rows may be yet to come.
            following = self._draw_of(batch_size, not is_spare)
            filling = self._gatherer.submit(following.buffer.fill, *self._choose(following))
            self._ahead[batch_size] = not is_spare, filling
        return draw.buffer.lender

    def _fill(self, draw: BatchDraw) -> None:
        if self._stays_in_tensors and not self.sampler.draws_again:
            self._try(draw, draw.gather)
        else:
            draw.buffer.fill(*self._choose(draw))

    def _try(self, draw: BatchDraw, attempt: Callable[[], Any]) -> Any:
        """What the first attempt gives that finds a transition."""
        draw.buffer.lender.recall()
        for _ in range(MOST_TRIES if self.storage.stop > self.storage.start else 0):
            if not self._newest:  # Which leave a number of samples that varies.
                self._fill_shares(draw.shares)
                note_input(draw.shares, self._fill_shares)
            result = attempt()
            if not draw.has_plenty:  # Another attempt may find none, which a capture could not make good.
                spoil_capture()
            if holds(draw.has_any):
                return result
        raise NothingToSampleError

    def _fill_shares(self, shares: Array) -> None:
        self.generator.random(out=shares)

    def _choose(self, draw: BatchDraw) -> tuple[Any, ...]:
        """The arguments of the buffer's `fill`, as the transforms have revised them."""
        spoil_capture()
        needs_python = self._newest or self._most_episodes or self.sampler.draws_again
        in_python = functools.partial(draw.choose_in_python, self._newest, self.generator)
        return self._for_filling(draw, self._try(draw, in_python if needs_python else draw.choose))

    def _for_filling(self, draw: BatchDraw, chosen: tuple[Any, ...]) -> tuple[Any, ...]:
        arrays = {place: tensor.numpy() for place, tensor in leaves_of(chosen).items()}
        rows, sources, window, weights = with_leaves(chosen, arrays)
        return draw.after_transforms(rows, sources, self._revised(rows, window), weights)

    def gather_sequences(self, count: int, steps: int) -> Lender:
        self._catch_up()
        draw = self._sequences_of(count, steps)
        self._last_rows = draw.rows
        self._fill(draw)
        return draw.buffer.lender

    def _catch_up(self) -> None:
        """For work in Python, which a captured round would not repeat."""
        spoil_capture()
        if self.sampler.catch_up():
            self.sampler.take_in_recent()

    def _sequences_of(self, count: int, steps: int) -> SequenceDraw:
        if (draw := self._sequences.get(shape := (steps, count))) is None:
            draw = self._sequences[shape] = SequenceDraw(self.sampler, self.storage, self.spec, shape, self.is_numbered)
            draw.buffer.lender.on_first_look = self.on_first_look
        draw.catch_up()
        return draw

    def _mix(self, lender: Lender, batch_size: int, real_share: float | None) -> None:
        if real_share is not None and not (isinstance(real_share, numbers.Real | Tensor) and 0 <= real_share <= 1):
            raise misuse("sample", f"was given real_share={real_share!r}. Give a share from 0 to 1.")
        if self._made_up is None or not (held := self._made_up.count):
            return
        spoil_capture()
        if real_share is None:
            count = self.generator.binomial(batch_size, held / (held + self.storage.stop - self.storage.start))
        else:
            count = batch_size - round(float(real_share) * batch_size)
        # At random places, since a prioritised batch is in the order of its rows. The newest transitions stay.
        places = self._newest + self.generator.permutation(max(0, batch_size - self._newest))[:count]
        self._made_up.mix(lender, places, self.generator)

    def _new_made_up(self) -> MadeUp:
        return MadeUp(self._new_buffer(1).lender.buffers, self.spec)

    def get_state(self) -> dict[str, Any]:
        return self.sampler.get_state() | ({} if self._made_up is None else {"made_up": self._made_up.get_state()})

    def set_state(self, state: dict[str, Any]) -> None:
        self.sampler.set_state(state)
        self._made_up = self._new_made_up() if "made_up" in state else None
        if self._made_up is not None:
            self._made_up.set_state(state["made_up"])

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """Gathers each large batch in another thread, during the update before it. Call `rest` before adding rows."""
        with ThreadPoolExecutor(1, "canter-prefetch", _use_one_thread) as self._gatherer:
            try:
                yield
            finally:
                self._gatherer, self._ahead = None, {}

    def rest(self) -> None:
        for _, gathered in self._ahead.values():
            gathered.result()

    def prioritize(self, errors: Tensor, of: Tensor | None = None) -> None:
        """Sets priorities from an error for each transition. `of` is their batch's `ROW`: by default the last one's."""
        assert self.priorities is not None
        rows = self._last_rows if of is None else of
        if rows is None or errors.shape != rows.shape:
            raise SettingError(
                f"`priority` has shape {tuple(errors.shape)}, but needs one value for each transition of a batch "
                f"from replay.sample, in its order{'' if rows is None else f': {tuple(rows.shape)}'}."
            )
        self.storage.show()
        self.priorities.assign(rows.cpu(), (errors.detach() if errors.requires_grad else errors).cpu())

    def _revised(self, rows: Array, window: Window | None) -> Window | None:
        if not self._pipeline.revises:
            return window
        return self._pipeline.revise(window or Window.single(rows), lambda: self._episodes, self.generator)

    def _draw_of(self, batch_size: int, which: int) -> BatchDraw:
        if (draw := self._draws.get((batch_size, which))) is None:
            draw = self._draws[batch_size, which] = BatchDraw(
                self.sampler, self._new_buffer(batch_size), self.is_numbered, self.burn_in
            )
        return draw

    def _new_buffer(self, batch_size: int) -> BatchBuffer:
        storage, spec, steps = self.storage, self.spec, self.spec.sequence_steps
        added = {ROW: torch.full((1,), -1)}
        buffer = (
            TransitionBuffer(storage, (batch_size,), spec, added=added)
            if steps is None
            else SequenceBuffer(storage, (steps, max(1, batch_size // steps)), spec, self.burn_in, self.n_step, added)
        )
        buffer.lender.on_first_look = self.on_first_look
        return buffer


def _count(method: str, name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise misuse(method, f"was given {name}={value!r}. Give a whole number of 1 or more.")
    return int(value)


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread's first question sets its count, and would undo the next line.
    torch.set_num_threads(1)
