"""How a rule gets into the table."""

from collections.abc import Callable
from typing import TypeVar

Rule = Callable[..., object]
"""Called as `rule(builder, out, **arguments)` to write the steps that fill `out`.

`out` is a view, or a tuple for an operation with several results. The arguments are named as in the operation's
schema, except that `self` and `input` are `x`; a rule gets those that it asks for.
"""

RULES: dict[str, Rule] = {}  # By ATen's name, which also stands for the in-place form: "add" for `add_` too.

AnyRule = TypeVar("AnyRule", bound=Rule)


def lowers(*names: str) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register
