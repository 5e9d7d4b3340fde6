"""A policy as C. tests/conformance tries every algorithm."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from in_c import CORTEX_M4, STRICT, InC, run
from torch import nn

import canter
from canter.accel.cpu.compiler import find_compiler
from canter.accel.lower.loops import RULES
from canter.core.seeds import derive_generator

EXAMPLES = Path(__file__).parents[2] / "examples"
NESTED = spaces.Dict(
    {
        "camera": spaces.Box(0, 255, (40, 40, 3), np.uint8),
        "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4])]),
        "lamps": spaces.MultiBinary(2),
        "speed": spaces.Box(-9, 9, ()),
    }
)
MIXED = spaces.Dict(
    {
        "gears": spaces.MultiDiscrete([2, 3], start=[1, -1]),
        "order": spaces.Box(0, 1000, (2,), np.int32),
        "push": spaces.Box(-3, 7, (2, 1)),
    }
)
ALL = [1] * 5


@pytest.fixture(scope="module")
def everything(train_briefly):
    return train_briefly("ppo", NESTED, MIXED, 5, memory="lstm", frame_stack=2).path


@pytest.fixture(scope="module")
def plain(train_briefly):
    return train_briefly("ppo", env="CartPole-v1", hidden=(64, 64)).path


def episodes_of(policy, obs_space, masks=lambda step: None, count=8):
    """Steps for `InC`, and the live policy's actions."""
    steps, actions = [], []
    obs_space.seed(0)
    for step in range(count):
        if is_first := step % 5 == 0:
            policy.reset()
        obs = obs_space.sample()
        steps.append((is_first, policy.codec.encode(obs), masks(step)))
        action = policy(obs, masks(step))
        actions.append(np.concatenate([*map(np.ravel, action.values() if isinstance(action, dict) else [action])]))
    return steps, actions


@pytest.mark.long
def test_images_categories_masks_and_memory_are_right_and_portable(everything):
    policy = canter.load(everything)
    in_c = InC(canter.export(policy, "policy.c"))
    in_c.assert_portable(*episodes_of(policy, NESTED, lambda step: np.roll([1, 1, 1, 1, 0], step)))
    assert sorted(path.name for path in Path().glob("policy*")) == ["policy.c", "policy.h"]
    assert re.findall("#include (.*)", Path("policy.c").read_text() + Path("policy.h").read_text()) == [
        "<math.h>",
        '"policy.h"',
    ]


def test_the_header_gives_the_order_and_the_sizes(everything):
    result = canter.export(everything, "robot.c")
    macros = {name.removeprefix("ROBOT_"): value for name, value in InC(result).macros.items()}
    starts = [macros[f"OBS_{name}_START"] for name in ("CAMERA", "LAMPS", "PAIR_0", "PAIR_1", "SPEED")]
    assert (starts, macros["OBS_SIZE"]) == ([0, 4800, 4802, 4803, 4805], 4806)
    assert [macros[f"ACTION_{name}_START"] for name in ("GEARS", "ORDER", "PUSH")] == [0, 2, 4]
    assert (macros["MASK_SIZE"], macros["ACTION_SIZE"], result.inputs["camera"]) == (5, 6, (40, 40, 3))
    assert '"gears" [2]: whole numbers, 1 to 2, -1 to 1.' in result.header.read_text()


def test_bad_input_gets_its_code_and_changes_neither_memory_nor_action(everything):
    policy = canter.load(everything)
    in_c, (steps, actions) = InC(canter.export(policy, "policy.c")), episodes_of(policy, NESTED, lambda _: ALL, 2)
    good = steps[1][1]
    bad = [
        ({"speed": np.nan}, ALL, "NOT_FINITE"),
        ({"speed": -np.inf}, ALL, "NOT_FINITE"),
        ({"pair.0": np.nan}, ALL, "NOT_FINITE"),
        ({}, [1, 1, 0, 0, 0], "EMPTY_MASK"),
        *(({"pair.0": value}, ALL, "OUT_OF_RANGE") for value in (2, -2, 0.5, 1e30)),
        ({"camera": good["camera"] / 255}, ALL, "OUT_OF_RANGE"),
        ({"lamps": [0, 2]}, ALL, "OUT_OF_RANGE"),
    ]
    tried = [steps[0], *((False, good | change, mask) for change, mask, _ in bad), steps[1]]
    statuses, found = in_c.play(tried, "gcc", "-fsanitize=undefined,float-cast-overflow")
    assert statuses == [0, *(in_c.macros[f"POLICY_{code}"] for *_, code in bad), 0]
    assert 0 not in statuses[1:-1]
    np.testing.assert_allclose(found, [actions[0]] * (1 + len(bad)) + [actions[1]], atol=1e-4)


