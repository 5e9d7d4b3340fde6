"""Rewrites building-blocks.md, the reference for writing algorithms. All that it shows is a promise, so it chooses."""

import ast
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from generate_reference import CATEGORY, CHOICE, NUMBER, definition, members, signature, summary
from generate_settings import refreshed, table
from torch import nn

from canter.agents.agent import Agent
from canter.agents.building import build_agent
from canter.agents.overrides import called_by_canter, taken_of_self
from canter.agents.registry import ALGORITHMS, registered_name, why_unfit
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.marks import is_tensor_only
from canter.core.random import Random
from canter.core.spaces import Spaces
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target

HOOKS = """make_network make_actor make_critic make_critics target critic_loss actor_loss alpha_loss fit emphasis
update update_critics update_actor""".split()  # noqa: SIM905
ATTRIBUTES = ("alpha", "critic_count")
OWN_STATE = {"scheduled", "obs_statistics", "reward_scale", "options", "action_input", "legal_choices"}
SHAPES = {"Scalar": "`[]`", "PerSample": "`[...]`", "RowPerSample": "`[..., N]`", "Metrics": "Metrics"}
SHAPES |= {"tuple[PerSample, PerSample]": "Two `[...]`", "dict[str, PerSample]": "A dict of `[T, N]`"}

# What an algorithm is handed. Each class shows all members that have a docstring or a comment, but for those named.
HANDED = {
    "core.random.Random": "reseed on_host filler refill",
    "experience.experience.Experience": "previous_step return_range",
    "experience.replay.Replay": "follow take_in_rows gather prefetching prioritize",
    "experience.rollout.Rollout": "unused waiting",
}
# By section, each class with the only members that are shown, and each function.
PARTS = {
    "Spaces": {
        "core.spaces.Spaces": "leaves choices numbers combinations scores policy_outputs",
        "core.spaces.Leaf": "name kind shape size channels_last",
    },
    "Optimisers": {"nets.optimizers.Optimizer": "weights step apply reset", "nets.optimizers": "step_together"},
    "Distributions": {
        "maths.distributions.Distribution": "sample mode log_prob entropy describe",
        "maths.distributions.Reparameterized": "sample mode describe",
        "maths.distributions.SoftChoices": "sample draw",
        "maths.distributions": "Categorical Gaussian SquashedGaussian kl_divergence",
    },
    "Networks": {
        "nets.body.Body": "features",
        "nets.heads": "PolicyNetwork SquashedPolicyNetwork ValueNetwork",
        "nets.values": "QNetwork Critics",
        "nets.values.CategoricalNetwork": "logits",
        "nets.values.QuantileNetwork": "quantiles",
        "nets.values.ImplicitQuantileNetwork": "quantiles",
        "nets.values.QuantileCritics": "outputs",
        "nets.choice_critics.ChoiceCritics": "every_value",
        "nets.choice_critics": "lowest_value",
        "nets.ensembles": "ensemble_mlp EnsembleLinear",
        "nets.ensembles.Ensemble": "each",
        "nets.layers": "mlp orthogonal evaluating NoisyLinear using_weight_noise Dropout using_dropout",
        "nets.norms": "BatchNorm using_batch_statistics",
    },
    "Equations": {
        "maths.losses": "select select_row one_hot td_error double_q_value huber clipped_surrogate standardize",
        "maths.returns": "generalized_advantage lambda_return soft_value project cross_entropy midpoints quantile_loss",
        "maths.masks": "mask_scores is_legal epsilon_greedy",
    },
}
NEVER_MADE_BY_USERS = ("Spaces", "Leaf", "Optimizer", "Body", "SoftChoices", "Distribution", "Reparameterized")


