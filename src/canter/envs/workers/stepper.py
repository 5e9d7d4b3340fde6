"""A number of `env_workers`: every copy lives in a worker, which writes its results straight into shared arrays."""

from collections.abc import Collection, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import cloudpickle

from canter.core.errors import EnvError, SettingError
from canter.envs.factory import EnvFactory
from canter.envs.options import EnvOptions
from canter.envs.stepping.envs import make_copies, stepper_for
from canter.envs.stepping.episode_info import EpisodeInfo
from canter.envs.stepping.persistent_state import ScatteredState
from canter.envs.stepping.stepper import EnvInfo, Seeds, Stepper, close_all, common_env_info
from canter.envs.workers.group import GroupService, WorkerGroup, new_shared_arrays
from canter.workers.pickling import pack, unpack
from canter.workers.process import Worker, WorkerSetup, stop
from canter.workers.shared_memory import SharedMemory


class WorkerStepper(Stepper):
    """Shares the copies evenly among the workers, and holds none itself."""

    def __init__(
        self, factory: EnvFactory, options: EnvOptions, seeds: Seeds, workers: int, build_seed: int | None
    ) -> None:
        if factory.is_instance:
            raise SettingError("An instance cannot be copied into worker processes: pass its class, or env_workers=0.")
        self.count = len(seeds)
        self.episode_infos = {}
        self._group = WorkerGroup()
        try:
            self._open(_packed(factory), options, seeds, min(workers, self.count), build_seed)
        except BaseException:
            self.close()
            raise

    def _open(self, packed: bytes, options: EnvOptions, seeds: Seeds, workers: int, build_seed: int | None) -> None:
        with closing(SharedMemory()) as memory:
            for number in range(workers):
                rows = range(number * self.count // workers, (number + 1) * self.count // workers)
                self._group.rows[Worker(_SteppingService(memory), WorkerSetup())] = rows
            shares = self._shares_of(seeds)
            env_infos = self._group.ask({each: ("open", packed, options, shares[each], build_seed) for each in shares})
            self.env_info = common_env_info(dict(zip(map(min, shares.values()), env_infos, strict=True)))
            shared = memory.arrays(partial(new_shared_arrays, self.env_info, self.count))
        self.time_step, self.actions = shared.time_step, shared.actions
        self._group.attach(shared)
        self._all_copies = self._group.holders_of(range(self.count))
        self._ask_all("attach", self.count)

    def reset(self, seeds: Seeds, steps: int) -> None:
        self._group.steps = steps
        self._group.ask({worker: ("reset", own, steps) for worker, own in self._shares_of(seeds).items()})

    def step(self, steps: int, only: Collection[int] | None = None) -> list[int]:
        self._group.start_step(steps, self._all_copies if only is None else self._group.holders_of(only))
        infos = dict(self._group.finish_step())
        self.episode_infos |= infos
        return list(infos)

    def keep_whole_info(self) -> None:
        self._ask_all("relay", "keep_whole_info")

    def latest_info(self, index: int) -> EpisodeInfo:
        worker = next(each for each, rows in self._group.rows.items() if index in rows)
        info: EpisodeInfo = self._group.ask({worker: ("relay", "latest_info", index)})[0]
        return info

    def watch_state(self) -> ScatteredState:
        self._ask_all("watch_state")
        return ScatteredState(partial(self._ask_all, "relay_to_watch"))

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        replies = self._ask_all("call", cloudpickle.dumps((name, args, kwargs)))
        return [result for packed in replies for result in cloudpickle.loads(packed)]

    def close(self) -> None:
        workers, self._group.rows = self._group.rows, {}
        stop(workers)

    def _shares_of(self, seeds: Seeds) -> dict[Worker, Seeds]:
        return {worker: {i: seeds[i] for i in own} for worker, own in self._group.holders_of(seeds).items()}

    def _ask_all(self, *call: Any) -> list[Any]:
        return self._group.ask(dict.fromkeys(self._group.rows, call))


class _SteppingService(GroupService):
    """One worker's share of the environments."""

    tidies_up = True

    def __init__(self, memory: SharedMemory) -> None:
        super().__init__(memory)
        self._envs: dict[int, Any] = {}

    def open(self, packed: bytes, options: EnvOptions, seeds: Mapping[int, int], build_seed: int | None) -> EnvInfo:
        self._envs.update(make_copies(unpack(packed), list(seeds), build_seed))
        self._stepper = stepper_for(self._envs, options, seeds, owned=True)
        return self._stepper.env_info

    def attach(self, count: int) -> None:
        shared = self._memory.arrays(partial(new_shared_arrays, self._stepper.env_info, count))
        self._stepper.attach(shared.time_step, shared.actions)
        self.join(shared, min(self._envs))

    def reset(self, seeds: Seeds, steps: int) -> None:
        self._stepper.reset(seeds, steps)

    def step(self, steps: int, only: list[int]) -> list[tuple[int, EpisodeInfo]]:
        return [(index, self._stepper.episode_infos[index]) for index in self._stepper.step(steps, only)]

    def relay(self, method: str, *args: Any) -> Any:
        return getattr(self._stepper, method)(*args)

    def watch_state(self) -> None:
        self._watch = self._stepper.watch_state()

    def relay_to_watch(self, method: str, *args: Any) -> Any:
        return getattr(self._watch, method)(*args)

    def call(self, packed: bytes) -> bytes:
        results: bytes = cloudpickle.dumps(self._stepper.call(*cloudpickle.loads(packed)))
        return results

    def close(self) -> None:
        close_all(self._envs)


def _packed(factory: EnvFactory) -> bytes:
    try:
        return pack(factory)
    except Exception as error:
        raise EnvError(
            f"{factory.name} cannot be sent to a worker process: {error}. "
            "Create such objects in the environment's __init__, or set env_workers=0."
        ) from None
