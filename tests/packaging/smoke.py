"""A user's first minutes, in a Python that has Canter's wheel. `install.sh` runs it, outside the checkout."""

import importlib
import importlib.util
import platform
import sys
import sysconfig
from pathlib import Path

import canter
from canter.cli import main
from canter.core.errors import why_left_out

MODULES_OF_EXTRAS = [
    *("Box2D", "mujoco", "ale_py", "minatar", "dm_control", "shimmy", "av", "pygame", "minigrid"),
    *("onnx", "onnxruntime", "pettingzoo", "mpe2", "optuna", "distributed", "minari", "h5py", "ziglang"),
    *("onnxscript", "wandb", "mlflow"),
]
EXTRA_OF = {"Box2D": "box2d", "dm_control": "dm-control", "shimmy": "dm-control"}  # Those that a marker may leave out.


def files_in(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


class WhollyCompiled(canter.Callback):
    """Without its C headers a run would only warn, and go on eagerly."""

    def on_end(self, training):
        assert training.engine.accelerator.programs
        assert not training.engine.accelerator.fallbacks


installed = Path(canter.__file__).parent
assert installed.is_relative_to(sysconfig.get_path("purelib")), f"{installed} is not the installed wheel"
missing = files_in(Path(__file__).parents[2] / "src/canter") - files_in(installed)
assert not missing, f"The wheel lacks {missing}"

for module in MODULES_OF_EXTRAS:
    is_left_out = why_left_out(EXTRA_OF.get(module, ""), sys.version_info[:2], sys.platform, platform.machine())
    if sys.argv[1:] == ["all"] and not is_left_out:
        importlib.import_module(module)
    else:
        assert importlib.util.find_spec(module) is None, f"{module} came with the core"

run = canter.train("ppo", "CartPole-v1", steps=20_000, compile="on", out="runs/first", callbacks=[WhollyCompiled()])
assert 'preset = "CartPole-v1"' in (run.path / "config.toml").read_text()
assert (run.path / "curve.png").exists()
assert canter.evaluate(canter.load(run.path), "CartPole-v1", episodes=5).mean > 100  # Chance scores about 22.
assert main(["eval", "runs/first", "--episodes", "2"]) == 0
assert main(["report", "runs"]) == 0
