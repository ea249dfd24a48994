"""The base classes of the modules that replace a submodule of a transformers model."""

from typing import Any

from torch import nn


class HooklessModule(nn.Module):
    """Calls `forward` directly and runs no hooks. Hook dispatch is a measurable part of a CPU decode step."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__call__ = cls.forward  # type: ignore[method-assign]


class ModuleWrapper(nn.Module):
    """Forwards unknown attributes to `original`, because model code reads the attributes of its submodules."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("original"), name)
