"""The manual keeps its shape, its code and files run on tiny budgets, and the flags of its commands exist."""

import importlib
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from games import Together
from made_runs import make_study
from pettingzoo import make
from subjects import without_curve

import canter
from canter.agents.registry import find_algorithm
from canter.cli import main
from canter.core.settings import settings_of
from canter.envs.probes import ConstantReward

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]}
GENERATED = ("settings.md", "api.md", "building-blocks.md")

# The blocks that are not run here, by a piece of their text.
NOT_RUN = {
    "linear.": "tests/linear runs these, without PyTorch",
    "SLURMCluster": "needs a cluster",
}
# Filming MuJoCo needs OpenGL, and has tests of its own. An untrained policy's episodes on Acrobot are long.
STAND_INS = {"Hopper-v5": "Pendulum-v1", "Acrobot-v1": "FrozenLake-v1", "crossed(4_000)": "crossed(60)"}

TINY_RUN = {"steps": 64, "compile": "off", "threads": 1, "progress": False, "eval_every_steps": 0}
TINY_AGENT = {"rollout_steps": 8, "epochs": 1, "warmup_steps": 56, "batch_size": 16, "replay_capacity": 500}
TINY_STUDY = {"jobs": 1, "score_episodes": 2}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def runnable(page):
    return [code for code in blocks(page, "python") if not any(piece in code for piece in NOT_RUN)]


def tiny_for(algorithms):
    """The tiny settings that all of them take: one algorithm, or those in a list or under labels."""
    named = list(algorithms.values()) if isinstance(algorithms, dict) else algorithms
    tiny = TINY_AGENT
    for each in named if isinstance(named, list) else [named]:
        algorithm = each["algorithm"] if isinstance(each, dict) else each
        if algorithm != "random":
            known = () if algorithm in ("auto", "a2c") else settings_of(find_algorithm(algorithm).Settings)
            tiny = {name: value for name, value in tiny.items() if name in known}
    return TINY_RUN | tiny


@pytest.fixture
def _tiny_budgets(monkeypatch, request):
    compiles = request.node.get_closest_marker("long")

    def shrink(module, name, learns=False, **tiny):
        real = getattr(module, name)

        def shrunk(*args, **given):
            workers = {"reward_workers": 0} if "reward_workers" in given else {}
            is_scored = "stop_at_return" in given or "callbacks" in given
            scored = {"eval_every_steps": 64, "eval_episodes": 1} if is_scored else {}
            compiled = {"compile": "on"} if compiles and given.get("compile") == "on" else {}
            budget = tiny_for(args[0]) if learns else {}
            if "updates" in given and learns:
                budget = {name: each for name, each in TINY_RUN.items() if name != "steps"} | {"updates": 2}
            return real(*args, **given | budget | workers | scored | compiled | tiny)

        monkeypatch.setitem(vars(module), name, shrunk)

    shrink(canter, "train", learns=True)
    shrink(canter, "Learner", learns=True)
    shrink(canter, "compare", learns=True, seeds=2, **TINY_STUDY)
    shrink(canter, "tune", learns=True, trials=1, seeds=1, fresh_seeds=3, **TINY_STUDY)
    shrink(canter, "evaluate", episodes=2, max_steps=20)
    shrink(canter, "record", max_steps=2)
    shrink(canter.offline, "collect", episodes=2)
    shrink(canter.offline, "estimate", seeds=1, updates=2, progress=False)
    shrink(canter.offline, "reverse_values", updates=2)
    with without_curve():
        yield


class Task(gymnasium.Wrapper):
    """Stands for any environment of the reader's."""

    def __init__(self, shelves=1, size=1):
        super().__init__(gymnasium.make("CartPole-v1"))

    def set_level(self, level):
        self.level = level


class Mine(gymnasium.wrappers.TransformReward):
    def __init__(self):
        super().__init__(Task(), lambda reward: np.array([reward, -reward]))


class Shrinking(torch.nn.Linear):
    @canter.tensor_only
    def update(self, batch, random):
        return {"loss": self(batch).square().mean()}


def example(file, name):
    return runpy.run_path(str(ROOT / "examples" / file))[name]


def trained(*runs):
    for algorithm, env, name in runs:
        canter.train(algorithm, env, out=f"runs/{name}")
    return {}


