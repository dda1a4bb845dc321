"""The memories that a config asks for."""

import inspect
from typing import Any

from longcarry.configs.errors import UserError
from longcarry.configs.own_memory import OwnMemoryConfig, module_of, options_class
from longcarry.configs.schema import ModelConfig
from longcarry.model.dsrn import DSRN
from longcarry.model.memory import InjectedMemory, Memory
from longcarry.model.moda import DepthPath, LinearPath


def memories_of(model: ModelConfig) -> list[Memory[Any]]:
    memories: list[Memory[Any]] = []
    if model.moda and model.has_linear_path:
        memories.append(LinearPath("moda", model.moda, model))
    if model.moda and model.has_depth_path:
        memories.append(DepthPath("moda", model.moda, model))
    return [*memories, *injected_memories_of(model)]


def injected_memories_of(model: ModelConfig) -> list[InjectedMemory[Any]]:
    """In the order in which they run after a layer that has several: DSRN, and then the user's by name."""
    memories: list[InjectedMemory[Any]] = []
    if model.dsrn:
        memories.append(DSRN("dsrn", model.dsrn, model, model.dsrn.stride))
    for name, entry in sorted(model.memories.items()):
        memory_class = _class_in(name, entry)
        options = options_class(name, entry).model_validate(entry.model_extra)
        memories.append(memory_class(name, options, model, entry.stride))
    return memories


def has_recurrent_state(model: ModelConfig) -> bool:
    """Whether anything crosses a cut beside attention's keys and values."""
    return any(memory.state_shapes() for memory in memories_of(model))


def _class_in(name: str, entry: OwnMemoryConfig) -> type[InjectedMemory[Any]]:
    module = module_of(name, entry)
    defined = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == module.__name__]
    classes = [kind for kind in defined if issubclass(kind, InjectedMemory)]
    if len(classes) != 1:
        raise UserError(f"{entry.file} must define one subclass of InjectedMemory, and it defines {len(classes)}")
    if missing := classes[0].__abstractmethods__:
        raise UserError(f"{classes[0].__name__} in {entry.file} must define {' and '.join(sorted(missing))}")
    return classes[0]
