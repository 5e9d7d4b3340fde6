"""Most of these race four known candidates on a task in which only a far-sighted one can learn to invest."""

import functools
import os
import shutil
import signal
import threading
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from games import Together
from gymnasium.envs.registration import EnvSpec
from outcomes import StopAt, assert_same_run, no_stray_warnings, snapshot
from processes import in_process

import canter
from canter import CanterError
from canter.accel.trace.tracer import Tracer
from canter.cli import main
from canter.core.code import load_object
from canter.runs.config import resolve_config
from canter.studies.auto import auto, rounds
from canter.studies.auto.portfolio import TaskTraits, portfolio
from canter.studies.auto.race import Candidate, Race, RoundScore, next_round, plan_rounds, planned_steps, standings
from canter.studies.auto.rounds import RoundJob

CODE = """
import gymnasium
import numpy as np


class Invest(gymnasium.Env):
    '''Action 1 at the start costs 1, and pays 3 at the end. Luck adds far more. Each step leaves a byte in a file.'''

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def __init__(self, tally="steps", luck=0.0):
        self.tally, self.luck = tally, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.invested = 0
        return 0, {}

    def step(self, action):
        with open(self.tally, "ab") as file:
            file.write(b".")
        self.time += 1
        if self.time == 1:
            self.invested = int(action)
        reward = {1: -self.invested, 2: 0, 3: 3 * self.invested + self.luck * self.np_random.normal()}[self.time]
        return 1 + self.invested, float(reward), self.time == 3, False, {}
"""
ENV, STEPS = "invest.py:Invest", 1200
QUICK = {"steps": STEPS, "num_envs": 4, "hidden": (8,), "compile": "off", "progress": False, "jobs": 1}
LEARNING = {"rollout_steps": 12, "batch_size": 48, "epochs": 1, "lr": 0.03}
KNOWN = {"blind": 0.0, "myopic": 0.1, "patient": 0.99, "hasty": 0.2}
real_draw_race = auto.draw_race


def make_races_small(patch):
    def known(task, steps):
        return [Candidate(name, "ppo", LEARNING | {"gamma": gamma}) for name, gamma in KNOWN.items()]

    patch.setattr(auto, "portfolio", known)
    patch.setattr(auto, "plan_rounds", lambda steps, count: [[count, 100], [2, 200]] * (count > 1))
    patch.setattr(auto, "draw_race", lambda *_: None)
    patch.setattr("canter.training.wrap_up.draw_curve", lambda path, *_, **__: path.touch())


@pytest.fixture
def small(monkeypatch):
    make_races_small(monkeypatch)
    Path("invest.py").write_text(CODE)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        make_races_small(patch)
        patch.setattr(auto, "draw_race", real_draw_race)
        patch.chdir(folder)
        Path("invest.py").write_text(CODE)
        return folder / "run", train()


def train(env=ENV, out="run", env_kwargs=None, **settings):
    return canter.train("auto", env, out=out, env_kwargs=env_kwargs or {"luck": 0.1}, **QUICK | settings)


def table(folder="run"):
    return pd.read_csv(Path(folder, "candidates.csv"), index_col="candidate", keep_default_na=False)


def assert_same_race(first, second):
    assert_same_run(first, second, logs=("episodes.csv", "metrics.csv", "candidates.csv"))


class When(canter.Callback):
    """Acts once the candidate with this gamma has got so far."""

    def __init__(self, gamma, step, action):
        self.gamma, self.step, self.action = gamma, step, action

    def on_step(self, training):
        if training.step == self.step and self.gamma in (None, training.agent.settings.gamma):
            self.action(training)


def ruin(training):
    with torch.no_grad():
        next(training.agent.critic.parameters()).fill_(torch.nan)


@pytest.mark.long
def test_with_vectorize_candidates_reuse_traces_and_the_race_is_the_same(small, monkeypatch):
    traced, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda self: traced.append(None) or trace(self))
    monkeypatch.setattr(auto, "plan_rounds", lambda steps, count: [[2, 100], [2, 200]])
    train(compile="on", out="apart")
    apart = len(traced)
    traced.clear()
    train(compile="on", vectorize=True)
    assert len(traced) < 0.7 * apart
    assert rounds._traces_of_process.cache_info().currsize == 0
    assert_same_race("run", "apart")


