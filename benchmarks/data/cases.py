"""What the benchmark trains. Each case takes a seed and a scratch folder, and gives its scores by name."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

import canter
from canter.data.reading import read_log
from canter.envs.random_actions import RandomPolicy

sys.path.append(str(Path(__file__).parents[1] / "untuned"))
from methods import SCORE_SEED
from playing import play
from tasks import TASKS

QUIET = {"progress": False, "eval_every_steps": 0, "threads": 1, "preset": "none"}
NOISY_TASKS = ("stock", "freight", "chlorine", "docking")
TAUGHT_TASKS = ("stock", "battery", "freight", "chlorine", "docking", "kiln")
REMEMBERING_TASK = "trading"  # Its rule has a memory, which default PPO lacks. It is shown beside the six.
NOISE, LOGGED_STEPS = 0.3, 50_000  # The share of a noisy rule's actions that are random, and how many are logged.
SCORED_AT = [1000 * each for each in (2, 5, 10, 20, 30, 40, 50, 75, 100, 125, 150, 200, 250, 300)]


def train(algorithm, env, seed, folder, **settings):
    out = folder / f"{algorithm}-{len(list(folder.iterdir()))}"
    return canter.train(algorithm, env, seed=seed, out=out, **QUIET | settings)


def score(policy, env, episodes=50):
    return canter.evaluate(policy, env, episodes=episodes, seed=SCORE_SEED).mean


def balance(obs):
    return int(obs[2] + 0.3 * obs[3] + 0.01 * obs[0] + 0.03 * obs[1] > 0)


def expert_clone(seed, folder):
    canter.offline.collect(balance, "CartPole-v1", folder / "logs", episodes=20, seed=seed)
    return {"bc": score(train("bc", None, seed, folder, data=folder / "logs").policy, "CartPole-v1", 20)}


def replay_of_sac(seed, folder):
    sac = train("sac", "Pendulum-v1", seed, folder, steps=20_000)
    runs = {name: train(name, None, seed, folder, data=sac.path, updates=30_000) for name in ("iql", "td3-bc")}
    scores = {name: score(run.policy, "Pendulum-v1") for name, run in runs.items()}
    return {"logged": sac.episodes["return"].mean(), **scores}


class MostlyRandom:
    """One episode in ten is the expert's. All are cut at 100 steps, or its few would be most of the data."""

    def __init__(self, seed):
        self.episode, self.random = -1, RandomPolicy(gymnasium.spaces.Discrete(2), seed)

    def reset(self):
        self.episode += 1

    def __call__(self, obs):
        return self.random(obs) if self.episode % 10 else balance(obs)


def mostly_random(seed, folder):
    short = {"max_episode_steps": 100}
    logged = canter.offline.collect(
        MostlyRandom(seed), "CartPole-v1", folder / "logs", episodes=500, seed=seed, env_kwargs=short
    )
    runs = {name: train(name, None, seed, folder, data=folder / "logs") for name in ("bc", "iql", "cql")}
    return {"logged": logged.mean} | {name: score(run.policy, "CartPole-v1", 20) for name, run in runs.items()}


def noisy_rule(name, seed, folder):
    task = TASKS[name]
    rule = canter.evaluate(task.tuned_rule(), task.env, episodes=task.episodes, seed=SCORE_SEED)
    episodes = round(LOGGED_STEPS / rule.lengths.mean())
    log = functools.partial(canter.offline.collect, task.tuned_rule(), task.env, epsilon=NOISE)
    log(folder / "logs", episodes=episodes, seed=seed)
    logged = log(folder / "scored", episodes=task.episodes, seed=SCORE_SEED)  # On the same episodes as the others.
    policy = train("iql", None, seed, folder, data=folder / "logs").policy
    return {"logged": logged.mean, "rule": rule.mean, "iql": score(policy, task.env, task.episodes)}


class Scores(canter.Callback):
    def __init__(self, env, episodes):
        self.env, self.episodes, self.found = env, episodes, {}

    def on_step(self, training):
        if len(self.found) < len(SCORED_AT) and training.step >= SCORED_AT[len(self.found)]:
            self.found[SCORED_AT[len(self.found)]] = score(training.policy, self.env, self.episodes)


def curve(label, env, episodes, seed, folder, **settings):
    scores = Scores(env, episodes)
    train("ppo", env, seed, folder, steps=SCORED_AT[-1], callbacks=[scores], **settings)
    return {f"{label} at {step}": found for step, found in scores.found.items()}


def taught(name, seed, folder):
    task = TASKS[name]
    rule = {"rule": score(task.tuned_rule(), task.env, task.episodes)}
    return rule | curve("teacher", task.env, task.episodes, seed, folder, teacher=task.tuned_rule())


def cold(name, seed, folder):
    task = TASKS[name]
    return {"ppo": score(train("ppo", task.env, seed, folder, steps=SCORED_AT[-1]).policy, task.env, task.episodes)}


def land(obs):
    """A middling pilot. It keeps level and brakes, but pays little heed to where the pad is."""
    x, height, sideways, climb, angle, spin, *legs = obs
    if any(legs):
        return 0
    turn = np.clip(0.1 * x + 0.5 * sideways, -0.3, 0.3) - angle - 1.5 * spin
    if climb < -0.25 - 0.4 * height:
        return 2
    return 0 if abs(turn) < 0.1 else 1 if turn > 0 else 3


