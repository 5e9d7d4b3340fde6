import copy
import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from canter.core.errors import EnvError, FormatError, SettingError
from canter.envs.codec.codec import Codec
from canter.envs.codec.spaces import walk
from canter.envs.options import EnvOptions
from canter.envs.probes import CueMatching
from canter.envs.random_actions import random_parts
from canter.envs.stepping.writer import StepWriter

SHAPES = [(), (1,), (3,), (2, 3), (2, 1, 2), (8, 9), (3, 5, 5), (6, 6, 2)]
UNIT = Box(-1, 1, (2,))


def random_box(rng):
    shape = SHAPES[rng.integers(len(SHAPES))]
    dtype = np.dtype(rng.choice(["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"]))
    if dtype.kind == "b":
        return Box(0, 1, shape, dtype)
    if dtype.itemsize == 1:
        return Box(0, int(rng.choice([3, np.iinfo(dtype).max])), shape, dtype)
    scale = 100 if dtype == np.float16 else 10 ** rng.integers(0, 9)
    low = np.asarray(rng.normal(size=shape) * scale, dtype)
    high = np.asarray(low + rng.choice([0, 1e-9, 0.3, 5], size=shape) * scale, dtype)
    if dtype.kind == "f":
        low[rng.random(shape) < 0.1], high[rng.random(shape) < 0.1] = -np.inf, np.inf
    return Box(low, high, shape, dtype)


def random_space(rng, depth=0):
    kind = rng.integers(7 if depth < 3 else 5)
    shape = SHAPES[rng.integers(1, 5)]
    if kind == 2:
        return Discrete(int(rng.integers(1, 9)), start=int(rng.integers(-5, 5)))
    if kind == 3:
        dtype = rng.choice(["int8", "int64"])
        return MultiDiscrete(rng.integers(1, 6, shape), dtype=dtype, start=rng.integers(-3, 3, shape))
    if kind == 4:
        return MultiBinary(shape)
    if kind < 2:
        return random_box(rng)
    members = [random_space(rng, depth + 1) for _ in range(rng.integers(1, 4))]
    keys = rng.permutation(["a", "b", "a.b", "0", "é ü"]).tolist()
    return Tuple(members) if kind == 5 else Dict(list(zip(keys, members, strict=False)))


def at(tree, path):
    return at(tree[path[0]], path[1:]) if path else tree


def reversed_keys(tree):
    if isinstance(tree, dict):
        return {key: reversed_keys(tree[key]) for key in reversed(tree)}
    return tuple(map(reversed_keys, tree)) if isinstance(tree, tuple) else tree


def codec_of(observation_space=UNIT, action_space=UNIT, masked=False, **options):
    return Codec.from_spaces(observation_space, action_space, EnvOptions(**options), masked)


def test_encoding_loses_nothing_beyond_float32_rounding():
    for seed in range(200):
        space = random_space(np.random.default_rng(seed))
        space.seed(seed)
        codec, obs = codec_of(space), space.sample()
        encoded = codec.encode(reversed_keys(obs))
        writer = StepWriter(codec, 2, EnvOptions())
        writer.write_reset(1, obs, {})
        for (path, _), leaf in zip(walk(space), codec.spaces.leaves, strict=True):
            array, raw = encoded[leaf.name], np.asarray(at(obs, path))
            assert (array.shape, array.dtype) == (raw.shape, leaf.dtype)
            assert array.tolist() == (raw.astype(np.float32) if leaf.dtype == "float32" else raw).tolist()
            assert writer.time_step.obs[leaf.name][1].tolist() == array.tolist()


def test_every_decoded_action_is_in_its_space_even_at_the_bounds():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        space = random_space(rng)
        codec = Codec.from_json(json.loads(json.dumps(codec_of(action_space=space).to_json())))
        parts = random_parts(codec.spaces, rng)
        for part in codec.spaces.parts:
            last = np.add(part.starts, part.sizes) - 1
            edges = np.array([part.low, part.high] if part.kind == "number" else [part.starts, last])
            edges = np.where(np.isfinite(edges), edges, parts[part.name].ravel()).astype(part.dtype)
            parts[part.name] = np.concatenate([parts[part.name], edges.reshape(2, *part.shape)])
        for index in range(3):
            action = codec.decode(parts, index)
            assert space.contains(action), (seed, index)
            for (path, end), part in zip(walk(space), codec.spaces.parts, strict=True):
                value = at(action, path)
                if isinstance(end, Discrete):
                    assert type(value) is int
                else:
                    assert (type(value), value.dtype, value.shape) == (np.ndarray, end.dtype, end.shape)
                    assert not np.shares_memory(value, parts[part.name])
                tolerance = 0.5 if part.kind == "number" and end.dtype.kind != "f" else 0
                np.testing.assert_allclose(np.float64(value), parts[part.name][index], rtol=1e-3, atol=tolerance + 1e-7)


