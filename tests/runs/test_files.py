import hashlib
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import canter
from canter.core.errors import FormatError, RunError
from canter.runs import files
from canter.runs.files import DamagedFileError, load_tree, replacing, save_tree, write_atomically

TREE = {"weights": {"actor.0.weight": np.arange(6.0).reshape(2, 3)}, "step": 7, "flags": [np.array([True]), None]}

keys = st.text(max_size=3) | st.sampled_from(["a", "b", "a/b", "__metadata__", "\udc80", "0" * 64])
dtypes = st.sampled_from(["?", "u1", "i2", "i8", "u8", "f2", "f4", "f8"])
leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(2**128), 2**128)
    | st.floats()
    | keys
    | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)).map(np.transpose)
)
trees = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8)


def exactly(tree):
    if isinstance(tree, dict):
        return "dict", [(key, exactly(item)) for key, item in tree.items()]
    if isinstance(tree, list):
        return [exactly(item) for item in tree]
    return (tree.dtype, tree.shape, tree.tobytes()) if isinstance(tree, np.ndarray) else repr(tree)


def forge(path, label=(), entries=(), body=b""):
    """Write a file with a right checksum, as docs/reference/formats.md describes it."""
    label = {"checksum": "0" * 64, "format": 1, "kind": "policy", "tree": None, "arrays": {}, **dict(label)}
    header = json.dumps({"__metadata__": {"canter": json.dumps(label)}, **dict(entries)}).encode()
    data = len(header).to_bytes(8, "little") + header + body
    path.write_bytes(data.replace(b"0" * 64, hashlib.sha256(data).hexdigest().encode(), 1))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.safetensors"


def test_any_tree_comes_back(path):
    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(trees)
    def check(tree):
        save_tree(path, tree, "policy")
        assert exactly(load_tree(path, "policy")) == exactly(tree)

    check()


def test_arrays_whose_names_collide_and_strided_ones_come_back(path):
    tree = {"a/b": np.arange(9)[::-2], "a": {"b": np.arange(6).reshape(2, 3).T}, "__metadata__": np.array(2.5)}
    save_tree(path, tree, "policy")
    assert exactly(load_tree(path, "policy")) == exactly(tree)


def test_file_is_plain_safetensors_with_ordinary_permissions(path):
    save_tree(path, TREE, "policy")
    assert safetensors.numpy.load_file(path).keys() == {"weights/actor.0.weight", "flags/0"}
    assert load_tree(path, "policy")["weights"]["actor.0.weight"].flags.writeable
    (ordinary := path.with_name("ordinary")).touch()
    assert path.stat().st_mode == ordinary.stat().st_mode


def test_a_file_names_its_format_and_the_release_that_wrote_it(path):
    save_tree(path, TREE, "policy")
    with safetensors.safe_open(path, "np") as file:
        label = json.loads(file.metadata()["canter"])
    assert (label["format"], label["release"]) == (2, canter.__version__)


@pytest.mark.parametrize("value", [object(), {1: 2}, np.array(["text"]), {3}])
def test_what_cannot_be_stored_is_named(path, value):
    with pytest.raises(RunError, match="state/0"):
        save_tree(path, {"state": [value]}, "checkpoint")
    assert not list(path.parent.iterdir())


def test_a_flip_in_any_byte_and_any_cut_count_as_damage(path):
    save_tree(path, TREE, "policy")
    data, generator = path.read_bytes(), random.Random(0)
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :]
        for damaged in (flipped, data[:at]):
            path.unlink()  # Overwriting would wait for the disk.
            path.write_bytes(damaged)
            with pytest.raises(DamagedFileError, match=path.name):
                load_tree(path, "policy")


@pytest.mark.parametrize(
    ("forgery", "message"),
    [
        ({"label": {"format": 3}}, "newer format 3.*Upgrade"),
        ({"label": {"format": "one"}}, "damaged"),
        ({"label": {"kind": "checkpoint"}}, "'checkpoint' file, not a 'policy'"),
        ({"label": {"tree": [], "arrays": {"x": [10**12]}}}, "damaged"),
        ({"entries": {"x": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}}, "declares"),
        ({"entries": {"x": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 1]}}, "body": b"x"}, "damaged"),
        ({"entries": {"x": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}, "body": b"xx"}, "damaged"),
    ],
)
def test_a_right_checksum_does_not_excuse_the_contents(path, forgery, message):
    forge(path, {"tree": [1]})
    assert load_tree(path, "policy") == [1]
    forge(path, **forgery)
    with pytest.raises(FormatError, match=message):
        load_tree(path, "policy")


@pytest.mark.parametrize(
    "data",
    [
        b"\xff" * 64,
        b"PK\x03\x04 a zip",
        safetensors.numpy.save({"x": np.ones(2)}),
        (10**5).to_bytes(8, "little") + b"[" * 10**5,
    ],
    ids=["huge header", "zip", "other safetensors", "deep header"],
)
def test_foreign_files_are_refused(path, data):
    path.write_bytes(data)
    with pytest.raises(FormatError, match="not Canter's"):
        load_tree(path, "policy")


def test_missing_file_folder_and_too_large_a_file(path, monkeypatch):
    with pytest.raises(FormatError, match="missing"):
        load_tree(path, "policy")
    with pytest.raises(FormatError, match="not a file"):
        load_tree(path.parent, "policy")
    save_tree(path, TREE, "policy")
    monkeypatch.setattr(files, "available_memory", lambda: 100)
    with pytest.raises(FormatError, match="memory"):
        load_tree(path, "policy")


def test_a_writer_that_fails_leaves_the_old_file(path):
    def write_half():
        with replacing(path) as temporary:
            temporary.write_bytes(b"half")
            raise KeyboardInterrupt

    write_atomically(path, b"old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_full_disk_leaves_the_old_file(path):
    write_atomically(path, b"old")
    script = f"""
import resource
from canter.runs.files import save_tree
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
save_tree({str(path)!r}, [0] * 1000, "policy")
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"RunError: Cannot write {path}" in error
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