def test_the_best_candidate_wins_and_the_table_says_what_was_tried(finished):
    folder, run = finished
    tried = table(folder)
    assert (tried.index[0], tried["status"].tolist()) == ("patient", ["won", "lost", "lost", "lost"])
    assert tried["training_steps"].tolist() == [run.steps, 200, 100, 100]
    assert run.finished
    assert run.agent.settings.gamma == 0.99
    assert run.policy(0) == canter.load(folder)(0) == canter.load(folder, best=True)(0) == 1
    assert "auto on Invest chose patient" in run.summary
    assert f"the winner trained for {run.steps} of the budget of 1,200" in run.summary
    assert (folder / "candidates.png").read_bytes().startswith(b"\x89PNG")


def test_steps_is_the_total_of_training_replaying_and_judging(finished):
    assert 0.9 * STEPS < finished[0].with_name("steps").stat().st_size <= STEPS


def test_a_generous_limit_on_evaluations_neither_starves_the_winner_nor_overruns(small):
    run = train(eval_max_steps=100_000)
    assert Path("steps").stat().st_size <= STEPS < 4 * run.steps


def test_a_continued_race_keeps_its_limit_on_jobs(small, monkeypatch):
    limits, real = [], rounds.open_pool
    monkeypatch.setattr(rounds, "open_pool", lambda size, *args, **keys: limits.append(size) or real(1, *args, **keys))
    train(stop_after_seconds=1e-6)
    assert main(["resume", "run", "--env", ENV, "--stop-after-seconds", "1e-6"]) == 0
    assert limits == [1, 1]


def test_the_winners_file_is_taken_by_config(finished, small):
    run = canter.train("ppo", ENV, config=finished[0] / "winner.toml", steps=48, progress=False, eval_every_steps=0)
    assert run.agent.given_settings.as_dict() == finished[1].agent.given_settings.as_dict()
    assert tomllib.loads((finished[0] / "winner.toml").read_text())["steps"] == finished[1].steps


def test_the_commands_work_on_its_folder(finished, small, capsys):
    shutil.copytree(finished[0], "run")
    before = snapshot("run/candidates") | snapshot("run/checkpoints")
    assert main(["eval", "run", "--env", ENV, "--episodes", "3"]) == 0
    assert main(["resume", "run"]) != 0
    assert "name it again: env=" in capsys.readouterr().err
    assert main(["resume", "run", "--env", ENV]) == 0
    assert "chose patient" in capsys.readouterr().out
    assert before == snapshot("run/candidates") | snapshot("run/checkpoints")
    with pytest.raises(KeyboardInterrupt):
        train(steps=1400, callbacks=[When(None, finished[1].steps + 8, lambda _: signal.raise_signal(signal.SIGINT))])
    assert main(["resume", "run", "--env", ENV]) == 0
    assert 150 < table().loc["patient", "training_steps"] - finished[1].steps <= 200
    assert main(["list"]) == 0
    assert "\nauto: " in capsys.readouterr().out


def test_another_run_in_its_folder_is_refused(finished, small, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Registered-v0", EnvSpec("Registered-v0", load_object(ENV)))
    shutil.copytree(finished[0], "run")
    before = snapshot("run")
    with pytest.raises(CanterError, match=r"gamma was left to the race, and is now 0.5\n.*seed was 0"):
        train(gamma=0.5, seed=1)
    with pytest.raises(CanterError, match="the environment was"):
        canter.train("auto", "Registered-v0", out="run")  # noqa: RUF100
    assert snapshot("run") == before
    canter.train("ppo", ENV, out="plain", steps=8, compile="off", progress=False, eval_every_steps=0)
    with pytest.raises(CanterError, match="the algorithm was ppo, and is now auto"):
        train(out="plain")


@pytest.mark.long
def test_workers_give_the_same_result_with_a_class_that_they_cannot_import(finished, small):
    names = {"__name__": "__main__"}
    exec(CODE, names)
    train(names["Invest"], jobs=2)
    assert_same_race("run", finished[0])


@no_stray_warnings
def test_ctrl_c_and_a_callbacks_stop_leave_no_trace(finished, small):
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[When(0.1, 40, lambda _: signal.raise_signal(signal.SIGINT))])
    assert canter.load("run")(0) in (0, 1)
    with pytest.raises(CanterError, match="holds a race of auto"):
        canter.train("ppo", ENV, out="run")
    stopped = train(callbacks=[When(0.99, 160, lambda training: training.stop())])
    assert (stopped.finished, stopped.steps, stopped.path) == (False, 160, Path("run"))
    assert set(table()["status"]) == {"undecided"}
    assert not train(stop_after_seconds=1e-6).finished
    assert canter.train("auto", ENV, out="run", jobs=1).finished
    assert_same_race("run", finished[0])


