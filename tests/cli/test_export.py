import onnx
import pytest


@pytest.mark.long
def test_a_sampling_policy_takes_one_more_input(canter):
    canter("train ppo CartPole-v1 TINY --out run")
    done = canter("export run plain.onnx")
    assert done.status == 0
    assert canter("export --sample run sampling.onnx").status == 0
    plain, sampling = ([each.name for each in onnx.load(name).graph.input] for name in ("plain.onnx", "sampling.onnx"))
    assert set(plain) < set(sampling)
    assert all(name in done.out for name in plain)
    assert "obs [batch, 4] float32" in done.out
    assert "action [batch] int64" in done.out
