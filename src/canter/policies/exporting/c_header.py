"""The header of a policy in C: where each value lies in the four arrays, and what the function returns."""

import enum
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from canter.accel.standalone.c99 import Standalone
from canter.core.spaces import Leaf
from canter.policies.exporting.graph import PolicyGraph, Port, is_rounded
from canter.policies.policy import Policy, TeamPolicy

MARK = "/* A policy exported by Canter."  # Only a file that begins with it is ever replaced.
_LISTED = 16  # Elements with bounds of their own.

_HEADER = """\
{mark} It is C99, needs only <math.h>, and allocates nothing.
   Its weights take {weights:,} bytes of constant memory. A call works in {scratch:,} bytes {place}. */
#ifndef {NAME}_EXPORT_H
#define {NAME}_EXPORT_H

/* The length of each array. For one of length 0, pass NULL. */
{sizes}

/* Where each value starts in its array, and how many elements it has. The last axis varies fastest. */
{places}

/* What {name}_act returns. Unless it is 0, `memory` and `action` are left as they were. */
{statuses}

#ifdef __cplusplus
extern "C" {{
#endif

/* Takes one step. Give raw observations, and get the action in real units.{memory} */
int {name}_act(const float *obs, const unsigned char *mask, float *memory, float *action);

#ifdef __cplusplus
}}
#endif

#endif
"""
_MEMORY = "\n   Fill `memory` with zeros at each episode's start, and then leave it to this function."


class Status(enum.IntEnum):
    OK = 0
    NOT_FINITE = 1
    EMPTY_MASK = 2
    OUT_OF_RANGE = 3
    BAD_ARGUMENT = 4


_MEANINGS = {
    Status.OK: "The action is written",
    Status.NOT_FINITE: "There is a NaN or an infinity",
    Status.EMPTY_MASK: "The mask leaves a choice with no legal value",
    Status.OUT_OF_RANGE: "A category, a flag or a byte is not a whole number within its range",
    Status.BAD_ARGUMENT: "An array that is needed is NULL, or a policy that takes no mask was given one",
}


def arrays_of(graph: PolicyGraph) -> dict[str, dict[str, Port]]:
    """What lies end to end in each of the function's arrays, by name. Noise follows the observation."""
    roles = {"obs": ("observation", "noise"), "mask": ("mask",), "memory": ("memory",), "action": ("action",)}
    ports = {name: port for name, port in graph.outputs.items() if port.role == "action"} | graph.inputs
    return {array: {name: port for name, port in ports.items() if port.role in own} for array, own in roles.items()}


def identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def write_header(graph: PolicyGraph, policy: Policy, name: str, code: Standalone, is_static: bool) -> str:
    arrays, macro = arrays_of(graph), name.upper()
    sizes = {array: sum(math.prod(port.shape) for port in ports.values()) for array, ports in arrays.items()}
    places = [*_places(f"{macro}_OBS", _observed(graph, policy, arrays["obs"].values()))]
    if arrays["mask"]:
        choices = [(part.name, (sum(part.sizes),)) for part in graph.stateful.agent.spaces.parts if part.sizes]
        meaning = "a flag for each value of each choice, not 0 where it is legal"
        places += _places(f"{macro}_MASK", ((*each, meaning) for each in choices))
    places += _places(f"{macro}_ACTION", ((x.key, x.shape, _action(graph, x.key)) for x in arrays["action"].values()))
    return _HEADER.format(
        mark=MARK,
        name=name,
        NAME=macro,
        weights=code.constant_bytes,
        scratch=code.scratch_bytes,
        place=f"of static memory,\n   which {macro}_STORAGE in the source gives to each thread"
        if is_static
        else "of stack",
        sizes="\n".join(f"#define {macro}_{array.upper()}_SIZE {size}" for array, size in sizes.items()),
        places="\n".join(places),
        statuses="\n".join(f"#define {macro}_{each.name} {each.value} /* {_MEANINGS[each]}. */" for each in Status),
        memory=_MEMORY if sizes["memory"] else "",
    )