def prose(text: str) -> str:
    """On one line, with shapes as code, which Markdown would otherwise read as links."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(each if each.startswith("`") else re.sub(r"\[[^]]*]", r"`\g<0>`", each) for each in pieces)


def spelled(thing: Any) -> str:
    if inspect.isclass(thing):
        maker = next(vars(owner)["__init__"] for owner in thing.__mro__ if "__init__" in vars(owner))
        return signature(thing.__name__, definition(maker))
    return signature(thing.__name__, definition(thing))


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    is_class = name[0].isupper()
    found = importlib.import_module(f"canter.{module if is_class else path}")
    return getattr(found, name) if is_class else found


def own_members(cls: type) -> dict[str, tuple[str, str]]:
    """With those that it inherits from Canter. One that has no words of its own keeps its parent's."""
    found: dict[str, tuple[str, str]] = {}
    for owner in (each for each in reversed(cls.__mro__) if each.__module__.startswith("canter.")):
        for name, spelling, meaning in members(owner):
            found[name] = spelling, meaning or found.get(name, ("", ""))[1]
    return found


def class_section(cls: type, names: list[str], is_made: bool) -> Iterator[str]:
    known = own_members(cls)
    yield f"### `{cls.__name__}`"
    made = f"`{cls.__module__}.{spelled(cls)}`. " if is_made else ""
    yield made + prose(inspect.cleandoc(cls.__doc__ or ""))
    yield table(["Member", "Meaning"], *([f"`{known[name][0]}`", prose(known[name][1])] for name in names))


def module_section(module: Any, names: list[str]) -> Iterator[str]:
    things = [getattr(module, name) for name in names]
    yield f"### `{module.__name__}`"
    yield table(["Name", "Meaning"], *([f"`{spelled(each)}`", prose(each.__doc__)] for each in things))


def build(name: str) -> Agent:
    """With continuous actions, where it takes them."""
    entry = ALGORITHMS[name]
    offered = (Spaces(leaves=(CATEGORY,), parts=(part,)) for part in (NUMBER, CHOICE))
    spaces = next(each for each in offered if why_unfit(entry, each) is None)
    return build_agent(entry.load(), spaces, entry.load().Settings(), seed=0)


def hooks_of(cls: type) -> dict[str, list[str]]:
    known, rows = own_members(cls), {}
    hooks = [name for name in HOOKS if name in called_by_canter(cls) and inspect.isfunction(getattr(cls, name, None))]
    for name in hooks:
        method = getattr(cls, name)
        returns = SHAPES.get(ast.unparse(definition(method).returns), "" if name.startswith("make_") else "A tensor")
        callers = [caller for caller in ("__init__", "learn", *hooks) if name in _named_in(cls, caller)]
        spelling = f"`{known[name][0]}`" + " (tensor-only)" * is_tensor_only(method)
        rows[name] = [spelling, returns, ", ".join(f"`{each}`" for each in callers), prose(known[name][1])]
    return rows


def _named_in(cls: type, method: str) -> Iterator[str]:
    """What it takes of `self`, and what those that it overrides and calls do."""
    for function in (inspect.unwrap(vars(owner)[method]) for owner in cls.__mro__ if method in vars(owner)):
        yield from taken_of_self(function)
        if f"super().{method}(" not in inspect.getsource(function):
            return


def attributes_of(agent: Agent) -> dict[str, list[str]]:
    children = {name: each for name, each in agent.named_children() if name not in OWN_STATE}
    weights = {name: set(each.parameters()) for name, each in children.items() if not isinstance(each, Target)}
    weights |= {name: {each} for name, each in agent.named_parameters(recurse=False)}
    known, rows = own_members(type(agent)), {}
    for name, child in children.items():
        if isinstance(child, Target):
            meaning = f"A `canter.Target` of `{next(own for own, each in children.items() if each is child.online)}`"
        elif isinstance(child, Optimizer):
            trained = (f"`{own}`" for own, each in weights.items() if each & set(child.weights))
            meaning = f"An [optimiser](#optimizer) of {' and '.join(trained)}"
        else:
            meaning = _network(child)
        rows[name] = [f"`{name}`", meaning]
    rows |= {name: [f"`{name}`", "A parameter"] for name, _ in agent.named_parameters(recurse=False)}
    used = called_by_canter(type(agent))
    return rows | {name: [f"`{name}`", prose(known[name][1])] for name in ATTRIBUTES if name in known and name in used}