def lander(seed, folder):
    env, episodes = "LunarLander-v3", 20
    scores = {
        "rule": score(land, env, episodes),
        "random": score(RandomPolicy(gymnasium.spaces.Discrete(4), 0), env, episodes),
    }
    clone = train("ppo", env, seed, folder, steps=16_000, teacher=land, teacher_share="1:0@15000")
    scores["clone"] = score(clone.policy, env, episodes)
    scores |= curve("teacher", env, episodes, seed, folder, teacher=land)
    scores |= curve("init_from", env, episodes, seed, folder, init_from=clone.path)
    return scores | {"cold": score(train("ppo", env, seed, folder, steps=SCORED_AT[-1]).policy, env, episodes)}


def make_maze():
    """From one corner of PointMaze's large maze to the far one. The only reward is on arriving."""
    import gymnasium_robotics

    maze = [list(row) for row in gymnasium_robotics.envs.maze.maps.LARGE_MAZE]
    maze[1][1], maze[7][10] = "r", "g"
    return gymnasium.make("PointMaze_Large-v3", maze_map=maze, continuing_task=False)


class Navigator:
    """Steers to the neighbouring cell that is nearest to the goal."""

    def __init__(self):
        with make_maze() as env:
            self.maze = env.unwrapped.maze
        self.onward, queue = {(7, 10): None}, [(7, 10)]
        for row, column in queue:
            for cell in ((row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)):
                if self.maze.maze_map[cell[0]][cell[1]] != 1 and cell not in self.onward:
                    self.onward[cell] = row, column
                    queue.append(cell)

    def __call__(self, obs):
        place, speed = obs["observation"][:2], obs["observation"][2:]
        cell = self.onward[tuple(self.maze.cell_xy_to_rowcol(place))]
        target = obs["desired_goal"] if cell is None else self.maze.cell_rowcol_to_xy(np.array(cell))
        return np.clip(10 * (target - place) - speed, -1, 1).astype(np.float32)


def maze(seed, folder):
    logged = canter.offline.collect(Navigator(), make_maze, folder / "logs", episodes=20, seed=seed, epsilon=0.2)
    given = {"with": {"data": folder / "logs"}, "without": {}}
    runs = {name: train("sac", make_maze, seed, folder, steps=40_000, **each) for name, each in given.items()}
    return {"logged": logged.mean} | {name: score(run.policy, make_maze, 20) for name, run in runs.items()}


# IQL as the paper and d3rlpy have it.
AS_PEER = {"hidden": (256, 256), "lr": 3e-4, "tau": 0.005, "expectile": 0.7, "advantage_weight": 3, "updates": 10_000}
AS_PEER |= {"normalize_advantage": False, "normalize_reward": False}


def beside_d3rlpy(seed, folder):
    """Each has one thread, and is timed from reading its data to having its policy, with compiling."""
    log = read_log(train("sac", "Pendulum-v1", seed, folder, steps=10_000).path)
    columns = {name: log.columns[name] for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated")}
    np.savez(folder / "logs.npz", **columns)
    began = time.perf_counter()
    policy = train("iql", None, seed, folder, data=folder / "logs.npz", **AS_PEER).policy
    rate = AS_PEER["updates"] / (time.perf_counter() - began)
    starts = np.random.default_rng(0).integers(2**31, size=50).tolist()
    peer = [os.environ["D3RLPY_PYTHON"], Path(__file__).with_name("peer.py"), folder, seed, AS_PEER["updates"], *starts]
    subprocess.run(list(map(str, peer)), cwd=folder, check=True, capture_output=True)
    with gymnasium.make("Pendulum-v1") as env:
        own = np.mean([play(env, policy, start) for start in starts])
    return {"canter": own, "canter rate": rate} | json.loads((folder / "peer.json").read_text())


READ = """
import resource, sys, time, canter
from canter.data import reading
canter.train("iql", data={"obs": [[0.0]], "action": [0.5], "reward": [0], "terminated": [1]}, updates=1, **{quiet})
began = time.perf_counter()
columns = {"action": "power", "reward": "profit", "episode": "day", "time": "minute"}
columns["obs"] = [f"sensor {k}" for k in range(26)]
canter.train("iql", data=sys.argv[1], columns=columns, updates=1, **{quiet})
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
""".replace("{quiet}", repr(QUIET))


def reading(seed, folder):
    """The seconds from a CSV file of 30 numbers a row to the end of the first update, and the process's peak in GB."""
    scores, generator = {}, np.random.default_rng(seed)
    header = ",".join(["day", "minute", "power", "profit", *(f"sensor {k}" for k in range(26))])
    for rows in (100_000, 1_000_000):
        with (folder / "logs.csv").open("w") as file:
            for day in range(rows // 1000):
                table = np.column_stack([np.full(1000, day), np.arange(1000), generator.normal(size=(1000, 28))])
                np.savetxt(file, table, "%.6g", ",", header="" if day else header, comments="")
        said = subprocess.run(
            [sys.executable, "-c", READ, "logs.csv"], cwd=folder, check=True, capture_output=True, text=True
        )
        scores[f"seconds for {rows}"], scores[f"GB for {rows}"] = map(float, said.stdout.split())
    return scores


CASES = {
    "expert": expert_clone,
    "replay": replay_of_sac,
    "mostly-random": mostly_random,
    **{f"noisy-{name}": functools.partial(noisy_rule, name) for name in NOISY_TASKS},
    "maze": maze,
    **{f"taught-{name}": functools.partial(taught, name) for name in (*TAUGHT_TASKS, REMEMBERING_TASK)},
    **{f"cold-{name}": functools.partial(cold, name) for name in (*TAUGHT_TASKS, REMEMBERING_TASK)},
    "lander": lander,
}
TIMED = {"d3rlpy": beside_d3rlpy, "reading": reading}