def test_cue_matching_can_be_solved_in_any_spaces():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        env = CueMatching(random_space(rng), random_space(rng))
        obs, _ = env.reset(seed=seed)
        assert env.observation_space.contains(obs)
        assert env.step(env.best_action())[1:3] == (1.0, True)


def test_a_codec_survives_json():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        codec = codec_of(random_space(rng), random_space(rng), masked=seed % 2 == 0)
        assert Codec.from_json(json.loads(json.dumps(codec.to_json(), allow_nan=False))) == codec


def test_damaged_json_is_refused_or_still_describes_usable_spaces():
    picture = Box(0, 255, (8, 8, 3), np.uint8)
    action_space = Dict(a=Tuple([Discrete(2), Box(0.1, 0.1, (1,), np.float64)]), b=MultiBinary(2))
    whole = codec_of(Dict(x=UNIT, y=Discrete(3), z=picture), action_space, masked=True).to_json()
    junk = [None, -1, 0, 10**12, 10**400, 1.5, float("nan"), "", "object", [], [-1], [[1]], [2**40] * 3, {}, True]
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        data = holder = copy.deepcopy(whole)
        while True:
            key = list(holder)[rng.integers(len(holder))] if isinstance(holder, dict) else rng.integers(len(holder))
            if not isinstance(holder[key], dict | list) or not holder[key] or rng.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = junk[rng.integers(len(junk))]
        try:
            codec = Codec.from_json(data)
        except FormatError:
            refused += 1
        else:
            StepWriter(codec, 1, EnvOptions())
            codec.decode(random_parts(codec.spaces, rng), 0)
    assert 1000 < refused < 1500


@pytest.mark.parametrize("shape", [[2**20, 2**20], [2**24] * 30, [1] * 1000])
def test_absurd_sizes_are_refused(shape):
    data = codec_of().to_json()
    data["observation"][0]["shape"] = shape
    with pytest.raises(FormatError, match="absurd"):
        Codec.from_json(data)


def test_a_space_too_large_to_store_is_refused_at_the_start():
    with pytest.raises(EnvError, match="10,000,000,000 values"):
        codec_of(Discrete(10**10))


@pytest.mark.parametrize(
    ("space", "kind", "dtype", "channels_last", "bounds"),
    [
        (Box(0, 255, (4, 84, 84), np.uint8), "image", "uint8", False, (0, 255)),
        (Box(0, 255, (210, 160, 3), np.uint8), "image", "uint8", True, (0, 255)),
        (Box(0, 255, (3, 20, 30), np.uint8), "image", "uint8", False, (0, 255)),
        (Box(0, 255, (32, 20), np.uint8), "image", "uint8", False, (0, 255)),
        (Box(0, 1, (10, 10, 10), bool), "image", "uint8", True, (0, 1)),
        (Box(-1, 1, (1, 16, 16)), "image", "float32", False, (-1, 1)),
        (Box(-np.inf, np.inf, (3, 16, 16)), "number", "float32", False, None),
        (Box(0, np.arange(1, 76, dtype=np.float32).reshape(3, 5, 5)), "number", "float32", False, None),
        (Box(0, 1, (16, 16)), "number", "float32", False, None),
        (Box(0, 255, (4, 128), np.uint8), "number", "float32", False, None),
        (Box(0, 9, (2, 2, 2), np.uint8), "number", "float32", False, None),
        (Box(0, 9, (5, 5, 3), np.int64), "number", "float32", False, None),
        (Box(0, 1, (5,), bool), "binary", "uint8", False, None),
        (MultiBinary((5, 5, 2)), "binary", "uint8", False, None),
    ],
)
def test_what_is_taken_for_an_image(space, kind, dtype, channels_last, bounds):
    (leaf,) = codec_of(space).spaces.leaves
    assert (leaf.kind, leaf.dtype, leaf.channels_last, leaf.bounds) == (kind, dtype, channels_last, bounds)


