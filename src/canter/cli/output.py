"""The two forms of a command's result."""

import json
import textwrap
from collections.abc import Iterable
from typing import Any


def print_rows(heading: str, rows: Iterable[tuple[str, str]]) -> None:
    print(heading)
    for label, text in rows:
        print(f"  {label:<13} {textwrap.indent(text, ' ' * 16).strip()}")


def print_json(document: Any) -> None:
    """Strict JSON, in which a number that is not finite is null."""
    print(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), allow_nan=False))