def test_a_mask_is_neither_passed_over_nor_assumed(everything, plain):
    canter.export(everything, "masked.c"), canter.export(plain, "plain.c")
    Path("main.c").write_text("""
        #include "masked.c"
        #include "plain.c"
        static float obs[MASKED_OBS_SIZE], memory[MASKED_MEMORY_SIZE], action[MASKED_ACTION_SIZE];
        static unsigned char mask[] = {1, 1, 1, 1, 1};
        int main(void) {
            return masked_act(obs, mask, memory, action) || plain_act(obs, 0, 0, action) ||
                masked_act(obs, 0, memory, action) != MASKED_BAD_ARGUMENT ||
                masked_act(obs, mask, 0, action) != MASKED_BAD_ARGUMENT ||
                plain_act(obs, mask, 0, action) != PLAIN_BAD_ARGUMENT;
        }
    """)
    run(*find_compiler().command, *STRICT, "main.c", "-o", "main.exe", "-lm")  # As one unit, as game engines build.
    run(Path("main.exe").resolve())


def test_a_sampling_policy_takes_its_noise_after_the_observation(train_briefly):
    obs_space = spaces.Box(-1, 1, (2,))
    policy = canter.load(train_briefly("sac", obs_space, spaces.Box(-2, 4, (2,))).path, sample=True, seed=5)
    in_c, (steps, actions) = InC(canter.export(policy, "policy.c")), episodes_of(policy, obs_space)
    normal = derive_generator(5, "policy", "normal").standard_normal
    assert in_c.macros["POLICY_OBS_NOISE_NORMAL_START"] == 2
    in_c.assert_acts([(a, b | {"noise.normal": normal(2, np.float32)}, c) for a, b, c in steps], actions)


def test_the_header_names_the_columns_and_labels_of_logged_data():
    logs = {"zeta": np.arange(20.0), "a": np.arange(20.0) % 3, "kind": ["u", "v"] * 10, "action": ["go", "stop"] * 10}
    for obs, expected in ((["zeta", "a"], 'the columns "zeta", "a"'), (["a", "kind"], 'among "u", "v"')):
        columns = {"obs": obs, "episode": "a"}
        run = canter.train(
            "bc", data=pd.DataFrame(logs).sort_values("a"), columns=columns, updates=2, eval_every_steps=0
        )
        header = canter.export(run.policy, "policy.c").header.read_text()
        assert expected in header
        assert 'among "go", "stop"' in header


@pytest.mark.parametrize("name", ["padded", "masked"])
def test_a_transformer_acts_as_it_learns(train_briefly, name):
    policy = train_briefly("ppo", spaces.Box(-1, 1, (6, 4)), encoder=ENCODERS[name]).policy
    encoder = next(each for each in policy.agent.modules() if isinstance(each, ENCODERS[name]))
    learning = encoder.train()(leaves := {"obs": torch.rand(2, 6, 4)})
    with torch.no_grad():
        torch.testing.assert_close(encoder.eval()(leaves), learning)


def test_users_names_stay_text(train_briefly):
    keys = ["*/ int x = ; /*", "a b", "a-b", "size", "??/", "ends\\", "line\n#error no", "温度", "9"]
    obs_space = spaces.Dict({key: spaces.Box(0, 1, (1,)) for key in keys})
    policy = train_briefly("ppo", obs_space, spaces.Dict({"*/": spaces.Discrete(4)})).policy
    in_c = InC(canter.export(policy, "2nd try-é.c"))
    in_c.assert_acts(*episodes_of(policy, obs_space))
    assert in_c.name == "policy_2nd_try"
    assert sorted(value for name, value in in_c.macros.items() if re.search("_OBS_.*_START", name)) == [*range(9)]


@pytest.mark.parametrize("name", ['say "hi".c', "math.c", "a??.c"])
def test_a_name_that_c_cannot_include_is_refused(name):
    with pytest.raises(canter.CanterError, match="cannot include"):
        canter.export("absent", name)


@pytest.mark.parametrize("own", ["main.c", "main.h"])
def test_only_an_export_is_replaced(plain, own):
    Path(own).write_text("int main(void);")
    with pytest.raises(canter.CanterError, match=f"{own} exists and is not an export"):
        canter.export(plain, "main.c")
    assert [path.read_text() for path in Path().iterdir()] == ["int main(void);"]
    assert canter.export(plain, "policy.c") == canter.export(plain, "policy.c")


