"""The table through which a running graph reaches streams and other objects (from 2.10).

Each compiled call that needs it refills it, and each compile empties it. A graph in another thread
then gets the wrong object, or raises "Index not registered in index_to_user_object_weakref".
"""

import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._mechanisms.code_swap import uses_global
from .._mechanisms.edits import Actions, SetAttribute, WrapFunction, hide_from_dynamo
from .._mechanisms.inherited import Inherited
from .._mechanisms.wrappers import own_function
from .._patch import Edit, NotNeeded, Patch, require


class _Table:
    """A list or dict for each thread. One that was from-imported serves the real one after undo."""

    def __init__(self, real: Any) -> None:
        self._real, self._own, self._active = real, Inherited[Any](type(real)), False
        self._was_filled = False  # in any thread. Until then, warm calls need not look for theirs.

    def _get(self) -> Any:
        return self._own.get() if self._active else self._real

    def activate(self) -> None:
        self._active = True

    def deactivate(self) -> None:
        self._active = False

    def __getattr__(self, name: str) -> Any:
        if name != "clear":
            self._was_filled = True
        return getattr(self._get(), name)

    def __getitem__(self, key: Any) -> Any:
        return self._get()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._was_filled = True
        self._get()[key] = value

    def __len__(self) -> int:
        return len(self._get()) if self._was_filled or not self._active else 0

    def __iter__(self) -> Iterator[Any]:
        yield from self._get()


_tables: dict[str, _Table] = {}


def _store_in_place(_original: object, _self: None, objects: Any, _kwargs: Any) -> None:
    _tables["index_to_external_object_weakref"][:] = map(weakref.ref, objects)


def _plan(dynamo: ModuleType) -> list[Edit]:
    if "graph_bytecode_inputs" not in vars(dynamo) and hasattr(
        dynamo.utils, "user_obj_id_to_weakref"
    ):
        raise NotNeeded("this torch finds the objects by their ids")
    inputs = require(dynamo, "graph_bytecode_inputs")
    hide_from_dynamo(
        *(member for member in vars(_Table).values() if callable(member)), with_callees=True
    )
    edits: list[Edit] = []
    for name in ("index_to_external_object_weakref", "keep_alive"):
        real = require(inputs, name)
        table = _tables.setdefault(name, _Table(real))
        importer = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers", inputs)
        edits.append(Actions(table.activate, table.deactivate))
        for module in {inputs, importer}:
            if vars(module).get(name) is real:
                edits.append(SetAttribute(module, name, table))
    store = own_function(inputs, "store_user_object_weakrefs")
    # On 2.15 it would put a new list in the table's place.
    if uses_global(store, "index_to_external_object_weakref", "STORE_GLOBAL"):
        edits.append(WrapFunction(inputs, "store_user_object_weakrefs", _store_in_place))
    return edits


PATCH = Patch("graph_inputs", "torch._dynamo", _plan)
