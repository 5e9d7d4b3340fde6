"""Rewrites building-blocks.md, the reference for writing algorithms. All that it shows is a promise, so it chooses."""

import ast
import functools
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from generate_reference import CATEGORY, CHOICE, NUMBER, definition, members, signature, summary
from generate_settings import REFERENCE, refreshed, table

from canter.agents.agent import Agent
from canter.agents.building import build_agent
from canter.agents.overrides import called_by_canter
from canter.agents.registry import ALGORITHMS, registered_name, why_unfit
from canter.agents.stateful_policy import StatefulPolicy
from canter.core.marks import is_tensor_only
from canter.core.random import Random
from canter.core.spaces import Spaces
from canter.nets.optimizers import Optimizer
from canter.nets.target import Target

# These show every member that has a docstring or a comment, but for those named.
CLASSES = {
    "agents.agent.Agent": "",
    "core.records.Obs": "",
    "core.records.Decision": "",
    "core.records.Batch": "",
    "experience.experience.Experience": "",
    "experience.replay.Replay": "follow take_in_rows gather prefetching prioritize",
    "experience.rollout.Rollout": "unused waiting",
    "core.random.Random": "",
    "nets.optimizers.Optimizer": "gradient_sums per_weight",
    "nets.target.Target": "",
    "maths.distributions.Distribution": "",
    "maths.distributions.Reparameterized": "",
}
# These show only what is named. A name after a dot is a member of the class before it.
MODULES = {
    "core.spaces": "Spaces .leaves .choices .numbers .combinations .scores .policy_outputs "
    "Leaf .name .kind .shape .size .channels_last",
    "agents.targets": "HardTargetSettings SoftTargetSettings copy_targets mix_targets",
    "agents.noise": "NoiseSettings",
    "nets.body": "Body .encoder .hidden .features",
    "nets.heads": "PolicyNetwork SquashedPolicyNetwork ValueNetwork",
    "nets.values": "QNetwork CategoricalNetwork .logits QuantileNetwork .quantiles ImplicitQuantileNetwork .quantiles "
    "Critics QuantileCritics .outputs",
    "nets.choice_critics": "ChoiceCritics .every_value lowest_value",
    "nets.ensembles": "ensemble_mlp EnsembleLinear Ensemble .each",
    "nets.layers": "mlp orthogonal evaluating NoisyLinear using_weight_noise Dropout using_dropout",
    "nets.norms": "BatchNorm using_batch_statistics",
    "nets.optimizers": "step_together",
    "maths.distributions": "Categorical Gaussian SquashedGaussian SoftChoices .sample .draw kl_divergence",
    "maths.losses": "select select_row one_hot td_error double_q_value huber clipped_surrogate standardize",
    "maths.returns": "generalized_advantage lambda_return soft_value project cross_entropy midpoints quantile_loss",
    "maths.masks": "mask_scores is_legal epsilon_greedy",
    "maths.augmentation": "random_shift",
}
MADE_BY_CANTER = re.compile(r"Spaces|Leaf|Body|SoftChoices|\w+Settings")  # Their constructors are no promise.

# What an algorithm shows, if it uses them.
HOOKS = ("make_network", "make_actor", "make_critic", "make_critics", "target", "fit")
HOOKS += ("critic_loss", "actor_loss", "alpha_loss", "model_loss")
UPDATES = ("update", "update_critics", "update_actor", "update_model")
VALUES = ("critic_count", "alpha", "target_entropy", "reward_size", "reward_size_target")
UNSHOWN = {"scheduled", "obs_statistics", "reward_scale", "options", "action_input", "legal_choices"}
GIVES = {"Scalar": "`[]`", "PerSample": "`[...]`", "RowPerSample": "`[..., N]`", "Metrics": "Metrics"}
GIVES |= {"tuple[PerSample, PerSample]": "Two `[...]`", "dict[str, PerSample]": "A dict of `[T, N]`"}


