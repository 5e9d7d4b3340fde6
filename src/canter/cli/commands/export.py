"""Writes a policy as ONNX, from raw observation to action, and checks the file against the policy."""

from collections.abc import Sequence

import canter
from canter.cli.output import print_rows
from canter.cli.parser import Parser
from canter.cli.stored import PATH_HELP, PolicyOptions, open_policy


class Options(PolicyOptions):
    agent: str | None = None  # With several agents: the one whose policy to write.


def run(words: Sequence[str]) -> int:
    parser = Parser("export", __doc__, path=PATH_HELP, out="the .onnx file to write")
    parser.offer("Flags", Options)
    arguments, typed = parser.read(words)
    policy, _, options = open_policy(arguments.path, typed, Options)
    exported = canter.export(policy if options.agent is None else policy[options.agent], arguments.out)
    rows = [
        (label, f"{name} [{', '.join(map(str, shape))}] {exported.dtypes[name]}")
        for label, shapes in (("input", exported.inputs), ("output", exported.outputs))
        for name, shape in shapes.items()
    ]
    print_rows(f"Wrote {exported.path}", [*rows, ("checked", f"acts as the policy on {exported.checked} observations")])
    return 0
