"""Every algorithm can be looked into."""

import numpy as np
import pandas as pd
import pytest
from outcomes import no_stray_warnings

pytestmark = [no_stray_warnings, pytest.mark.long]


def test_each_trained_layer_has_its_gradient_logged_alike_when_compiled_and_a_batch_has_features(subject):
    if subject.tabular:
        pytest.skip("A table has neither.")
    env = subject.recall(nested=False, masked=False)
    settings = {"steps": 96, "lr": 1e-3, "log_every_steps": 96, "log_gradients": True}
    eager, compiled = (subject.train(env, compile=each, **settings) for each in ("off", "on"))
    expected, found = (run.metrics.filter(like="grad_norm/").dropna() for run in (eager, compiled))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-2, atol=1e-4)
    assert expected.to_numpy().max() > 0
    layers = {name.removeprefix("grad_norm/") for name in found}
    stepped = {weight for each in eager.agent.modules() for weight in getattr(each, "weights", ())}
    names = [name for name, weight in eager.agent.named_parameters() if weight in stepped]
    assert [name for name in names if not {name, name.rpartition(".")[0]} & layers] == []

    observations = [env().reset(seed=seed)[0] for seed in range(3)]
    batch = eager.policy.inspect_batch(observations, features=True)
    assert batch["features"].ndim == 2
    for name, value in eager.policy.inspect(observations[2], features=True).items():
        np.testing.assert_allclose(batch[name][2], value, rtol=1e-4, atol=1e-5)
