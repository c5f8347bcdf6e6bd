"""Imports PyIceberg without the dependencies that are slow to load, and that a step seldom uses."""

import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

_DEFERRED_MODULES = (
    "pyarrow.dataset",  # It loads pandas.
    "pyiceberg.expressions.parser",
    "strictyaml",
)


class _DeferredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # The import system looks for dunder attributes.
        if name.startswith("__"):
            raise AttributeError(name)
        self.unregister_module()
        return getattr(import_module(self.__name__), name)

    def unregister_module(self) -> None:
        if sys.modules.get(self.__name__) is self:
            with suppress(KeyError):
                del sys.modules[self.__name__]


def import_pyiceberg() -> None:
    """Only PyIceberg keeps the proxies, and each imports its real module on first use."""
    proxies = [_DeferredModule(name) for name in _DEFERRED_MODULES]
    for proxy in proxies:
        sys.modules.setdefault(proxy.__name__, proxy)
    try:
        import_module("pyiceberg.expressions")
        import_module("pyiceberg.io.pyarrow")
    finally:
        for proxy in proxies:
            proxy.unregister_module()