@pytest.mark.parametrize("moment", ["judging", "promoting"])
def test_a_kill_leaves_no_trace(finished, small, moment):
    def killed():
        def kill_at(count, real):
            calls = iter(range(1, 10**6))
            return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else real(*args)

        patch = pytest.MonkeyPatch()
        patch.setattr(auto, "portfolio", lambda *_: candidates)
        patch.setattr(auto, "plan_rounds", lambda *_: [[4, 100], [2, 200]])
        if moment == "judging":
            patch.setattr(RoundJob, "_judge", kill_at(5, RoundJob._judge))
        else:
            real, move = Path.replace, kill_at(6, Path.replace)
            leaves = lambda old, new: "candidates" in old.parts and "candidates" not in Path(new).parts  # noqa: E731
            patch.setattr(Path, "replace", lambda *paths: (move if leaves(*paths) else real)(*paths))
        canter.train("auto", env, out="run", **settings)

    candidates, env, settings = auto.portfolio(None, 0), ENV, QUICK | {"env_kwargs": {"luck": 0.1}}
    assert in_process(killed).status == -signal.SIGKILL
    train()
    assert_same_race("run", finished[0])


def test_an_edit_of_the_code_is_refused_in_mid_race(small):
    train(callbacks=[StopAt(8)])
    Path("edited.py").write_text(CODE.replace("3 * self", "4 * self"))
    with pytest.raises(CanterError, match=r"run holds a different run(.|\n)*Invest.step"):
        train("edited.py:Invest")
    train("edited.py:Invest", restart=True, callbacks=[StopAt(8)])
    assert Path("run.old-1/candidates/blind/config.toml").exists()


def test_the_score_comes_from_episodes_that_had_no_part_in_the_choice(small):
    class Final(canter.Callback):
        def on_evaluation(self, training, evaluation):
            self.returns = evaluation.returns

    held_out = {"luck": 0.1, "tally": "held-out"}
    train(callbacks=[final := Final()], eval_env=ENV, eval_env_kwargs=held_out)
    race = Race.read(Path("run/race.safetensors"))
    judged = np.concatenate([score.returns for score in race.named("patient").scores])
    assert len(np.unique([*judged, *final.returns])) == len(judged) + len(final.returns)
    assert Path("held-out").stat().st_size in (2 * 3 * len(final.returns), 3 * 3 * len(final.returns))
    blind, myopic = (race.named(name).scores[0].returns for name in ("blind", "myopic"))
    assert blind == myopic  # Neither invests, and their luck is the same.


def test_callbacks_end_as_those_of_the_winners_run(small):
    class Count(canter.Callback):
        def on_episode(self, training, episode):
            self.state["episodes"] = self.state.get("episodes", 0) + 1

        def on_end(self, training):
            Path("ends").write_text(Path("ends").read_text() + ".")

    class Locked(canter.Callback):
        def __init__(self):
            self.lock = threading.Lock()

    Path("ends").touch()
    with pytest.warns(canter.CanterWarning, match="Locked cannot be copied"):
        run = train(callbacks=[count := Count(), Locked()])
    assert (count.state["episodes"], Path("ends").read_text()) == (len(run.episodes), ".")


def test_candidates_that_diverge_or_fail_are_dropped_and_so_is_such_a_winner(small):
    callbacks = [When(0.0, 20, ruin), When(0.1, 20, lambda _: 1 / 0), When(0.99, 240, ruin)]
    run = train(callbacks=callbacks)
    tried = table()
    assert tried["status"].to_dict() == {"hasty": "won", "patient": "failed", "blind": "failed", "myopic": "failed"}
    assert "diverged" in tried.loc["blind", "problem"]
    assert "myopic was dropped: ZeroDivisionError" in run.summary
    assert (run.agent.settings.gamma, run.finished) == (0.2, True)
    assert Path("run/candidates/patient/checkpoints").is_dir()
    assert Path("steps").stat().st_size <= STEPS


def test_a_race_in_which_all_fail_says_why_and_can_be_tried_again(small):
    with pytest.raises(CanterError, match=r"Every candidate failed:\n  - blind, myopic, patient, hasty: ZeroDiv"):
        train(callbacks=[When(None, 8, lambda _: 1 / 0)])
    assert train(callbacks=[StopAt(8)]).steps == 8