def encoder_of(make, forward):
    class Net(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.layer = make()

        def forward(self, leaves):
            return forward(self.layer, leaves["obs"])

    return Net


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2)


def usual_cnn():
    layers = nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.GELU(), nn.MaxPool2d(2), nn.AvgPool2d(2, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def rarer_layers():
    layers = nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.PReLU(), nn.Hardswish()
    pools = nn.AdaptiveAvgPool2d(4), nn.AdaptiveMaxPool2d(2)
    return nn.Sequential(*layers, *pools, nn.CELU(), nn.Flatten(), nn.GLU(), nn.Hardsigmoid())


def masked(layers, x):
    """The first steps are padding, so under a causal mask they may see nothing."""
    first, second = layers.layers
    padding, ahead = ~PADDING.expand(x.shape[0], 6), torch.ones(6, 6, dtype=torch.bool).triu(1)
    x = second(first(x, ahead, padding), torch.arange(36.0).view(6, 6) / 9)
    return first.self_attn(x, x, x, padding, attn_mask=ahead, need_weights=False)[0].mean(1)


def shifted(layer, x):
    image = F.pad(layer(x[:, None]), (2, 2, 2, 2), "replicate")
    grid = x[:, :, None, :2].expand(-1, -1, 3, -1) + torch.arange(3.0)[:, None] / 4
    return F.max_pool2d(F.grid_sample(image, grid, align_corners=False), 2, ceil_mode=True).flatten(1)


PADDING = torch.arange(6) >= 3
ENCODERS = {
    "transformer": encoder_of(transformer, lambda layer, x: layer(x).mean(1)),
    "padded": encoder_of(
        transformer, lambda layer, x: layer(x, src_key_padding_mask=PADDING.expand(x.shape[0], 6)).mean(1)
    ),
    "masked": encoder_of(transformer, masked),
    "shifted": encoder_of(lambda: nn.Conv2d(1, 2, 1), shifted),
    "rarer": encoder_of(rarer_layers, lambda layer, x: layer(x[:, None])),
    "causal": encoder_of(nn.Identity, lambda _, x: F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, -1]),
    "cnn": encoder_of(usual_cnn, lambda layer, x: layer(x[:, None])),
    "conv1d": encoder_of(lambda: nn.Conv1d(6, 3, 2), lambda layer, x: layer(x).flatten(1)),
    "lstm": encoder_of(lambda: nn.LSTM(4, 5, batch_first=True), lambda layer, x: layer(x)[0][:, -1]),
    "scan": encoder_of(
        nn.Identity, lambda _, x: canter.scan(lambda s, y: (s / 2 + y, None), x[:, 0], x.movedim(1, 0))[0]
    ),
}


@pytest.mark.parametrize("suffix", [".c", ".onnx"])
@pytest.mark.parametrize(
    "name", [name if name == "padded" else pytest.param(name, marks=pytest.mark.long) for name in ENCODERS]
)
def test_stock_layers_are_exported(train_briefly, name, suffix):
    obs_space = spaces.Box(-1, 1, (6, 4))
    policy = train_briefly("ppo", obs_space, spaces.Box(-1, 1, (2,)), encoder=ENCODERS[name]).policy
    result = canter.export(policy, f"policy{suffix}")
    assert result.checked > 16
    assert torch.backends.mha.get_fastpath_enabled()
    if suffix == ".c":
        InC(result).assert_acts(*episodes_of(policy, obs_space))


class Gambler(canter.agents.SAC):
    def act(self, obs, random, greedy):
        x = obs.leaves["obs"].flatten(1)
        alpha, beta = F.softplus(x[:, :1]) + 1, F.softplus(x[:, 1:2]) + 1
        share, policy = random.beta(alpha, beta), torch.distributions.Beta(alpha, beta)
        whole = random.integers(3, x.shape[:1]) + random.categorical(x) + random.permutation(3, x.shape[:1])[:, 0]
        return canter.Decision((share - policy.mean + whole[:, None]) / 8, extras={"log_prob": policy.log_prob(share)})


@pytest.mark.parametrize("suffix", [".c", pytest.param(".onnx", marks=pytest.mark.long)])
def test_every_kind_of_draw_is_exported(train_briefly, suffix):
    policy = train_briefly(Gambler, action=spaces.Box(-1, 1), warmup_steps=0, random_steps=0).policy
    assert canter.export(policy, f"policy{suffix}", sample=True).checked > 16
    assert torch.distributions.Distribution._validate_args