def _places(prefix: str, values: Iterable[tuple[str, tuple[int, ...], str]]) -> Iterator[str]:
    """From each value's name, shape and meaning. Names that give one identifier are numbered."""
    start, taken = 0, set[str]()
    for name, shape, meaning in values:
        words = "" if name in ("obs", "action") else "_".join(re.findall("[A-Za-z0-9]+", name)).upper() or "VALUE"
        numbered = (f"{prefix}_{words}".rstrip("_") + f"_{count}" * (count > 1) for count in range(1, len(taken) + 2))
        taken.add(macro := next(each for each in numbered if each not in taken))
        comment = f"/* {_quoted(name)}{f' {list(shape)}' * bool(shape)}: {meaning}. */"
        yield "\n" + textwrap.fill(comment, 120, subsequent_indent="   ", break_long_words=False)
        yield f"#define {macro}_START {start}\n#define {macro}_COUNT {math.prod(shape)}"
        start += math.prod(shape)


def _observed(graph: PolicyGraph, policy: Policy, ports: Iterable[Port]) -> Iterator[tuple[str, tuple[int, ...], str]]:
    leaves = {leaf.name: leaf for leaf in graph.stateful.leaves}
    logged = {field.leaf.name: field for field in policy.codec.fields if field.labels or field.columns}
    for port in ports:
        if port.role == "noise":
            source = "the standard normal distribution" if port.key == "normal" else "[0, 1), uniformly"
            yield f"noise.{port.key}", port.shape, f"fresh draws at each call, from {source}"
        elif port.key == "identity" and isinstance(policy, TeamPolicy):
            yield port.key, port.shape, f"the agent's place, from 0, among {', '.join(_quoted(str(x)) for x in policy)}"
        elif field := logged.get(port.key):
            labels = f"a place, from 0, among {', '.join(map(_quoted, field.labels))}"
            yield (
                port.key,
                port.shape,
                labels if field.labels else f"the columns {', '.join(map(_quoted, field.columns))}",
            )
        else:
            yield port.key, port.shape, _meaning(leaves[port.key])


def _meaning(leaf: Leaf) -> str:
    if leaf.role == "presence":
        return "1 for what is there, and 0 for padding"
    if leaf.role == "text":
        return "each character's place in the sorted charset, from 1, and then zeros"
    kinds = {"number": "numbers", "binary": "flags, 0 or 1", "image": "an image" + ", 0 to 255" * (not leaf.is_float)}
    kind = kinds.get(leaf.kind) or _categories(leaf.starts, leaf.sizes)
    if leaf.links:
        kind = f"pairs of places in {_quoted(leaf.links)}"
    padding = f"; read only where {_quoted(leaf.present)} is 1" if leaf.present else "; rows of zeros are padding"
    return kind + padding * bool(leaf.present or leaf.of_set)


def _action(graph: PolicyGraph, name: str) -> str:
    part, labels = (field := graph.fields[name]).part, field.labels
    if labels:
        return f"a place, from 0, among {', '.join(map(_quoted, labels))}"
    if points_to := graph.stateful.agent.spaces.points_to:
        return f"the place of an entity in {_quoted(points_to)}"
    if part.kind == "choice":
        return _categories(part.starts, part.sizes)
    return _ranges(part.low, part.high, is_rounded(field))


def _categories(starts: Sequence[int], sizes: Sequence[int]) -> str:
    return _ranges(starts, (start + size - 1 for start, size in zip(starts, sizes, strict=True)), whole=True)


def _ranges(lows: Iterable[float], highs: Iterable[float], whole: bool) -> str:
    each = [f"{low:.8g} to {high:.8g}" for low, high in zip(lows, highs, strict=True)]
    shown = each[0] if len(set(each)) == 1 else ", ".join(each[:_LISTED]) + ", ..." * (len(each) > _LISTED)
    return f"{'whole ' * whole}numbers, {shown}"


def _quoted(text: str) -> str:
    """In ASCII, and with nothing that could end a comment, begin one, join lines or form a trigraph."""
    return (
        '"' + re.sub(r"[^\w .,:;=+()\[\]<>#%&@-]", lambda found: f"\\u{ord(found[0]):04x}", text, flags=re.ASCII) + '"'
    )