@pytest.mark.parametrize(("fault", "error"), [("1 / 0", ZeroDivisionError), ("np.nan", CanterError)])
def test_a_fault_of_the_environment_stops_everything_at_once(small, fault, error):
    Path("faulty.py").write_text(CODE.replace("float(reward)", f"{fault} if self.time == 2 else 0.0"))
    with pytest.raises(error):
        train("faulty.py:Invest")
    assert [path.name for path in Path("run/candidates").iterdir()] == ["blind"]


def test_stop_at_return_ends_the_race_and_the_run(small):
    run = train(stop_at_return=1.5)
    assert (run.finished, set(table()["score_at_200"])) == (True, {""})
    assert run.steps < 200


def test_what_cannot_be_sent_to_a_worker_is_raced_here(small, capsys):
    lock, env = threading.Lock(), load_object(ENV)
    train(lambda luck: lock and env(), jobs=2, progress=True, callbacks=[StopAt(8)])
    assert "Candidates take turns" in capsys.readouterr().err


class Goal(gymnasium.Env):
    box = gymnasium.spaces.Box(0, 1, (1,))
    observation_space = gymnasium.spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
    action_space = box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(np.zeros(1, np.float32))[0], {}

    def step(self, action):
        goal = np.ones(1, np.float32)
        obs = {"observation": goal, "achieved_goal": action, "desired_goal": goal}
        return obs, float(self.compute_reward(action, goal, {})), False, True, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired).sum(-1) > 0.1)


class Masked(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def action_masks(self):
        return [False, True]

    def step(self, action):
        assert action == 1
        return super().step(action)


def team():
    return Together({"a": gymnasium.make("CartPole-v1"), "b": gymnasium.make("CartPole-v1")})


@pytest.mark.parametrize("env", [Masked, team, Goal])
def test_the_real_portfolio_races_with_masks_teams_and_goals(env, monkeypatch):
    monkeypatch.setattr(auto, "plan_rounds", lambda steps, count: [[2, 40]])
    monkeypatch.setattr(auto, "draw_race", lambda *_: None)
    run = canter.train("auto", env, out="run", **QUICK | {"steps": 300, "batch_size": 16})
    assert table()["status"].tolist() == ["won", "lost"]
    assert run.finished
    assert ("hindsight=future" in "".join(table()["settings"])) == (env is Goal)


def test_in_a_contest_candidates_are_judged_against_random_opponents(small):
    run = canter.train("auto", "classic/rps-v2", out="run", env_kwargs={"max_cycles": 1}, **QUICK)
    judged = Race.read(run.path / "race.safetensors").named("patient").scores[0].returns
    assert any(judged)  # The team's own return is always 0.


@pytest.mark.parametrize("steps", [20_000, 100_000, 1_200_000, 10**8])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "MinAtar/Breakout-v1", Goal])
def test_every_candidate_is_valid_and_the_rounds_leave_the_winner_much(env, steps):
    candidates = portfolio(TaskTraits.of(resolve_config("ppo", env, {"preset": "none"})), steps)
    for each in candidates:
        resolve_config(each.algorithm, env, each.settings | {"preset": "none"})
    assert len({each.name for each in candidates}) == len(candidates)
    planned = plan_rounds(steps, len(candidates))
    assert planned[0][0] >= 2
    assert max(0.35 * steps, 1.5 * planned[-1][1]) < planned_steps(steps, planned) < steps


def test_a_small_budget_gets_one_replay_agent_and_is_told_so(capsys):
    run = canter.train("auto", "Pendulum-v1", out="run", steps=40, hidden=(8,), batch_size=8, eval_every_steps=0)
    assert (type(run.agent), run.steps, len(table())) == (canter.agents.SAC, 40, 1)
    assert run.metrics["updates"].max() > 0
    assert "40 steps are too few to race" in capsys.readouterr().err


