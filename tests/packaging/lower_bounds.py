"""Prints pyproject.toml's lower bounds as constraints for pip: `lower_bounds.py core` or `lower_bounds.py extras`."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [each for name, wanted in project["optional-dependencies"].items() if name != "flatland" for each in wanted]
for requirement in {"core": project["dependencies"], "extras": extras}[sys.argv[1]]:
    if bounded := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement):
        print(f"{bounded[1]}=={bounded[2]}")
