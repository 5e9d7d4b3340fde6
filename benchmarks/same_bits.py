"""Shows whether a change to Canter changes any result, by a tiny run of every algorithm and every way of running.

    PYTHONPATH=BEFORE/src python benchmarks/same_bits.py record before.json
    python benchmarks/same_bits.py compare before.json [--only NAME ...]

It imports nothing internal, so this one file runs against any checkout. Digests hold for one machine.
"""

import argparse
import dataclasses
import fnmatch
import functools
import hashlib
import json
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from safetensors.numpy import load_file

import canter
from canter.envs.probes import Recall
from canter.envs.sparse import BitFlipping

TORCHRUN = Path(__file__).parents[1] / "tests" / "support" / "torchrun.py"
RUN = {
    "steps": 320,
    "preset": "none",
    "progress": False,
    "compile": "off",
    "threads": 1,
    "log_every_steps": 64,
    "eval_every_steps": 160,
    "eval_episodes": 2,
}
# An algorithm gets those of these that apply to it. The replay is small enough to wrap around.
AGENT = {
    "num_envs": 4,
    "hidden": (16, 16),
    "critic_hidden": None,
    "batch_size": 16,
    "lr": "3e-3:1e-3",
    "rollout_steps": 8,
    "epochs": 2,
    "replay_capacity": 240,
    "warmup_steps": 64,
    "update_every_steps": 16,
    "updates_per_round": 2,
    "epsilon": "1:0.2@50%",
    "memory_size": 8,
    "sequence_steps": 4,
    "burn_in_steps": 1,
}
# Short episodes, of which some terminate and some are truncated.
POLE = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=18)
PENDULUM = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=18)
LAKE = functools.partial(gymnasium.make, "FrozenLake-v1", max_episode_steps=8, reward_schedule=(1, -1, 0.1))
POLES = functools.partial(CartPoleVectorEnv, max_episode_steps=18)
RECALL = functools.partial(Recall, 2)  # With masks, and nested observations.


def tiny(algorithm, **chosen):
    settings_class = getattr(canter.agents, algorithm).Settings
    names = {field.name for field in dataclasses.fields(settings_class)}
    own = {name: value for name, value in (AGENT | chosen).items() if name in names}
    idle = settings_class(**own).inapplicable()
    return RUN | {name: value for name, value in own.items() if name not in idle} | chosen


def train(algorithm, env, out, **chosen):
    canter.train(getattr(canter.agents, algorithm), env, out=out, **tiny(algorithm, **chosen))


class Pause(canter.Callback):
    def on_step(self, training):
        if training.step >= 200:
            training.stop()


def paused(algorithm, env, out, **chosen):
    train(algorithm, env, out, callbacks=[Pause()], **chosen)
    train(algorithm, env, out, **chosen)


def own_loop(algorithm, env, out, **chosen):
    env, settings = env(), tiny(algorithm, num_envs=1, eval_every_steps=0, **chosen)
    obs, _ = env.reset(seed=0)
    with canter.Learner(algorithm.lower(), env.observation_space, env.action_space, out=out, **settings) as learner:
        while not learner.finished:
            obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
            learner.observe(reward, obs, terminated, truncated)
            if terminated or truncated:
                obs, _ = env.reset()


def seed_batch(algorithm, env, out, **chosen):
    study = {"seeds": 2, "vectorize": True, "jobs": 1, "score_episodes": 2}
    canter.compare(algorithm.lower(), env, out=out, **study, **tiny(algorithm, **chosen))


def two_ranks(out):
    subprocess.run([sys.executable, TORCHRUN, __file__, "rank", out], check=True, timeout=600)


def score_late(episode):
    return {"upright": -np.abs(episode.obs[1:, 2])}


def toward_the_middle(batch):
    before, after = (obs.leaves["obs"][:, -1, 0].abs() for obs in (batch.obs, batch.next_obs))
    return batch.reward + before - batch.discount * after