def test_an_instance_gets_one_guess_and_exactly_its_steps(small):
    run = canter.train("auto", load_object(ENV)(), out="run", steps=STEPS // 4, compile="off", progress=False)
    assert Path("steps").stat().st_size == run.steps == STEPS // 4
    assert "an instance cannot be copied" in run.summary


def test_init_from_takes_the_algorithm_and_the_network_of_its_policy(finished, small):
    run = canter.train("auto", ENV, init_from=finished[0], steps=8, compile="off", eval_every_steps=0, progress=False)
    assert (run.agent.settings.hidden, run.policy(0)) == ((8,), 1)


def fitting(env, **given):
    task = TaskTraits.of(resolve_config("ppo", env, {"preset": "none"}))
    return auto.GivenSettings.read(given, None, is_offline=False).fitting(portfolio(task, 10**6), env)


def test_a_given_setting_rules_out_those_that_it_does_not_fit_or_makes_alike():
    assert {each.algorithm for each in fitting("CartPole-v1", clip=0.1)} == {"ppo"}
    assert {each.algorithm for each in fitting("CartPole-v1", n_step=2)} == {"dqn"}
    assert fitting("CartPole-v1", shared=True)[0].name == "ppo"  # It gives up the critic's own rate.
    assert all(each.settings["memory"] for each in fitting("CartPole-v1", memory_size=8))
    assert len(fitting("CartPole-v1", gamma=0.9, gae_lambda=0.9)) < len(fitting("CartPole-v1", clip=0.1))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"clip": 0.1, "n_step": 2}, "No candidate of auto can take clip and n_step"),
        ("Pendulum-v1", {"epsilon": 0.1}, "No candidate of auto can take epsilon"),
        ("CartPole-v1", {"atoms": 5}, "no.* setting 'atoms'. It is a setting of c51"),
        ("CartPole-v1", {"learning_rate": 0.1}, "Did you mean 'lr'"),
        ("CartPole-v1", {"gamma": 2}, "gamma=2 is not valid"),
        ("CartPole-v1", {"initial_log_std": -1, "jobs": 1}, "initial_log_std cannot apply"),
        ("CartPole-v9", {}, "Did you mean 'CartPole-v1'"),
    ],
)
def test_bad_settings_are_refused_by_name_and_leave_nothing(env, settings, message):
    with pytest.raises(CanterError, match=f"(?i){message}"):
        canter.train("auto", env, progress=False, **settings)
    assert not Path("runs").exists()


def test_only_train_takes_auto():
    env = gymnasium.make("CartPole-v1")
    learner = functools.partial(canter.Learner, "auto", env.observation_space, env.action_space)
    for call in (learner, lambda: canter.compare(["auto"], ["CartPole-v1"]), lambda: canter.tune("auto", "Acrobot-v1")):
        with pytest.raises(CanterError, match="only `train` takes it"):
            call()


def test_candidates_are_compared_on_the_episodes_that_both_played():
    def scored(name, returns):
        return Candidate(name, "ppo", {}, [RoundScore(10, returns, [np.nan] * 4, 0, 0, 1)])

    # The first has the higher mean only because it got as far as the lucky episode.
    race = Race("", False, {}, {}, [scored("first", [0.0, 1.0, 99.0]), scored("second", [1.0, 2.0])], [[2, 10]], 99)
    assert [each.name for each in standings(race)] == ["second", "first"]


def test_progress_counts_beside_level_and_the_favourite_outlasts_one_round():
    def scored(name, judged, training):
        return Candidate(name, "ppo", {}, [RoundScore(10, [judged], training, 0, 0, 1)])

    field = [
        scored("favourite", 0.0, [0.0] * 4),
        scored("flat", 10.0, [10.0] * 4),  # Worth (10 + 10) / 2.
        scored("rising", 9.0, [0.0, 1.0, 5.0, 9.0]),  # Worth (9 + 9 + 8 / 2) / 2.
        scored("lucky", 12.0, [2.0] * 4),  # Worth (12 + 2) / 2.
    ]
    race = Race("", False, {}, {}, field, [[4, 10], [3, 20]], 99)
    assert [each.name for each in standings(race)] == ["rising", "flat", "lucky", "favourite"]
    assert [each.name for each in next_round(race, 1000, None).waiting] == ["rising", "flat", "favourite"]
    for length, second in ((100, "flat"), (1000, "ppo-far")):
        race.candidates = [*field, Candidate("ppo-far", "ppo", {}, [RoundScore(10, [1.0], [1.0] * 4, 0, 0, length)])]
        race.rounds[0][0] = 5
        assert [each.name for each in next_round(race, 10**5, None).waiting] == ["rising", second, "favourite"]


def test_those_within_a_limit_stand_above_any_return():
    def scored(name, judged, excess):
        return Candidate(name, "ppo", {}, [RoundScore(10, [judged], [judged] * 4, 0, 0, 1, excess)])

    field = [scored("far over", 99.0, 2.0), scored("over", 50.0, 0.1), scored("poor", 1.0, 0), scored("good", 2.0, 0)]
    race = Race("", False, {}, {}, field, [[4, 10]], 99)
    assert [each.name for each in standings(race)] == ["good", "poor", "over", "far over"]
