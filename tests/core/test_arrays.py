import numpy as np
import pytest

from canter.core.arrays import adder, copier


@pytest.mark.parametrize(
    "source", [np.zeros((3, 2), np.float32), np.zeros((3, 2)), np.zeros((3, 4), np.float32)[:, ::2]]
)
def test_a_copier_takes_what_the_source_holds_now(source):
    target = np.zeros((3, 2), np.float32)
    copy = copier(target, source)
    source[...] = [[1, 2], [3, 4], [5, 6]]
    copy()
    assert target.tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("count", [1, 4, 5])
def test_an_adder_adds_what_the_values_are_now(count):
    totals, values = np.ones(count), np.zeros(count)
    add = adder(totals, values)
    values[...] = np.arange(count) + 0.5
    add()
    add()
    assert totals.tolist() == [2 + 2 * place for place in range(count)]