def _network(network: nn.Module) -> str:
    shown = {
        each for names in PARTS.values() for path, own in names.items() for each in (*path.split("."), *own.split())
    }
    if type(network).__name__ in shown:
        return f"A [`{type(network).__name__}`](#networks)"
    is_canters = type(network).__module__.startswith("canter.")
    return prose(summary(type(network)) if is_canters else "") or "A network"


def extras_of(agent: Agent) -> str:
    policy = StatefulPolicy(agent, critics=True)
    with torch.no_grad():
        leaves = {CATEGORY.name: torch.zeros(2, dtype=torch.int64)}
        stored = policy(leaves, None, policy.initial_memory(2), Random(0), False)[0].extras
    cls = type(agent)
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("canter.") and owner is not Agent]
    read = re.findall(r'(?:extras|stored)\["(\w+)"]', "".join(map(inspect.getsource, owners)))
    for owner in (
        each for each in owners if "dict[str" in str(getattr(vars(each).get("target"), "__annotations__", ""))
    ):
        read += re.findall(r'"(\w+)": ', inspect.getsource(vars(owner)["target"]))
    groups = {
        "`act` stores the extras": list(stored),
        "Learning adds the extras": [name for name in dict.fromkeys(read) if name not in {*stored, *OWN_STATE}],
        "`obs.carry` has": list(policy.carry_shapes),
    }
    return " ".join(
        f"{words} {', '.join(f'`{x}`' for x in sorted(names))}." for words, names in groups.items() if names
    )


def algorithm_section(name: str) -> Iterator[str]:
    """A relative shows only what differs from its parent."""
    agent = build(name)
    cls, hooks, attributes = type(agent), hooks_of(type(agent)), attributes_of(agent)
    yield f"### `{cls.__name__}`"
    words = [f"`{name}`: {ALGORITHMS[name].summary}."]
    if parent_name := next(filter(None, map(registered_name, cls.__mro__[1:])), None):
        parent = build(parent_name)
        inherited, title = hooks_of(type(parent)) | attributes_of(parent), type(parent).__name__
        words.append(f"It is as [`{title}`](#{title.lower()}), but for what follows.")
        if gone := [f"`{each}`" for each in inherited if each not in hooks | attributes]:
            words.append(f"It does not use {', '.join(gone)}.")
        hooks, attributes = (
            {k: row for k, row in own.items() if row != inherited.get(k)} for own in (hooks, attributes)
        )
    yield " ".join([*words, extras_of(agent)]).strip()
    if hooks:
        yield table(["Override", "Gives", "Called by", "Meaning"], *hooks.values())
    if attributes:
        yield table(["Attribute", "What it is"], *attributes.values())


def sections() -> Iterator[str]:
    yield "## What an algorithm is handed"
    for path, left_out in HANDED.items():
        known = own_members(cls := find(path))
        yield from class_section(cls, [x for x in known if known[x][1] and x not in left_out.split()], is_made=False)
    for title, parts in PARTS.items():
        yield f"## {title}"
        for path, names in parts.items():
            if inspect.isclass(found := find(path)):
                yield from class_section(found, names.split(), found.__name__ not in NEVER_MADE_BY_USERS)
            else:
                yield from module_section(found, names.split())
    yield "## Algorithms"
    for name in ALGORITHMS:
        yield from algorithm_section(name)


if __name__ == "__main__":
    page = Path(__file__).with_name("building-blocks.md")
    page.write_text(refreshed(page.read_text("utf-8"), sections()), "utf-8")