def for_deployment():
    trained(("ppo", Task, "warehouse"))
    seen = dict.fromkeys(["obs", "next_obs"], Task().reset(seed=0)[0])
    unmasked = {"mask": None, "next_mask": None, "info": {"action_mask": None}}
    return seen | unmasked | {"ServedPolicy": example("serve_onnx.py", "ServedPolicy")}


def for_data():
    shutil.copy(ROOT / "examples/heating.csv", "heating.csv")
    return {"Hall": example("heating.py", "Hall"), "thermostat": lambda obs: 12.0 * (obs[:1] < 20)}


def for_engineer():
    shutil.copy(ROOT / "examples/heating.csv", "heating.csv")
    Path("hall.py").write_text(next(code for code in blocks("engineer.md", "python") if "class Hall" in code))
    return {}


def for_offline():
    trained(("ppo", "Pendulum-v1", "old"), ("ppo", "Pendulum-v1", "new"))
    laps, ring = np.divmod(np.arange(40), 4)
    data = {"obs": ring, "action": laps % 2, "reward": ring / 4, "next_obs": (ring + 1) % 4, "terminated": ring == 3}
    space = gymnasium.spaces.Discrete(4)

    def ring_env():
        return gymnasium.wrappers.TransformObservation(ConstantReward("terminated"), lambda obs: 0, space)

    given = {"data": data, "new_data": data, "observation_space": space, "obs": 1, "CHARGER": 0}
    return given | {"policy": canter.train("ppo", ring_env).policy}


def for_reports():
    make_study("runs/cartpole", {"dqn": [3, 4]}, env="ALE/Pong-v5", grid={"lr": 1e-3}, steps=100_000)
    make_study("runs/cartpole", {"random": [1, 2]}, env="ALE/Pong-v5", baseline=True)
    return {}


def for_rewards():
    def simulate(obs):
        return np.ones(len(obs) - 1), obs[1:, 0]

    return {"Builder": Task, "simulate": simulate, "policy": lambda obs: 0}


def for_teams():
    trained(("ppo", "simple_spread_v4", "spread"), ("dqn", "tictactoe_v3", "ttt"))
    given = {"Factory": lambda: Together({"robot_0": Task(), "robot_1": Task()}), "obs": Task().reset(seed=0)[0]}
    return given | {"env": make("parallel", "mpe/simple_spread-v4")}


# What each page takes for granted: it makes the runs that the page reads, and gives the names that it uses.
GIVEN = {
    "algorithms.md": lambda: trained(("iqn", Task, "iqn")),
    "auto.md": lambda: {"Warehouse": Task},
    "callbacks.md": lambda: {"Maze": Task, "env": gymnasium.make("Pendulum-v1")},
    "compilation.md": lambda: {"agent": Shrinking(2, 2).requires_grad_(False), "batch": torch.ones(2), "random": None},
    "costs.md": lambda: {"Plant": example("capped_plant.py", "Plant"), "Mine": Mine},
    "data.md": for_data,
    "deployment.md": for_deployment,
    "environments.md": lambda: {"Warehouse": Task, "Maze": Task},
    "engineer.md": for_engineer,
    "fine-tuning.md": lambda: trained(("ppo", Task, "warehouse")) | {"Warehouse": Task},
    "offline.md": for_offline,
    "reports.md": for_reports,
    "rewards.md": for_rewards,
    "sets.md": lambda: {"Workshop": example("dispatch.py", "Workshop")},
    "teams.md": for_teams,
}
# Calls what a page only defines.
AFTERWARDS = {
    "compilation.md": "import torch; assert len(swing(torch.ones(2), torch.ones(2), canter.Random(0))[1]) == 100",
    "deployment.md": "answer(obs, answer(obs, None)[1])",
    "experience.md": "canter.train(DrQ, 'Pendulum-v1')",
}
# Once more, for the pages that ask for compiled code.
COMPILED = [pytest.param(page, marks=pytest.mark.long) for page in PAGES if 'compile="on"' in "".join(runnable(page))]


