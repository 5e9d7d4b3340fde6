"""How an object's parts are read and written, wherever Python or PyTorch keeps them.

PyTorch keeps averages, hooks and parametrizations in closures, weak references and private tables.
"""

import functools
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer, swa_utils
from torch.utils.hooks import RemovableHandle

from canter.core.inspection import MISSING, REGISTRIES, cached, is_library
from canter.state.code import Variable, set_item, variables_of

CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict, Counter, SimpleNamespace, bytearray)
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
WITH_KWARGS = {f"{name}_with_kwargs": name for name in FORWARD_HOOKS}  # Each says which of those hooks take keywords.
MODULE_INTERNALS = {*vars(nn.Module()), "_has_warned"} - {"training"}  # A warning is due again in each process.
_OPTIMIZERS_OWN = ("_opt_called", "_optimizer_", "_warned_", "_zero_grad_")
_AVERAGES = ("get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn")


def attributes_of(value: Any) -> dict[str, Any]:
    """With a module's layers, weights, hooks and extra state, and a function's enclosed variables."""
    found = {name: each for name, each in getattr(value, "__dict__", {}).items() if isinstance(name, str)}
    if found and vars(value) is value:  # A dict that is its own attributes has them as items.
        return {}
    for name, slot in _slots(type(value)).items():
        if hasattr(value, name):
            found[name] = slot.__get__(value)
    if isinstance(value, nn.Module):
        registered = {name: each for registry in REGISTRIES for name, each in found[registry].items()}
        found = registered | {name: found[name] for name in sorted(found.keys() - MODULE_INTERNALS)}
        found |= {name: tuple(vars(value)[name].values()) for name in HOOKS if vars(value)[name]}
        found |= {name: _positions(value, name) for name in WITH_KWARGS if vars(value)[name]}
        if value._backward_hooks:
            found["_is_full_backward_hook"] = value._is_full_backward_hook
        if type(value).get_extra_state is not nn.Module.get_extra_state:
            found["_extra_state"] = value.get_extra_state()
    elif isinstance(value, Optimizer):  # A scheduler wraps `step`, only to check the order of calls.
        found = {name: found[name] for name in sorted(found) if name != "step" and not name.startswith(_OPTIMIZERS_OWN)}
        found |= {name: tuple(hooks.values()) for name in STEP_HOOKS if (hooks := vars(value).get(name))}
    elif isinstance(value, FunctionType):
        found |= {name: each for name, cell in _cells(value).items() if (each := cell.get()) is not MISSING}
        found |= {"__defaults__": value.__defaults__} if value.__defaults__ else {}
    return found


def set_attribute(target: Any, name: str, value: Any) -> None:
    """Without running the object's own `__setattr__`. `MISSING` removes the attribute."""
    if name in (HOOKS if isinstance(target, nn.Module) else STEP_HOOKS):
        hooks = vars(target)[name]
        keys = {id(hook): key for key, hook in hooks.items()}
        flags = {each: _positions(target, each) for each, table in WITH_KWARGS.items() if table == name}
        hooks.clear()
        for hook in () if value is MISSING else value:
            hooks[keys[id(hook)] if id(hook) in keys else RemovableHandle(hooks).id] = hook
        for each, positions in flags.items():
            set_attribute(target, each, positions)
    elif isinstance(target, nn.Module) and name in WITH_KWARGS:
        keys_in_order = enumerate(vars(target)[WITH_KWARGS[name]])
        vars(target)[name].clear()
        vars(target)[name].update((key, True) for at, key in keys_in_order if value is not MISSING and at in value)
    elif isinstance(target, nn.Module) and name == "_extra_state":
        target.set_extra_state(value)
    elif isinstance(target, FunctionType) and name in target.__code__.co_freevars:
        Variable((target.__closure__ or ())[target.__code__.co_freevars.index(name)], name).set(value)
    elif isinstance(target, FunctionType) and name == "__defaults__":
        target.__defaults__ = value
    elif slot := _slots(type(target)).get(name):
        slot.__delete__(target) if value is MISSING else slot.__set__(target, value)
    else:
        registries = [vars(target)[each] for each in REGISTRIES] if isinstance(target, nn.Module) else []
        home = next((registry for registry in registries if name in registry), vars(target))
        set_item(home, name, value)


