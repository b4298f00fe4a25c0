"""The flags behind `torch.compiler.is_compiling` and `is_exporting` (to torch 2.15).

Export sets them, and from 2.13 so does every compile. Libraries in other threads then take their
compile path: transformers returns one thread's hidden states to another.
"""

from types import ModuleType

from .._mechanisms.per_thread import per_thread_globals
from .._patch import Edit, NotNeeded, Patch


def _plan(compiler: ModuleType) -> list[Edit]:
    flags = ["_is_compiling_flag", "_is_exporting_flag"]
    if "_STASH_OBJ_IN_TLS" in vars(compiler) and vars(compiler).keys().isdisjoint(flags):
        raise NotNeeded("this torch keeps the flags per thread")
    if "_is_non_strict_tracing_flag" in vars(compiler):  # from 2.12
        flags.append("_is_non_strict_tracing_flag")
    return per_thread_globals(compiler, dict.fromkeys(flags, False))


PATCH = Patch("compiler_flags", "torch.compiler", _plan)