def test_layouts_override_the_guess():
    space = Dict(a=Box(0, 255, (8, 8, 3), np.uint8), b=Box(0, 255, (8, 8, 3), np.uint8), c=Box(-np.inf, 0, (2, 2, 2)))
    a, b, c = codec_of(space, layouts={"a": "vector", "b": "channels_first", "c": "channels_last"}).spaces.leaves
    assert [(leaf.kind, leaf.channels_last) for leaf in (a, b, c)] == [
        ("number", False),
        ("image", False),
        ("image", True),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_keys": ("prise",)}, "Did you mean 'price'"),
        ({"critic_only": ("stat",)}, "Did you mean 'state'"),
        ({"layouts": {"prices": "vector"}}, "Did you mean 'price'"),
        ({"layouts": {"price": "channel_last"}}, "Did you mean 'channels_last'"),
        ({"layouts": {"price": "channels_last"}}, "2 or 3 axes"),
        ({"drop_keys": "price"}, "not one string"),
        ({"drop_keys": ("price",), "critic_only": ("state",)}, "nothing to observe"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SettingError, match=message):
        codec_of(Dict(price=UNIT, state=Dict(x=UNIT)), **options)


@pytest.mark.parametrize("ragged", [Sequence(UNIT), Graph(UNIT, None)])
def test_a_set_without_a_capacity_is_refused_until_dropped(ragged):
    space = Dict(x=UNIT, extra=Dict(note=ragged))
    with pytest.raises(SettingError, match=r"drop_keys=\('extra.note',\)"):
        codec_of(space)
    assert list(codec_of(space, drop_keys=("extra",)).encode({"x": [0, 1]})) == ["x"]
    with pytest.raises(EnvError, match="not an array of fixed size"):
        codec_of(action_space=space)


def test_the_policy_does_without_critic_only_keys():
    codec = codec_of(Dict(x=UNIT, state=Tuple([UNIT, Discrete(2)]), state2=UNIT), critic_only=("state",))
    obs = {"x": [0, 1], "state2": [1, 1]}
    assert set(codec.encode(obs, policy_only=True)) == {"x", "state2"}
    with pytest.raises(EnvError, match=r"'state\.0' is missing"):
        codec.encode(obs)


def test_integer_actions_are_choices_only_when_few():
    (few,) = codec_of(action_space=Box(-2, 2, (2,), np.int32)).spaces.parts
    assert (few.kind, few.sizes, few.starts) == ("choice", (5, 5), (-2, -2))
    codec = codec_of(action_space=Box(-1000, 1000, (2,), np.int32))
    assert codec.decode({"action": np.float32([[2.6, -7.7]])}, 0).tolist() == [3, -8]


def test_the_largest_float32_means_no_bound():
    largest = np.finfo(np.float32).max
    assert not codec_of(action_space=Box(-largest, largest, (1,))).spaces.bounded


MIXED = Dict(a=Discrete(2), b=UNIT, c=MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (Discrete(3), [0, 1, 1], [0, 1, 1]),
        (Discrete(3), np.array([0.0, 1.0, 0.0]), [0, 1, 0]),
        (Discrete(5000), np.arange(5000) == 4999, np.arange(5000) == 4999),
        (MultiDiscrete([2, 3]), (np.int8([1, 0]), np.int8([0, 0, 1])), [1, 0, 0, 0, 1]),
        (MultiDiscrete([[1, 2], [2, 1]]), (([1], [0, 1]), ([1, 0], [1])), [1, 0, 1, 1, 0, 1]),
        (MultiBinary(2), np.array([[1, 0], [1, 1]]), [1, 0, 1, 1]),
        (MIXED, {"c": ([0, 1], [1, 0, 0]), "b": None, "a": [1, 0]}, [1, 0, 0, 1, 1, 0, 0]),
        (MIXED, {"a": [0, 1]}, [0, 1, 1, 1, 1, 1, 1]),
        (MIXED, np.int8([1, 0, 0, 1, 1, 0, 0]), [1, 0, 0, 1, 1, 0, 0]),
        (Tuple([Discrete(2), UNIT, Discrete(1)]), ([0, 1], None, None), [0, 1, 1]),
        (Tuple([Discrete(2), UNIT, Discrete(1)]), [0, 1, 1], [0, 1, 1]),
    ],
)
def test_every_form_of_mask(space, mask, expected):
    flags = codec_of(action_space=space, masked=True).encode_mask(mask)
    assert flags.dtype == bool
    assert flags.tolist() == list(map(bool, expected))


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Discrete(3), np.zeros(3, bool), "all false"),
        (MultiDiscrete([2, 2]), np.int8([1, 1, 0, 0]), "all false"),
        (Discrete(3), [1, 1], "2 flags where 3"),
        (Discrete(3), np.int8([0, 1, 2]), "holds 2"),
        (Discrete(2), [0, -np.inf], "holds -inf"),
        (MultiBinary(3), [1, 1, 1], "two for each bit"),
        (MIXED, {"z": [1, 1]}, "key 'z'"),
    ],
)
def test_bad_masks_are_refused(space, mask, message):
    with pytest.raises(EnvError, match=message):
        codec_of(action_space=space, masked=True).encode_mask(mask)


def test_a_mask_key_is_a_leaf_only_when_masks_are_ignored():
    space, obs = Dict(x=UNIT, action_mask=MultiBinary(2)), {"x": [0, 0], "action_mask": [0, 1]}
    obeying, ignoring = codec_of(space, Discrete(2)), codec_of(space, Discrete(2), masks=False)
    assert (list(obeying.encode(obs)), obeying.mask_in(obs)) == (["x"], [0, 1])
    assert (set(ignoring.encode(obs)), ignoring.mask_in(obs)) == ({"x", "action_mask"}, None)