def cases():
    """By name, a function that leaves one or more runs in the folder that it is given."""
    found = {}

    def add(name, algorithm, env, how=train, **chosen):
        found[name] = functools.partial(how, algorithm, env, **chosen)

    for name in sorted(canter.agents.__all__):
        agent = getattr(canter.agents, name)
        is_continuous = agent.takes == "continuous" or name == "SAC"
        env = LAKE if agent.sees == "discrete" else PENDULUM if is_continuous else POLE
        add(name.lower(), name, env)
    priorities = {"n_step": 3, "priority_exponent": 0.5}
    late = {"late_reward": score_late, "pending_episodes": 2}
    spread = {"env_kwargs": {"max_cycles": 10}, "steps": 160}
    breakout = {"env_kwargs": {"max_episode_steps": 60}, "num_envs": 2, "eval_every_steps": 0, "batch_size": 4}

    add("ppo-continuous", "PPO", PENDULUM)
    add("sac-discrete", "SAC", POLE)
    add("ppo-td-trials", "PPOTD", POLE, extra_transitions=2)
    add("teams-parallel", "PPO", "simple_spread_v4", identity=True, critic_only=("state",), **spread)
    add("teams-groups", "DQN", "simple_speaker_listener_v4", team_reward=True, n_step=2, **spread)
    add("teams-turns", "DQN", "tictactoe_v3")
    add("teams-turns-rollout", "PPO", "tictactoe_v3", memory="gru")
    add("late-rewards", "DQN", POLE, reward_workers=0, **late)
    add("late-rewards-workers", "DQN", POLE, reward_workers=1, **late)
    add("hindsight", "DQN", functools.partial(BitFlipping, 4), hindsight="future", n_step=2)
    add("curiosity-rollout", "PPO", POLE, curiosity="icm", normalize_curiosity=True)
    add("curiosity-replay", "SAC", PENDULUM, curiosity="icm", n_step=2)
    add("shaping-rollout", "PPO", POLE, reward_shaping=toward_the_middle)
    add("shaping-replay", "DQN", POLE, reward_shaping=toward_the_middle, clip_reward=True, curiosity="icm", n_step=3)
    add("risk-rollout", "PPO", PENDULUM, risk_aversion=0.5, risk_window=20)
    add("risk-replay", "SAC", PENDULUM, risk_aversion=0.5, risk_window=20, n_step=2)
    add("priorities", "SAC", PENDULUM, replay_newest=2, **priorities)
    add("by-episodes", "DQN", POLE, replay_episodes=6, update_every_episodes=2)
    add("memory-rollout", "PPO", RECALL, memory="lstm", frame_stack=2)
    add("memory-replay", "DQN", RECALL, memory="gru", frame_stack=2, **priorities)
    add("masks", "DQN", RECALL)
    add("env-workers", "PPO", POLE, env_workers=2)
    add("vector-env", "PPO", POLES, eval_env=POLE)
    add("atari-replay", "DQN", "ALE/Breakout-v5", frame_stack=4, clip_reward=True, n_step=2, **breakout)
    del breakout["batch_size"]
    add("atari-rollout", "A2C", "ALE/Breakout-v5", activation="tanh", **breakout)
    add("curriculum", "DQN", [POLE, functools.partial(POLE, max_episode_steps=12)])
    add("asynchronous-rollout", "PPO", POLE, asynchronous=True)
    add("asynchronous-replay", "DQN", POLE, asynchronous=True, **priorities)
    found["ranks"] = two_ranks
    add("seed-batch", "DQN", POLE, seed_batch)
    add("seed-batch-shared", "PPO", POLES, seed_batch, eval_env=POLE)
    add("learner-rollout", "PPO", POLE, own_loop, rollout_steps=32)
    add("learner-replay", "SAC", PENDULUM, own_loop)
    add("paused-rollout", "PPO", RECALL, paused, memory="gru")
    add("paused-replay", "DQN", POLE, paused, curiosity="icm", **priorities)
    add("compiled-ppo", "PPO", POLE, compile="on")
    add("compiled-dqn", "DQN", POLE, compile="on", **priorities)
    add("compiled-sac", "SAC", PENDULUM, compile="on")
    return found


def digests(folder):
    """Of every run under the folder. `agent` is its last checkpoint's weights, targets, optimisers and normalisers."""
    hashes = {part: hashlib.sha256() for part in ("policy", "agent", "episodes", "metrics")}
    runs = sorted(path.parent for path in folder.rglob("policy.safetensors"))
    assert runs, "No run was left."
    for run in runs:
        checkpoint = max((run / "checkpoints").glob("step-*.safetensors"))
        for part, path, key in (("policy", run / "policy.safetensors", "weights"), ("agent", checkpoint, "agent")):
            arrays = {name: array for name, array in load_file(path).items() if key in name.split("/")}
            assert arrays, f"{path} has no {key}."
            for name in sorted(arrays):
                hashes[part].update(name.encode() + arrays[name].tobytes())
        for part in ("episodes", "metrics"):
            text = (run / f"{part}.csv").read_bytes()
            assert text.count(b"\n") > 2, f"The run is too short to log {part}."
            hashes[part].update(text)
    return {part: each.hexdigest()[:16] for part, each in hashes.items()}


def run_case(case):
    """Its digests, or None if it fails."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*untrained")  # A run without an update would show nothing.
        try:
            case(f"{folder}/run")
            return digests(Path(folder))
        except Exception:
            traceback.print_exc()
            return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path, help="the digests, as JSON")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="cases, or patterns such as 'teams*'")
    args, known = parser.parse_args(), cases()
    if unknown := [pattern for pattern in args.only if not fnmatch.filter(known, pattern)]:
        parser.error(f"no case matches {', '.join(unknown)}. Choose from {', '.join(known)}")
    if args.action == "compare" and not args.file.exists():
        parser.error(f"there is no {args.file}. Record it first")
    recorded = json.loads(args.file.read_text()) if args.file.exists() else {}
    names = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in args.only)]

    print("Canter is", Path(canter.__file__).parent)
    wrong = []
    for name in names:
        start, found = time.perf_counter(), run_case(known[name])
        if found is None:
            verdict = "FAILED"
        elif args.action == "record":
            recorded[name], verdict = found, "recorded"
            args.file.write_text(json.dumps(recorded, indent=1) + "\n")
        else:
            parts = [part for part in found if found[part] != recorded.get(name, {}).get(part)]
            verdict = "NOT RECORDED" if name not in recorded else f"DIFFERS in {', '.join(parts)}" if parts else "same"
        if verdict not in ("recorded", "same"):
            wrong.append(name)
        print(f"{name:24}{time.perf_counter() - start:5.1f} s  {verdict}", flush=True)
    if wrong:
        sys.exit(f"{len(wrong)} of {len(names)} are not the same: {' '.join(wrong)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:  # As `two_ranks` starts it.
        train("PPO", POLE, sys.argv[2])
    else:
        main()
