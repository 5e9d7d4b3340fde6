"""Draws that are made ahead are those of a plain generator."""

import copy

import numpy as np
import pytest

from canter.core.random import Random
from canter.core.seeds import derive_generator


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("interruption", [None, "save", "resume", "copy"])
def test_draws_of_any_sizes_and_their_state_are_a_plain_generators(kind, interruption):
    random, plain = Random(3, "test"), derive_generator(3, "test", kind)
    draw = plain.standard_normal if kind == "normal" else plain.random
    for shape in [(), (0, 2), (3, 2), (1017,), (1024,), (5,), (3000,), (1023,), (2,), (1022,), (1, 1)]:
        np.testing.assert_array_equal(getattr(random, kind)(shape), draw(shape, np.float32), strict=True)
        if interruption == "copy":
            random = copy.deepcopy(random)
        elif interruption:
            state = random.state_dict()
            assert state[kind] == plain.bit_generator.state
            if interruption == "resume":
                getattr(random, kind)((7,))
                random.load_state_dict(state)


def test_a_filler_follows_a_loaded_state():
    random, out = Random(0), np.zeros(3, np.float32)
    fill, state = random.filler("normal", out), random.state_dict()
    fill()
    first = out.tolist()
    fill()
    assert out.tolist() != first
    random.load_state_dict(state)
    fill()
    assert out.tolist() == first
