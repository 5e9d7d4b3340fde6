"""Do several agents learn? Trains three PettingZoo presets and both mixers on three seeds, into results/teams.csv.

    python benchmarks/learning/teams.py [--only PATTERN] [--seeds N] [--out FOLDER]

A cooperative task passes if the 95% interval of its difference from a random policy, over the seeds, lies above zero.
Tic-tac-toe passes if every seed loses under 5% of its games to a random opponent from either seat. In the two-step
game, every seed of QMIX must earn 8 and of VDN 7. Otherwise the exit status is 1.

Every cooperative policy plays the same 200 episodes, and tic-tac-toe 2,000 games from each seat. The mixers learn from
6,000 steps of uniform play. No sum of the agents' values fits that game, which is why VDN settles for 7.
"""

import argparse
import re
import sys
from pathlib import Path

import pandas as pd

import canter
from canter.analysis.intervals import mean_interval

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from two_step import UNIFORM_PLAY, TwoStepGame

RESULTS = Path(__file__).resolve().parent / "results" / "teams.csv"
EPISODES, GAMES, MOST_LOST = 200, 2_000, 0.05
GAME, EARNINGS = "two-step", {"vdn": 7, "qmix": 8}


def against_chance(policy, env):
    trained, chance = (canter.evaluate(each, env, episodes=EPISODES) for each in (policy, "random"))
    return {"return": trained.mean, "random_return": chance.mean}


def from_each_seat(policy, env):
    games = {
        seat: canter.evaluate({seat: policy, other: "random"}, env, episodes=GAMES).agent_returns[seat]
        for seat, other in (("player_1", "player_2"), ("player_2", "player_1"))
    }
    return {"lost_first": (games["player_1"] < 0).mean(), "lost_second": (games["player_2"] < 0).mean()}


TASKS = {
    "mpe/simple_spread-v4": ("ppo", against_chance),
    "mpe/simple_speaker_listener-v4": ("ppo", against_chance),
    "classic/tictactoe-v3": ("dqn", from_each_seat),
}


def score(env, seed, out):
    algorithm, measure = TASKS[env]
    folder = Path(out, env, f"seed-{seed}")
    run = canter.train(algorithm, env, seed=seed, out=folder, eval_every_steps=0, threads=1)
    row = {"env": env, "algorithm": algorithm, "policies": len(run.agents), "seed": seed, "steps": run.steps}
    return row | measure(run.policy, env)


def score_mixer(mixer, seed, out):
    run = canter.train(
        "dqn", TwoStepGame, mixer=mixer, seed=seed, out=Path(out, GAME, f"{mixer}-{seed}"), **UNIFORM_PLAY
    )
    row = {"env": GAME, "algorithm": mixer, "policies": 1, "seed": seed, "steps": run.steps}
    return row | {"return": canter.evaluate(run.policy, TwoStepGame, episodes=1).mean}


def verdict(rows):
    if rows["env"].iloc[0] == GAME:
        earned = rows.groupby("algorithm")["return"].agg(list).to_dict()
        return f"the seeds earn {earned}", (rows["return"] == rows["algorithm"].map(EARNINGS)).all()
    if TASKS[rows["env"].iloc[0]][1] is from_each_seat:
        first, second = rows["lost_first"].max(), rows["lost_second"].max()
        return f"the worst seed loses {first:.1%} first and {second:.1%} second", max(first, second) < MOST_LOST
    if len(rows) < 2:
        return "one seed gives no interval; use --seeds 2 or more", False
    low, high = mean_interval((rows["return"] - rows["random_return"]).to_numpy())
    means = f"{rows['return'].mean():.1f} against {rows['random_return'].mean():.1f} at random"
    return f"{means}; the difference is {low:.1f} to {high:.1f}", low > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a pattern for the environments to run")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default="runs/teams", help="finished runs in this folder are not trained again")
    arguments = parser.parse_args()
    envs, seeds = [env for env in (*TASKS, GAME) if re.search(arguments.only, env)], range(arguments.seeds)
    scores = [score(env, seed, arguments.out) for env in envs if env in TASKS for seed in seeds]
    scores += [score_mixer(mixer, seed, arguments.out) for mixer in EARNINGS if GAME in envs for seed in seeds]
    table = pd.DataFrame(scores)
    kept = [pd.read_csv(RESULTS).query("env not in @envs")] if RESULTS.exists() else []
    pd.concat([*kept, table]).sort_values(["env", "algorithm", "seed"]).round(4).to_csv(
        RESULTS, index=False, lineterminator="\n"
    )
    verdicts = {env: verdict(rows) for env, rows in table.groupby("env")}
    for env, (text, passed) in verdicts.items():
        print(f"{'pass' if passed else 'FAIL'}  {env}: {text}")
    return int(not all(passed for _, passed in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
