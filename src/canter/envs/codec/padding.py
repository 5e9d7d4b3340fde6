"""The values of Sequence, Graph, OneOf and Text spaces as arrays of a fixed size, and those arrays as values again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import GraphInstance

from canter.core.arrays import Array
from canter.core.errors import EnvError
from canter.envs.codec.spaces import Key
from canter.envs.contract import as_numbers

Kind = Literal["array", "text", "dict", "tuple", "one_of", "sequence", "stack", "graph"]
"""A stack is a sequence whose members come as arrays with a first axis. A graph's members are two: nodes and edges."""


@dataclass(frozen=True)
class Form:
    """The structure of a value of such a space: a tree that says where each of its leaves lies."""

    kind: Kind
    name: str  # Of an array's or a text's leaf, of a set's flags, or of a graph's links.
    members: tuple["Form", ...] = ()
    keys: tuple[Key, ...] = ()  # Of a dict's members; or, of a one_of's, the names of their flags.
    alphabet: str = ""

    @cached_property
    def names(self) -> frozenset[str]:
        """Of all its leaves."""
        own = self.keys if self.kind == "one_of" else () if self.kind in ("dict", "tuple") else (self.name,)
        return frozenset(map(str, own)).union(*(member.names for member in self.members))

    @cached_property
    def codes(self) -> dict[str, int]:
        return {character: code for code, character in enumerate(self.alphabet, 1)}


def write(form: Form, value: Any, name: str, out: Array) -> None:
    """Fills `out`, which starts as padding, with what the value has of this leaf."""
    if name not in form.names:
        return
    match form.kind:
        case "array":
            out[...] = _array(value, out.shape)
        case "text":
            codes = _codes(form, value, out.shape[-1])
            out[: len(codes)] = codes
        case "dict" | "tuple":
            for member, entry in zip(form.members, _entries(form, value), strict=True):
                write(member, entry, name, out)
        case "one_of":
            index, entry = _branch(form, value)
            if name == form.keys[index]:
                out[...] = 1
            write(form.members[index], entry, name, out)
        case "sequence" | "stack":
            _write_set(form, value, name, out)
        case "graph":
            _write_graph(form, value, name, out)


def _write_set(form: Form, value: Any, name: str, out: Array) -> None:
    (member,), is_stacked = form.members, form.kind == "stack"
    count = _count(member, value) if is_stacked else _length(value)
    if count > len(out):
        raise _overflow(count, len(out), form.name.rpartition(".")[0])
    if name == form.name:
        out[:count] = 1
    elif count:
        _write_rows(member, value, name, out[:count], is_stacked)


def _write_rows(form: Form, values: Any, name: str, out: Array, is_stacked: bool) -> None:
    """All the entities at once, where they are arrays."""
    if name not in form.names:
        return
    if form.kind == "array":
        out[...] = _array(values, out.shape)
    elif form.kind in ("dict", "tuple"):
        columns = _entries(form, values) if is_stacked else zip(*(_entries(form, each) for each in values), strict=True)
        for member, column in zip(form.members, columns, strict=True):
            _write_rows(member, column, name, out, is_stacked)
    elif _length(values) != len(out):
        raise EnvError(f"has {len(values)} entries for {len(out)} entities. Give each entity every feature.")
    else:
        for row, value in enumerate(values):
            write(form, value, name, out[row, ...])


def _write_graph(form: Form, value: Any, name: str, out: Array) -> None:
    if not (isinstance(value, tuple) and len(value) == 3):
        raise EnvError(f"is {value!r:.80}. Return a GraphInstance(nodes, edges, edge_links).")
    (nodes, edges), (node_values, edge_values, links) = form.members, value
    write(nodes, node_values, name, out)
    if name in nodes.names or (links is None and edge_values is None):
        return
    if links is None:
        raise EnvError("has edges and no edge_links. Give the two nodes of each edge.")
    if (count := _length(links)) > len(out):
        raise _overflow(count, len(out), edges.name.rpartition(".")[0])
    if name == form.name and count:
        out[:count] = pairs = _array(links, (count, 2))
        if (astray := (pairs < 0) | (pairs >= (size := _count(nodes.members[0], node_values)))).any():
            edge = astray.any(1).argmax()
            raise EnvError(
                f"has the link {pairs[edge].tolist()} as edge {edge}, and only {size} nodes. Number the nodes from 0, "
                "and remove a node's edges with it."
            )
    elif name == edges.name:
        out[:count] = 1
    elif count:
        _write_rows(edges.members[0], edge_values, name, out[:count], is_stacked=True)


