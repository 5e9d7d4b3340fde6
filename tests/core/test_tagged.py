import json
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from canter.core.errors import FormatError
from canter.core.tagged import tag, tag_as_text, untag

VALUE = [None, (1, [2.0, True]), {3: "a"}, {"$none": 1}, {"inner": {"a": 1}, "last": 2}, Path("x"), np.float32(0.1)]


def test_values_come_back_through_toml_and_json():
    assert repr(untag(tomllib.loads(tomli_w.dumps({"value": tag(VALUE)}))["value"])) == repr(VALUE)
    with_array = [*VALUE, np.int8([[1, 2]]), float("nan")]
    assert repr(untag(json.loads(tag_as_text(with_array)))) == repr(with_array)


def test_a_subclass_is_refused_since_it_would_come_back_as_its_parent():
    with pytest.raises(TypeError, match="Counter"):
        tag({"seen": Counter()})


@pytest.mark.parametrize("value", [{"$tuple": 3}, {"$dict": [[[], 1]]}, {"$scalar": ["a", "U999999999"]}])
def test_nonsense_is_refused(value):
    with pytest.raises(FormatError, match="damaged"):
        untag(value)
