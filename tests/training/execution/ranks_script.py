"""What both ranks of test_ranks.py run. Each writes down what it found, for the tests to judge."""

import contextlib
import gc
import io
import json
import os
import signal
from pathlib import Path
from unittest import mock

import games
import gymnasium
import numpy as np
import psutil
import quick
import torch
from curves import blank_curves
from outcomes import StopAt

import canter
from canter.agents.building import build_agent
from canter.cli import main
from canter.core.random import Random
from canter.core.ranks import active_ranks, connected
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.experience import experience
from canter.training.execution import ranks as follower

RANK = int(os.environ["RANK"])
SPACES = Spaces(
    leaves=(Leaf(name="obs", kind="number", shape=(3,), dtype="float32"),),
    parts=(ActionPart(name="action", kind="choice", shape=(), sizes=(3,), starts=(0,)),),
)
SHORT = {"num_envs": 4, "steps": 400, "eval_every_steps": 200, "eval_episodes": 2, "epochs": 2}
found = {}
blank_curves().start()


def flat(agent):
    """Without the schedules, which a follower moves only when it is next called."""
    state = (tensor for name, tensor in agent.state_dict().items() if not name.startswith("scheduled."))
    return torch.cat([tensor.flatten().double() for tensor in state]).tolist()


def one_update(name, part):
    """The change of the weights under plain SGD, and all else that ranks share, from this part of 12 samples."""
    kind, generator = canter.agents.ALGORITHMS[name].load(), torch.Generator().manual_seed(0)
    agent = build_agent(kind, SPACES, kind.Settings(optimizer="sgd", lr=1, max_grad_norm=0.1), seed=0)
    obs, *numbers = (torch.randn(12, *shape, generator=generator)[part] for shape in [(1, 3), (), (), (), ()])
    action, no = torch.randint(3, (12,), generator=generator)[part], torch.zeros(12, dtype=torch.bool)[part]
    extras = {"advantage": numbers[0] + 3, "return_": numbers[1], "log_prob": numbers[2] / 5 - 1}
    seen = canter.Obs(leaves={"obs": obs})
    batch = canter.Batch(
        **{"obs": seen, "next_obs": seen, "action": action, "reward": numbers[3], "discount": 0.9 * ~no}
        | {"terminated": no, "truncated": no, "continues": no, "weight": 1.0 * ~no, "extras": extras, "info": {}}
    )
    agent.obs_statistics.absorb({"obs": obs[:, 0].numpy()}, agent.modules())
    agent.reward_scale.absorb(numbers[3].numpy())
    metrics = agent.update(batch, Random(0))
    return flat(agent) + [value.item() for value in metrics.values()]


with connected() as ranks:
    own = psutil.Process()
    found["addresses"] = [each.laddr.ip for process in (own, own.parent()) for each in process.net_connections()]
    for name in ("ppo", "a2c", "pqn"):
        found[f"{name} alone"] = one_update(name, slice(None))
        token = active_ranks.set(ranks)
        found[f"{name} halved"] = one_update(name, slice(6 * RANK, 6 * RANK + 6))
        active_ranks.reset(token)

# A follower's agent as it trained it, before the leader's copy replaces it.
load_arrays = follower.load_arrays
follower.load_arrays = lambda agent, weights: (trained.append(flat(agent)), load_arrays(agent, weights))


def pole(index):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.index = index
    return env


def poles():
    """It spends a step on each reset, so that ranks fill their rollouts at different times."""
    return gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")


class Asks(canter.Callback):
    def on_episode(self, training, episode):
        found["indices"] = training.call_envs("index")


WHOLE = {key: value for key, value in quick.SETTINGS.items() if key not in ("batch_size", "epochs")}
RUNS = {
    "ppo": lambda out, **more: quick.train(out, pole, **SHORT, memory="gru", target_kl=1e-4, compile="on", **more),
    "pqn": lambda out, **more: quick.train(out, poles, "pqn", **SHORT, **more),
    "a2c": lambda out, **more: canter.train("a2c", "CartPole-v1", out=out, **WHOLE | more),
}
for name, train in RUNS.items():
    trained = []
    run = train(name)
    found[name] = {"state": (trained or [flat(run.agent)])[0], "steps": run.steps, "episodes": len(run.episodes)}
    found[name]["action"] = int(run.policy(np.zeros(4, np.float32)))
    assert train(f"{name}-resumed", callbacks=[StopAt(150)]).steps < 160
    train(f"{name}-resumed")

