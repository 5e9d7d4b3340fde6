"""A run in bfloat16."""

import gymnasium
import numpy as np
import pytest
import torch
from outcomes import StopAt, assert_same_run
from quick import train

import canter
from canter.core.errors import CanterWarning
from canter.envs.probes import CueMatching
from canter.training import choices

LARGE = {"hidden": (256, 256), "batch_size": 64, "rollout_steps": 32, "steps": 128}


@pytest.mark.filterwarnings("ignore:.*is emulated")
def test_it_changes_only_learning_and_is_kept_on_resuming():
    with pytest.warns(CanterWarning, match="bfloat16.* is emulated"):
        unbroken = train("unbroken", precision="bfloat16", **LARGE)
    train("broken", precision="bfloat16", callbacks=[StopAt(80)], **LARGE)
    with pytest.raises(canter.CanterError, match="precision"):
        train("broken", precision="float32", **LARGE)
    assert_same_run(unbroken.path, train("broken", precision="bfloat16", **LARGE).path)
    plain = train("plain", **LARGE)
    weights = [torch.nn.utils.parameters_to_vector(run.agent.parameters()) for run in (unbroken, plain)]
    assert weights[0].dtype == torch.float32
    assert 0 < (weights[0] - weights[1]).abs().mean() < 1e-4
    before_learning = [run.episodes.query("step <= 64") for run in (unbroken, plain)]
    assert len(before_learning[0])
    assert before_learning[0].equals(before_learning[1])


@pytest.mark.filterwarnings("error")
def test_only_emulation_is_warned_of(monkeypatch):
    compiled, eager = (choices.EngineChoices("cpu", 1, compiled) for compiled in (True, False))
    monkeypatch.setattr(choices, "is_native", lambda device: False)
    choices.check_precision("float32", compiled)
    with pytest.warns(CanterWarning, match="no AVX-512 BF16"):
        choices.check_precision("bfloat16", compiled)
    monkeypatch.setattr(choices, "is_native", lambda device: True)
    choices.check_precision("bfloat16", compiled)
    with pytest.warns(CanterWarning, match="not compiled"):
        choices.check_precision("bfloat16", eager)


@pytest.mark.filterwarnings("ignore:.*is emulated", "error:.*runs eagerly")
@pytest.mark.long
def test_a_compiled_run_on_images_resumes_to_the_bit_with_two_threads():
    def pictures():
        return CueMatching(gymnasium.spaces.Box(0, 255, (44, 44, 4), np.uint8), gymnasium.spaces.Discrete(2))

    settings = {"env": pictures, "steps": 96, "precision": "bfloat16", "compile": "on", "threads": 2, "shared": True}
    unbroken = train("unbroken", **settings)
    train("broken", callbacks=[StopAt(50)], **settings)
    assert_same_run(unbroken.path, train("broken", **settings).path)
