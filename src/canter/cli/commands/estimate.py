"""`canter estimate`. It is apart from the other commands on a policy, since even its help needs PyTorch."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

from canter.cli import print_json
from canter.cli.parser import Parser
from canter.cli.stored import PATH_HELP, PolicyOptions, open_policy
from canter.core.settings import settings_of
from canter.offline.estimation import METHODS, Question, estimate
from canter.offline.fitting import FitSettings
from canter.runs.policy_file import PolicyFile, find_policy_file
from canter.runs.settings import RunSettings


class EstimateOptions(PolicyOptions, Question):
    columns: dict[str, Any] = field(default_factory=dict)  # Your own names, as in obs=level,price action=power.
    methods: tuple[str, ...] = ()  # Names, or your own as file.py:Class. Empty: all that can answer.
    agent: str | None = None  # With several agents: the one whose transitions the data hold.
    json: bool = False  # Print JSON, with every seed's estimate.


def run_estimate(words: Sequence[str]) -> int:
    """Estimates a policy's discounted return or reward rate from logged data, without touching an environment."""
    parser = Parser(
        "estimate",
        run_estimate.__doc__,
        path=PATH_HELP,
        data="a CSV, Parquet, Excel or .npz file, a Minari dataset's folder or local id, or a run's folder",
    )
    parser.epilog = f"The methods are {', '.join(METHODS)}."
    parser.offer("Flags", EstimateOptions)
    parser.offer("Fitting, where each method has its own defaults", FitSettings, defaults=False)
    offered = set(settings_of(FitSettings))
    for name, kind in METHODS.items():
        if own := [setting for setting in settings_of(kind.Settings) if setting not in offered]:
            parser.offer(f"Of {name} and related methods", kind.Settings, own, defaults=False)
            offered.update(own)
    arguments, typed = parser.read(words)

    # A flag that names one of the policy's own settings is for loading it. The rest are for the methods.
    trained = PolicyFile.read(find_policy_file(arguments.path))
    of_policy = trained.setting_names - offered - settings_of(RunSettings).keys()
    of_methods = {name: typed.pop(name) for name in typed.keys() - of_policy - settings_of(EstimateOptions).keys()}
    policy, stored, options = open_policy(arguments.path, typed, EstimateOptions)
    policy = policy if options.agent is None else policy[options.agent]
    asked = {name: getattr(options, name) for name in ("columns", "methods", *settings_of(Question))}
    result = estimate(policy, arguments.data, **asked, **of_methods)
    if options.json:
        rows = result.table.to_dict("index")
        print_json(
            {
                "algorithm": stored.algorithm,
                "step": stored.step,
                "gamma": result.gamma,
                "transitions": result.transitions,
                "episodes": result.episodes,
                "methods": {name: rows[name] | {"values": each.tolist()} for name, each in result.values.items()},
            }
        )
    else:
        print(f"{stored.algorithm} after {stored.step:,} steps, on {arguments.data}\n{result}")
    return 0
