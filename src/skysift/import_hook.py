"""Register the xarray accessor without making `skysift --help` wait for xarray."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(trigger: str, follower: str) -> None:
    """Import `follower` as soon as `trigger` has been imported."""
    if trigger in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(trigger, follower))


class _Finder:
    def __init__(self, trigger: str, follower: str) -> None:
        self._trigger, self._follower, self._searching = trigger, follower, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._trigger or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self._follower)

            spec.loader.exec_module = execute_and_follow
        return spec
