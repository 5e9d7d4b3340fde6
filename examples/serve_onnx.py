"""Serves an exported policy with onnxruntime and NumPy: no PyTorch, and no Canter.

canter train ppo CartPole-v1 --out runs/pole
canter export runs/pole policy.onnx
python examples/serve_onnx.py policy.onnx CartPole-v1
"""

import argparse
import functools
import json
import operator
import os

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Has no effect after the import.
import onnxruntime


class ServedPolicy:
    """Keeps no memory of its own, so one instance can serve many episodes at once."""

    def __init__(self, path, seed=None):
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        about = json.loads(self.session.get_modelmeta().custom_metadata_map["canter"])
        self.inputs, self.outputs, self.action_space = about["inputs"], about["outputs"], about["spaces"]["action"]
        self.leaves = {leaf["name"]: leaf for leaf in about["spaces"]["observation"]}
        self.masked, self.points_to = about["spaces"]["masked"], about["spaces"].get("points_to")
        self.generator = np.random.default_rng(seed)

    def act(self, obs, mask=None, memory=None):
        """The action, and the memory to pass with the next observation. Pass none at an episode's start."""
        if mask is not None and not self.masked:
            raise ValueError("This policy was trained without masks, so its file cannot obey one.")
        feed = {
            name: np.asarray(self._input(port, obs, mask, memory), port["dtype"]).reshape(1, *port["shape"])
            for name, port in self.inputs.items()
        }
        if not all(np.isfinite(rows).all() for rows in feed.values()):  # The file itself checks nothing.
            raise ValueError("Every observed number must be finite.")
        if (
            self.masked
            and not self.points_to
            and not all(map(np.any, np.split(feed["mask"][0], np.cumsum(sizes(self.action_space))[:-1])))
        ):
            raise ValueError("The mask must leave every choice a legal value.")
        found = {"action": {}, "memory": {}}
        for port, rows in zip(self.outputs.values(), self.session.run(list(self.outputs), feed), strict=True):
            found[port["role"]][port["key"]] = rows[0]
        return assemble(self.action_space, found["action"]), found["memory"]

    def _input(self, port, obs, mask, memory):
        match port["role"], port["key"]:
            case "observation", name:
                return read_leaf(self.leaves[name], obs)
            case "memory", key:
                return memory[key] if memory else np.zeros(port["shape"])
            case "noise", "normal":
                return self.generator.standard_normal(port["shape"], np.float32)
            case "noise", "uniform":
                return self.generator.random(port["shape"], np.float32)
            case "mask", _ if mask is not None and self.points_to:
                return np.pad(mask, (0, port["shape"][0] - len(mask)))
            case "mask", _ if mask is not None:
                return flatten(self.action_space, mask)
        raise ValueError("This policy needs a mask: one flag for each value of each choice.")


def read_leaf(leaf, obs):
    """Sets and text are padded with zeros."""
    value = functools.reduce(operator.getitem, leaf["path"], obs)
    if "form" in leaf:
        padded = np.zeros(leaf["shape"])
        for name, place, part in parts_of(leaf["form"], value, ()):
            if name == leaf["name"]:
                padded[place] = part  # An IndexError says that there are more entities than the file has room for.
        return padded
    if "flags_path" in leaf:
        return np.where(functools.reduce(operator.getitem, leaf["flags_path"], obs), np.transpose(value), 0).T
    return value


def parts_of(form, value, row):
    """Of a Sequence, Graph, OneOf or Text: each part's leaf, its place there, and the part."""
    name, members = form["name"], form["members"]
    match form["kind"]:
        case "array":
            yield name, row, value
        case "text":
            yield from ((name, (*row, place), form["alphabet"].index(x) + 1) for place, x in enumerate(value))
        case "dict" | "tuple":
            for key, member in zip(form["keys"] or range(len(members)), members, strict=True):
                yield from parts_of(member, value[key], row)
        case "one_of":
            yield form["keys"][value[0]], row, 1
            yield from parts_of(members[value[0]], value[1], row)
        case "sequence" | "stack":
            for place, entity in enumerate(value if form["kind"] == "sequence" else unstack(members[0], value)):
                yield name, place, 1
                yield from parts_of(members[0], entity, (place,))
        case "graph":
            yield from parts_of(members[0], value.nodes, ())
            for place, link in enumerate(() if value.edge_links is None else value.edge_links):
                yield from ((name, place, link), (members[1]["name"], place, 1))
            yield from () if value.edges is None else parts_of(members[1], value.edges, ())


def unstack(form, stacked):
    if form["kind"] not in ("dict", "tuple"):
        return stacked
    keys = form["keys"] or range(len(form["members"]))
    columns = (unstack(member, stacked[key]) for key, member in zip(keys, form["members"], strict=True))
    return [dict(zip(keys, entity, strict=True)) for entity in zip(*columns, strict=True)]


def sizes(space):
    """How many values each choice of an action has."""
    return [size for member in space["members"] for size in sizes(member)] if "members" in space else space["sizes"]


def flatten(space, mask):
    """A mask that is nested like its action space, as one row of flags."""
    if isinstance(mask, dict):
        mask = [mask[key] for key in space["keys"]]
    if np.isscalar(mask[0]):
        return mask
    members = space.get("members", [space] * len(mask))
    return np.concatenate([flatten(member, each) for member, each in zip(members, mask, strict=True)])


def assemble(space, parts):
    """The parts of an action as a member of its space."""
    if "members" not in space:
        part = parts[space["name"]]
        return int(part) if space["dtype"] == "int" else np.asarray(part, space["dtype"])
    members = tuple(assemble(member, parts) for member in space["members"])
    return members if space["keys"] is None else dict(zip(space["keys"], members, strict=True))


def find_mask(env, obs, info):
    if isinstance(obs, dict) and "action_mask" in obs:
        return obs["action_mask"]
    if "action_mask" not in info and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")()
    return info.get("action_mask")


def main():
    import gymnasium  # Only this demonstration needs it.

    parser = argparse.ArgumentParser(description="Plays episodes with an exported policy.")
    parser.add_argument("file", help="an ONNX file from `canter export`")
    parser.add_argument("env", help="a Gymnasium id")
    parser.add_argument("--episodes", type=int, default=5)
    arguments = parser.parse_args()

    policy = ServedPolicy(arguments.file, seed=0)
    with gymnasium.make(arguments.env) as env:
        for episode in range(arguments.episodes):
            obs, info = env.reset(seed=episode)
            memory, episode_return, ended = None, 0.0, False
            while not ended:
                action, memory = policy.act(obs, find_mask(env, obs, info) if policy.masked else None, memory)
                obs, reward, terminated, truncated, info = env.step(action)
                episode_return, ended = episode_return + reward, terminated or truncated
            print(f"episode {episode}: return {episode_return:g}")


if __name__ == "__main__":
    main()
