"""The ids of environments with several agents: PettingZoo's own, mpe2's, and Flatland."""

import importlib
import importlib.util
import re
import sys
from typing import Any

from gymnasium.envs.registration import EnvSpec

from canter.core.errors import SettingError, missing_extra

_FLATLAND = f"{__package__}.flatland:Flatland"
_VERSION = re.compile(r"_v(?=\d+$)")


class TeamSpec(EnvSpec):
    """Its entry point builds a PettingZoo environment, which `gymnasium.make` would refuse."""

    def build(self, kwargs: dict[str, Any]) -> Any:
        creator: Any = self.entry_point
        try:
            return creator(**self.kwargs | kwargs)
        except TypeError as error:  # PettingZoo's makers pass on any keyword, so it cannot be checked beforehand.
            if "unexpected keyword" not in str(error):
                raise
            raise SettingError(f"env_kwargs does not fit {self.id}: {error}.") from None


def specs(env_id: str) -> dict[str, EnvSpec]:
    """Keyed by ids that are spelled as `env_id` is: with or without a namespace, and with `_v` or `-v`.

    An environment that has both forms is given in the parallel one.
    """
    found: dict[str, EnvSpec] = {"Flatland-v0": TeamSpec("Flatland-v0", _FLATLAND)}
    if env_id in found:
        return found
    if not importlib.util.find_spec("pettingzoo"):
        if _VERSION.search(env_id):
            raise missing_extra("multi-agent", env_id)
        return found
    if "pettingzoo" not in sys.modules and not env_id.islower():  # Its own ids are in lower case.
        return found
    import pettingzoo

    if importlib.util.find_spec("mpe2") and env_id not in pettingzoo.aec_registry:
        importlib.import_module("mpe2")  # Registers its ids.
    for known, spec in (pettingzoo.aec_registry | pettingzoo.parallel_registry).items():
        cycles = {} if spec.max_cycles in (None, -1) else {"max_cycles": spec.max_cycles}
        spelled = known if "/" in env_id else known.rpartition("/")[2]
        spelled = re.sub(r"-v(?=\d+$)", "_v", spelled) if _VERSION.search(env_id) else spelled
        found[spelled] = TeamSpec(known, spec.entry_point, kwargs=cycles | spec.kwargs)
    return found
