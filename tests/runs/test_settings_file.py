import random
from contextlib import suppress
from pathlib import Path

import pytest

from canter.core.errors import SettingError
from canter.runs.settings_file import line_of, read_settings_file, write_settings_file

TEXT = """\
# Café
steps = 1_000_000
batch-size = 64
out = 'C:\\new runs\\é'
hidden = [64, 64]

[env-kwargs]
map-name = "SF\\nFG"
"""
VALUES = {
    "steps": 1_000_000,
    "batch_size": 64,
    "out": "C:\\new runs\\é",
    "hidden": [64, 64],
    "env_kwargs": {"map-name": "SF\nFG"},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my réglages.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_as_people_save_it(path, encoding, ending):
    path.write_text(TEXT, encoding=encoding, newline=ending)
    assert read_settings_file(path) == VALUES
    assert [line_of(path, key) for key in (*VALUES, "map_name", "step")] == [2, 3, 4, 5, 7, None, None]


def test_line_of_is_not_fooled_by_long_strings(path):
    path.write_text('note = """\nlr = 1\n"""\n"lr" = 2\n')
    assert line_of(path, "lr") == 4


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("steps = 1M  # long", 'Write: steps = "1M"'),
        ("steps = 1,000,000", "Write: steps = 1_000_000"),
        ("hidden = 64,64", 'Write: hidden = [64, 64] or hidden = "64,64"'),
        ("hidden = (64, 64)", "Write: hidden = [64, 64]"),
        ("lr = 3e-4:0", 'Write: lr = "3e-4:0"'),
        ("gamma = 0,99", "Write: gamma = 0.99"),
        ("gamma = .99", "Write: gamma = 0.99"),
        ("gamma: 0.99", "Write: gamma = 0.99"),
        ("progress = False", "Write: progress = false"),
        ("memory = \u201cgru\u201d", "straight"),
        ("gamma =\u00a00.9", "U+00A0"),
        ('memory = "gru', "closed"),
        ("hidden = [64, 64", "closed"),
        ("gamma =", "one setting on a line"),
        (r'out = "C:\Users\me"', r"out = 'C:\Users\me'"),
        (r"out = C:\runs", r"out = 'C:\runs'"),
        (r'out = "runs\test"', "single quotes"),
        (r'env_kwargs = {prices = "data\train.csv"}', "single quotes"),
        ("num_envs = 2", "twice"),
        ("num-envs = 2", "num_envs and num-envs are one setting"),
    ],
)
def test_mistakes_name_file_line_and_remedy(path, line, remedy):
    path.write_text(f"num_envs = 1\n{line}\n", encoding="utf-8", newline="\r\n")
    with pytest.raises(SettingError) as error:
        read_settings_file(path)
    assert str(error.value).startswith(f"{path}, line 2: ")
    assert remedy in str(error.value)


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 2), ("latin-1", 2)])
def test_other_encodings_are_refused(path, encoding, line):
    path.write_text('seed = 1\nout = "é"\n', encoding=encoding)
    with pytest.raises(SettingError, match=f"line {line}: .*encoding UTF-8"):
        read_settings_file(path)


def test_what_is_no_settings_file(path):
    with pytest.raises(SettingError, match="Check its path"):
        read_settings_file(path)
    with pytest.raises(SettingError, match="is a folder"):
        read_settings_file(path.parent)
    for text, message in [("#" * 1_000_001, "over 1 MB"), ("a = " + "[" * 10_000, "nested")]:
        path.write_text(text)
        with pytest.raises(SettingError, match=message):
            read_settings_file(path)


def test_random_edits_give_values_or_a_setting_error(path):
    generator, read = random.Random(0), 0
    for _ in range(400):
        data = bytearray(TEXT.encode())
        data[generator.randrange(len(data))] = generator.choice(b"\0\n\r\"'[]{}=,.\\ #x\xff")
        path.write_bytes(data)
        with suppress(SettingError):
            read += isinstance(read_settings_file(path), dict)
    assert 0 < read < 400


def test_written_file_reads_back(path):
    values = {**VALUES, "hidden": (64, 64), "init_from": Path("a"), "memory": None}
    write_settings_file(path, values, {"run": {"format": 1}})
    with pytest.raises(SettingError, match="Cannot write"):
        write_settings_file(path, {"encoder": object()}, {})
    assert read_settings_file(path) == {**VALUES, "init_from": "a", "run": {"format": 1}}