def blank(cls: type, maxlen: int | None = None) -> Any:
    """An instance that holds nothing."""
    if cls is np.ndarray:
        return np.empty(0, object)
    base: Any = next(each for each in cls.__mro__ if each in CONTAINERS or each is object)
    instance = base.__new__(cls)
    if isinstance(instance, deque):
        deque.__init__(instance, maxlen=maxlen)
    elif isinstance(instance, nn.Module):
        nn.Module.__init__(instance)
    elif isinstance(instance, Optimizer) and is_library(cls):
        Optimizer.__init__(instance, [{"params": []}], {})
    elif isinstance(instance, Optimizer):  # That call patches the class, which breaks one that omits it.
        vars(instance).update(vars(torch.optim.SGD([{"params": []}])))
    return instance


def fill(container: Any, items: list[Any]) -> None:
    """A dict's items are pairs."""
    if isinstance(container, np.ndarray):
        container.resize(len(container) or len(items), refcheck=False)
        container[:] = np.fromiter(items, object)
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in items:
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _positions(module: nn.Module, flags: str) -> tuple[int, ...]:
    return tuple(at for at, key in enumerate(vars(module)[WITH_KWARGS[flags]]) if key in vars(module)[flags])


def _cells(function: FunctionType) -> dict[str, Variable]:
    enclosed = function.__code__.co_freevars
    return {each.name: each for each, is_read in variables_of(function) if is_read and each.name in enclosed}


@cached
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    owners = [owner for owner in cls.__mro__ if "__slots__" in vars(owner) or owner in (defaultdict, functools.partial)]
    members = {name: member for owner in owners for name, member in vars(owner).items()}
    return {
        name: each
        for name, each in members.items()
        if isinstance(each, MemberDescriptorType) and not name.endswith("__")
    }


def is_averaging(function: Any) -> bool:
    """Whether it is one of those that an `AveragedModel` is given."""
    return inspect.isfunction(function) and function.__module__ == swa_utils.__name__ and "." in function.__qualname__


def averaging_recipe(function: Callable[..., Any]) -> list[Any]:
    decay = inspect.getclosurevars(inspect.unwrap(function)).nonlocals.get("decay")
    return [function.__qualname__.partition(".")[0], *([] if decay is None else [float(decay)])]


def averaging_from(recipe: list[Any]) -> Any:
    maker, *decay = recipe
    return getattr(swa_utils, maker)(*decay) if maker in _AVERAGES else MISSING


def class_of(value: Any) -> type:
    """Not the one that PyTorch makes up for a parametrized layer."""
    cls = type(value)
    return cls.__bases__[0] if cls.__module__ == parametrize.__name__ and cls.__name__ not in vars(parametrize) else cls


def match_parametrizations(module: nn.Module) -> None:
    """Gives a layer the class that computes its `parametrizations`, or its own class if it has none."""
    held = module._modules.get("parametrizations")
    wanted = list(held) if isinstance(held, nn.ModuleDict) else []
    made_up = {} if class_of(module) is type(module) else vars(type(module))
    if wanted != [name for name, each in made_up.items() if isinstance(each, property)]:
        module.__class__ = class_of(module)
        if wanted:
            parametrize._inject_new_class(module)
        for name in wanted:
            parametrize._inject_property(module, name)


def gradient_hooks(tensor: Tensor) -> tuple[Any, ...]:
    return tuple((tensor._backward_hooks or {}).values())


def set_gradient_hooks(tensor: Tensor, hooks: tuple[Any, ...]) -> None:
    if hooks != gradient_hooks(tensor):
        (tensor._backward_hooks or {}).clear()
        for hook in hooks if tensor.requires_grad else ():
            tensor.register_hook(hook)  # type: ignore[no-untyped-call]


def hook_tables(objects: Iterable[Any]) -> Iterator[dict[int, Any]]:
    """Those of the layers, optimisers and tensors among these."""
    for each in objects:
        if isinstance(each, nn.Module):
            yield from (vars(each)[name] for name in HOOKS)
        elif isinstance(each, Optimizer):
            yield from (vars(each)[name] for name in STEP_HOOKS if name in vars(each))
        elif isinstance(each, Tensor) and each._backward_hooks:
            yield each._backward_hooks


def hook_of(handle: RemovableHandle) -> Any:
    """None once it has been removed."""
    return (handle.hooks_dict_ref() or {}).get(handle.id)


def handle_for(hook: Any, objects: Collection[Any]) -> Any:
    """One that removes the hook from one of these objects, where no handle among them does."""
    if hook is None:
        return RemovableHandle(OrderedDict())
    keys = {each.id for each in objects if isinstance(each, RemovableHandle)}
    for hooks in hook_tables(objects):
        for key in [key for key, each in hooks.items() if each is hook and key not in keys]:
            handle = RemovableHandle(hooks)
            handle.id = key
            return handle
    return MISSING