def prose(text: str) -> str:
    """On one line, with shapes as code, which Markdown would otherwise read as links."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(each if each.startswith("`") else re.sub(r"\[[^]]*]", r"`\g<0>`", each) for each in pieces)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def lineage(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if each.__module__.startswith("canter.")]


@functools.cache
def members_of(cls: type) -> dict[str, tuple[str, str]]:
    """Each one's spelling and meaning. An override that has no words of its own keeps its parent's."""
    found: dict[str, tuple[str, str]] = {}
    for owner in reversed(lineage(cls)):
        for name, spelling, meaning in members(owner):
            found[name] = spelling, prose(meaning) or found.get(name, ("", ""))[1]
    return found


def class_section(cls: type, left_out: list[str]) -> Iterator[str]:
    shown = (each for name, each in members_of(cls).items() if each[1] and name not in left_out)
    yield f"### `{cls.__name__}`"
    yield prose(summary(cls))
    yield table(["Member", "Meaning"], *([f"`{spelling}`", meaning] for spelling, meaning in shown))


def module_rows(module: Any, names: list[str]) -> Iterator[list[str]]:
    thing = None
    for name in names:
        if name.startswith("."):
            spelling, meaning = members_of(thing)[name[1:]]
            yield [f"`{thing.__name__}.{spelling}`", meaning]
        elif inspect.isfunction(thing := getattr(module, name)):
            yield [f"`{signature(name, definition(thing))}`", prose(thing.__doc__)]
        elif MADE_BY_CANTER.fullmatch(name):
            yield [f"`{name}`", prose(summary(thing))]
        else:
            yield [f"`{signature(name, definition(thing.__init__))}`", prose(thing.__doc__)]


@functools.cache
def built(algorithm: str) -> Agent:
    """With continuous actions, where it takes them."""
    entry = ALGORITHMS[algorithm]
    offered = (Spaces(leaves=(CATEGORY,), parts=(part,)) for part in (NUMBER, CHOICE))
    spaces = next(each for each in offered if why_unfit(entry, each) is None)
    return build_agent(entry.load(), spaces, entry.load().Settings(), seed=0)


def member_rows(agent: Agent) -> dict[str, list[str]]:
    cls, rows = type(agent), {}
    known, used = members_of(cls), called_by_canter(cls)
    for name in (each for each in (*HOOKS, *UPDATES, *VALUES) if each in known and each in used):
        (spelling, meaning), member = known[name], getattr(cls, name, None)
        if name in UPDATES and spelling != f"{name}(batch, random)":  # It is tied to that algorithm's `learn`.
            continue
        gives = "" if name in VALUES else "A network"
        if name not in VALUES and not name.startswith("make_"):
            gives = GIVES[ast.unparse(definition(member).returns)]
        rows[name] = [f"`{spelling}`" + " †" * is_tensor_only(member), gives, meaning]
    return rows


def parts_of(agent: Agent) -> dict[str, str]:
    """Its networks, parameters, targets and optimisers, each in a few words."""
    children = {name: each for name, each in agent.named_children() if name not in UNSHOWN}
    weights = {name: set(each.parameters()) for name, each in children.items() if not isinstance(each, Target)}
    weights |= {name: {each} for name, each in agent.named_parameters(recurse=False)}
    notes = {name: "a parameter" for name, _ in agent.named_parameters(recurse=False)}
    for name, child in children.items():
        kind = type(child)
        if isinstance(child, Target):
            followed = next(own for own, each in children.items() if each is child.online)
            notes[name] = "" if name == f"{followed}_target" else f"a target of `{followed}`"
        elif isinstance(child, Optimizer):
            trained = [own for own, each in weights.items() if each & set(child.weights)]
            notes[name] = "" if trained[0].startswith(name.partition("_")[0]) else f"of {quoted(trained)}"
        elif kind.__name__ in MODULES.get(module := kind.__module__.removeprefix("canter."), "").split():
            notes[name] = f"[`{kind.__name__}`](#canter{module.replace('.', '')})"
        else:
            notes[name] = ""
    return {name: f"`{name}` ({note})" if note else f"`{name}`" for name, note in notes.items()}


def extras_of(agent: Agent) -> dict[str, str]:
    """What `act` stores is seen by calling it. What learning adds is read from the source."""
    policy, cls = StatefulPolicy(agent, critics=True), type(agent)
    with torch.no_grad():
        leaves = {CATEGORY.name: torch.zeros(2, dtype=torch.int64)}
        stored = policy(leaves, None, policy.initial_memory(2), Random(0), False)[0].extras
    source = "".join(ast.unparse(definition(owner)) for owner in lineage(cls) if owner is not Agent)
    added = set(re.findall(r"(?:extras|stored)\['(\w+)']", source))
    for target in (definition(vars(owner)["target"]) for owner in lineage(cls) if "target" in vars(owner)):
        if ast.unparse(target.returns).startswith("dict"):
            added |= set(re.findall(r"'(\w+)': ", ast.unparse(target)))
    groups = {
        "Extras from `act`": stored,
        "Extras from learning": added - {*stored, *UNSHOWN},
        "In `obs.carry`": policy.carry_shapes,
    }
    return {title: f"{title}: {quoted(sorted(names))}." for title, names in groups.items() if names}


def algorithm_section(algorithm: str) -> Iterator[str]:
    """A relative shows only what differs from its parent."""
    agent, words = built(algorithm), [f"[`{algorithm}`](settings.md#{algorithm}): {ALGORITHMS[algorithm].summary}."]
    own = [describe(agent) for describe in (member_rows, parts_of, extras_of)]
    if parent := next(filter(None, map(registered_name, type(agent).__mro__[1:])), None):
        inherited = [describe(built(parent)) for describe in (member_rows, parts_of, extras_of)]
        gone = [name for name in inherited[0] | inherited[1] if name not in own[0] | own[1]]
        title = type(built(parent)).__name__
        words.append(f"As [`{title}`](#{title.lower()})" + (f", without {quoted(gone)}." if gone else "."))
        own = [{k: v for k, v in mine.items() if v != its.get(k)} for mine, its in zip(own, inherited, strict=True)]
    rows, parts, extras = own
    words += [f"It has {', '.join(parts.values())}."] if parts else []
    yield f"### `{type(agent).__name__}`"
    yield " ".join([*words, *extras.values()])
    if rows:
        yield table(["Member", "Gives", "Meaning"], *rows.values())


def sections() -> Iterator[str]:
    yield "## Classes"
    for path, left_out in CLASSES.items():
        module, _, name = path.rpartition(".")
        yield from class_section(getattr(importlib.import_module(f"canter.{module}"), name), left_out.split())
    yield "## Parts to import"
    for module, names in MODULES.items():
        yield f"### `canter.{module}`"
        yield table(["Name", "Meaning"], *module_rows(importlib.import_module(f"canter.{module}"), names.split()))
    yield "## Algorithms"
    for algorithm in ALGORITHMS:
        yield from algorithm_section(algorithm)


if __name__ == "__main__":
    page = REFERENCE / "building-blocks.md"
    page.write_text(refreshed(page.read_text("utf-8"), sections()), "utf-8")