found["reached"] = quick.train("reached", pole, **SHORT, stop_at_return=5).steps
found["timed"] = [quick.train("timed", pole, **SHORT, stop_after_seconds=1e-9).steps for _ in range(2)]

quick.train("asked", pole, **SHORT, callbacks=[Asks()])
quick.train("warm", pole, **SHORT, init_from="asked", curiosity="icm", callbacks=[StopAt(4)])
quick.train("distilled", pole, **SHORT, curiosity="rnd")


class Watches(canter.Callback):
    def on_metrics(self, training, metrics):
        found.setdefault("times", []).append(training.call_envs("time"))


def team(index):
    """On rank 1, `b` waits for so long that the journal forgets its last decision."""
    acting, waiting = dict.fromkeys("ab", ("acts", 1)), {"a": ("acts", 1), "b": ("waits", 1)}
    return games.Scripted([acting, *[waiting if index else acting] * 58, acting, dict.fromkeys("ab", ("wins", 1))])


def pair():
    return games.Scripted([dict.fromkeys("ab", (word, 1)) for word in ("acts", "acts", "wins")])


with mock.patch.multiple(experience, _LONGEST_WAIT=1, _LEAST_ROWS=1):
    for out, callbacks in (("team", []), ("team-resumed", [StopAt(70)]), ("team-resumed", [])):
        games.train("ppo", team, out=out, steps=130, callbacks=callbacks)

trained = []
run = games.train("ppo", [pair, pair], out="pairs", steps=32, log_every_steps=4, curiosity="icm", callbacks=[Watches()])
found["pairs"] = (trained or [flat(run.agent)])[0]


WEIGHTS = {"critic": 1.0}


class Scaled(canter.agents.PPO):
    scale = 1.0

    def critic_loss(self, *arguments):
        return WEIGHTS["critic"] * self.scale * super().critic_loss(*arguments)


class Meddles(canter.Callback):
    def on_step(self, training):
        if training.step == 52:
            training.agent.scale = 0.5
            next(training.agent.parameters()).data.mul_(0.5)
        if training.step == 72:
            WEIGHTS["critic"] = 3.0


class Normed(torch.nn.BatchNorm1d):
    """Its statistics follow what this rank alone learns from."""

    def __init__(self, shapes):
        super().__init__(4)

    def forward(self, leaves):
        if torch.is_grad_enabled():
            self.running_mean.data = torch.lerp(self.running_mean, leaves["obs"].mean(0), 0.5)
        return leaves["obs"] - self.running_mean


trained, follower_loads = [], follower.load_arrays
follower.load_arrays = lambda agent, weights: (found.update(WEIGHTS, scale=agent.scale), follower_loads(agent, weights))
run = quick.train("meddled", algorithm=Scaled, steps=100, callbacks=[Meddles()])
found["meddled"], follower.load_arrays = (trained or [flat(run.agent)])[0], follower_loads
for out, callbacks in (("normed", []), ("normed-resumed", [StopAt(70)]), ("normed-resumed", [])):
    quick.train(out, encoder=Normed, steps=130, callbacks=callbacks)

quick.train("damaged", steps=130, callbacks=[StopAt(70)])
for chunk in () if RANK else Path("damaged").rglob("rows-*"):
    chunk.write_bytes(b"lost")
    found["chunks"] = found.get("chunks", 0) + 1
trained = []
run = quick.train("damaged", steps=130)
found["damaged"] = [run.steps, *(trained or [flat(run.agent)])[0]]

with contextlib.redirect_stdout(io.StringIO()) as printed:
    tiny = "--steps 8 --num-envs 2 --rollout-steps 2 --epochs 1 --eval-every-steps 0 --compile off --no-progress"
    assert main(f"train ppo CartPole-v1 {tiny} --log-every-steps {4 + RANK}".split()) == 0
found["printed"] = printed.getvalue()

refused = {
    "replay": lambda: canter.train("dqn", "CartPole-v1"),
    "odd": lambda: quick.train("odd", num_envs=3),
    "study": lambda: canter.compare(["ppo"], "CartPole-v1", steps=100, out=f"study-{RANK}"),
    "seeds": lambda: quick.train("seeds", seed=RANK),
}
for name, attempt in refused.items():
    try:
        attempt()
    except canter.CanterError as error:
        found[name] = str(error)

try:
    quick.train("interrupted", callbacks=[quick.At(100, lambda training: os.kill(os.getpid(), signal.SIGINT))])
except (KeyboardInterrupt, canter.CanterError) as error:
    found["interrupted"] = repr(error)

Path(f"rank-{RANK}.json").write_text(json.dumps(found))
gc.freeze()  # Or leaving would take a second.