def _overflow(count: int, capacity: int, name: str) -> EnvError:
    return EnvError(
        f"has {count:,} entities, and room for {capacity:,}. Give more in a new run, or to canter.load, as "
        f"capacity={{{name!r}: {count}}}: no weight depends on it."
    )


def _count(form: Form, stacked: Any) -> int:
    if stacked is None:
        return 0
    return _count(form.members[0], _entries(form, stacked)[0]) if form.kind in ("dict", "tuple") else _length(stacked)


def _length(value: Any) -> int:
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        raise EnvError(f"is {value!r:.80}. Return a tuple or an array with an entry for each entity, or an empty one.")
    return len(value)


def _array(value: Any, shape: tuple[int, ...]) -> Array:
    array = as_numbers(value, "has a value that")
    if array.shape != shape:
        raise EnvError(f"has the shape {array.shape} where its space calls for {shape}. Make the two agree.")
    return array


def _entries(form: Form, value: Any) -> Sequence[Any]:
    keys = form.keys if form.kind == "dict" else range(len(form.members))
    try:
        return [value[key] for key in keys]
    except (LookupError, TypeError):
        raise EnvError(f"holds {value!r:.80}, which lacks one of {list(keys)}. Return them all, every time.") from None


def _branch(form: Form, value: Any) -> tuple[int, Any]:
    if not (isinstance(value, tuple | list) and len(value) == 2 and value[0] in range(len(form.members))):
        raise EnvError(f"is {value!r:.80}. Return (index, value), with an index below {len(form.members)}.")
    return int(value[0]), value[1]


def _codes(form: Form, text: Any, most: int) -> list[int]:
    if not isinstance(text, str):
        raise EnvError(f"is {text!r:.80}. Return a string.")
    if len(text) > most:
        raise EnvError(f"has {len(text):,} characters, and room for {most:,}. Raise its space's max_length, or cut it.")
    try:
        return [form.codes[character] for character in text]
    except KeyError as error:
        raise EnvError(
            f"has the character {error.args[0]!r} in {text!r:.80}, which its space lacks. Add it to the `charset`."
        ) from None


def read(form: Form, arrays: Mapping[str, Array], row: tuple[Any, ...] = ()) -> Any:
    """The value that these padded leaves hold, at this entity or slice of entities. None where all were dropped."""
    if form.names.isdisjoint(arrays):
        return None
    match form.kind:
        case "array":
            return arrays[form.name][row].copy()
        case "dict" | "tuple":
            entries = [read(member, arrays, row) for member in form.members]
            return tuple(entries) if form.kind == "tuple" else dict(zip(form.keys, entries, strict=True))
        case "sequence" | "stack":
            (member,), count = form.members, int(arrays[form.name].sum())
            if form.kind == "stack":
                return read(member, arrays, (slice(0, count),))
            return tuple(read(member, arrays, (entity,)) for entity in range(count))
        case "graph":
            nodes, edges = form.members
            links = arrays[form.name][: int(arrays[edges.name].sum())].copy()
            has_values = len(links) and edges.members
            return GraphInstance(
                read(nodes, arrays), read(edges, arrays) if has_values else None, links if len(links) else None
            )
    if row and isinstance(row[0], slice):
        return tuple(read(form, arrays, (entity,)) for entity in range(row[0].stop))
    if form.kind == "text":
        return "".join(form.alphabet[code - 1] for code in arrays[form.name][row].tolist() if code)
    index = int(np.argmax([arrays[str(flag)][row] for flag in form.keys]))
    return index, read(form.members[index], arrays, row)