@pytest.mark.parametrize(
    ("forward", "finding"),
    [
        (lambda _, x: torch.special.i0e(x), "no C for special_i0e"),
        (lambda _, x: x + torch.randn_like(x), r"PyTorch's generator \(randn_like\)"),
        (lambda _, x: x * x[0, 0].item(), "into a Python value"),
    ],
)
def test_an_operation_that_cannot_be_written_is_named_and_nothing_is_written(train_briefly, forward, finding):
    policy = train_briefly("sac", action=spaces.Box(-1, 1), encoder=encoder_of(nn.Identity, forward)).policy
    with pytest.raises(canter.CanterError, match=f"cannot be written as C, because.*{finding}"):
        canter.export(policy, "policy.c")
    assert not list(Path().iterdir())


def test_c_that_does_not_act_as_the_policy_is_not_written(train_briefly, monkeypatch):
    policy = train_briefly("sac", action=spaces.Box(-1, 1)).policy
    monkeypatch.setitem(RULES, "tanh", lambda b, out, x: b.map("tanh_({0}) + 0.001f", x, out=out))
    with pytest.raises(canter.CanterError, match="does not act as the policy does"):
        canter.export(policy, "policy.c")
    assert not list(Path().iterdir())


def test_what_a_float_cannot_hold_is_refused(train_briefly):
    policy = train_briefly("dqn", action=spaces.Discrete(2, start=2**24)).policy
    with pytest.raises(canter.CanterError, match="'action' has values too large"):
        canter.export(policy, "policy.c")


def test_without_a_compiler_nothing_unchecked_is_written(plain, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(canter.CanterError, match=r"checked by running it.*canter\[compiler\]"):
        canter.export(plain, "policy.c")
    assert not list(Path().iterdir())


def test_a_build_that_would_drop_the_checks_for_nan_fails(plain):
    canter.export(plain, "policy.c")
    done = subprocess.run([*find_compiler().command, "-ffast-math", "-c", "policy.c"], capture_output=True, text=True)
    assert "Build it without -ffast-math" in done.stderr


@pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs arm-none-eabi-gcc")
def test_a_small_policy_fits_a_microcontroller_and_needs_only_the_maths_library(plain):
    canter.export(plain, "policy.c")
    run("arm-none-eabi-gcc", *CORTEX_M4, *STRICT, "-c", "policy.c")
    code, data, zeros = map(int, run("arm-none-eabi-size", "policy.o").split()[6:9])
    assert (code < 20_000, data, zeros) == (True, 0, 0)
    needed = set(run("arm-none-eabi-nm", "--undefined-only", "--just-symbols", "policy.o").decode().split())
    assert needed <= {"expf", "logf", "tanhf", "fabsf", "memset", "memcpy", "__aeabi_l2f"}


@pytest.mark.skipif(os.name != "posix", reason="It starts POSIX threads.")
@pytest.mark.long
def test_threads_do_not_share_a_large_policys_working_memory(everything):
    assert "static memory" in canter.export(everything, "policy.c").header.read_text()
    Path("main.c").write_text("""
        #include <pthread.h>
        #include "policy.h"
        static void *act_often(void *brightness) {
            float obs[POLICY_OBS_SIZE] = {0}, action[POLICY_ACTION_SIZE], first = 0;
            for (int i = 0; i < POLICY_OBS_CAMERA_COUNT; i++) obs[i] = *(float *)brightness;
            for (int i = 0; i < 500; i++) {
                float memory[POLICY_MEMORY_SIZE] = {0};
                if (policy_act(obs, (unsigned char[]){1, 1, 1, 1, 1}, memory, action)) return brightness;
                if (i && action[POLICY_ACTION_PUSH_START] != first) return brightness;
                first = action[POLICY_ACTION_PUSH_START];
            }
            return 0;
        }
        int main(void) {
            pthread_t other;
            void *theirs;
            pthread_create(&other, 0, act_often, &(float){255});
            void *own = act_often(&(float){0});
            return pthread_join(other, &theirs) || own || theirs;
        }
    """)
    run(*find_compiler().command, "-O1", "-pthread", "main.c", "policy.c", "-o", "main", "-lm")
    run("./main")


@pytest.mark.long
def test_the_example_balances_the_pole():
    canter.export(canter.train("ppo", "CartPole-v1", steps=40_000, eval_every_steps=0, progress=False).path, "policy.c")
    run(*find_compiler().command, *STRICT, "-I.", EXAMPLES / "cartpole.c", "policy.c", "-o", "cartpole.exe", "-lm")
    assert run(Path("cartpole.exe").resolve()).split()[-2:] == [b"500", b"steps."]