@pytest.mark.usefixtures("_tiny_budgets")
@pytest.mark.parametrize("page", [*filter(runnable, PAGES), *COMPILED])
def test_the_python_of_a_page_runs(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    names = {"__name__": "__main__", "canter": canter} | GIVEN.get(page, dict)()
    for number, code in enumerate([*runnable(page), AFTERWARDS.get(page, "")], 1):
        for costly, cheap in STAND_INS.items():
            code = code.replace(costly, cheap)
        exec(compile(code, f"{page}, block {number}", "exec"), names)


def test_the_commands_and_their_flags_exist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    public = importlib.import_module("generate_names").promised()
    shell = "".join(code for page in PAGES for code in blocks(page, "sh"))
    commands = re.findall(r"(?:^|-m |')canter (\w+) (\S*)([^#\n]*)", shell, re.MULTILINE)
    assert len(commands) > 40
    for command, first, rest in commands:
        settings = public[f"settings of {first}"] if command == "train" else ()
        flags = public[f"canter {command}"] | {f"--{name.replace('_', '-')}" for name in settings}
        typed = set(re.findall(r"--[a-z][\w-]*", rest.replace("--no-", "--")))
        assert typed <= flags, f"canter {command} {first}{rest}"


@pytest.mark.parametrize(
    ("page", "command"),
    [
        ("settings.md", "train sac Pendulum-v1 --seeds 2 --dry-run --config"),
        ("studies.md", "study --dry-run"),
        ("tuning.md", "tune --dry-run"),
    ],
)
def test_the_settings_file_of_a_page_is_accepted(page, command):
    Path("warehouse.py").write_text("import gymnasium\nSmall = HeldOut = lambda: gymnasium.make('CartPole-v1')\n")
    (file := Path("file.toml")).write_text(*blocks(page, "toml"))
    assert main([*command.split(), str(file)]) == 0


@pytest.mark.long
def test_the_readmes_first_commands_run():
    heating = (ROOT / "examples/heating.py").read_text("utf-8")
    Path("plant.py").write_text(f"{heating}\nPlant, rule = Hall, lambda obs: 12.0 * (obs[:1] < 20)\n")
    logs = (ROOT / "examples/heating.csv").read_text("utf-8").partition("\n")[2]
    Path("logs.csv").write_text(f"episode,time,obs.inside,obs.outside,obs.price,action,reward\n{logs}")
    for line in blocks("README.md", "sh")[0].splitlines():
        _, command, *rest = shlex.split(line, comments=True)
        budget = ["--updates" if "--data" in rest else "--steps", "300", "--compile", "off", "--jobs", "1"]
        assert main([command, *rest, *budget * (command == "train")]) == 0, line
    assert "policy_act" in Path("policy.h").read_text()


@pytest.mark.long
@pytest.mark.usefixtures("_tiny_budgets")
def test_the_c_of_the_pages_compiles_against_an_export():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.action_masks = lambda: np.ones(2, bool)
    canter.export(canter.train("ppo", env, memory="gru").policy, "policy.c")
    (function,), (statements,) = blocks("engineer.md", "c"), blocks("deployment.md", "c")
    declarations, call = statements.rsplit("\n\n", 1)
    for source in (function, f"{declarations}\nvoid fail_safe(void);\nvoid control(void) {{ {call} }}"):
        Path("user.c").write_text(source)
        subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-c", "user.c"], check=True)


def links_of(path):
    return {(path.parent / target).resolve() for target in re.findall(r"]\(([^)#:]+)[)#]", path.read_text("utf-8"))}


def test_the_index_links_to_every_page_and_the_readme_to_nothing_that_is_missing():
    assert set(MANUAL) - links_of(ROOT / "docs/index.md") == {ROOT / "docs/index.md"}
    assert [link for page in ROOT.glob("*.md") for link in links_of(page) if not link.exists()] == []


@pytest.mark.parametrize("page", [path.name for path in MANUAL if path.parent.name == "guides"])
def test_a_guide_opens_with_a_program_and_ends_with_one_table_of_limits(page):
    opening, *_, last = PAGES[page].split("\n## ")
    assert "```" in opening
    assert re.fullmatch(r"Limits\n\n(\|.*\n)+", last)


def test_the_written_pages_stay_short_enough_to_finish():
    assert sum(len(PAGES[path.name].split()) for path in MANUAL if path.name not in GENERATED) <= 32_000
