"""Module globals that are set for the length of one call, and need nothing but to be per thread."""

from types import ModuleType

from .._mechanisms.code_swap import rebind_globals
from .._mechanisms.per_thread import per_thread_globals
from .._mechanisms.wrappers import own_function
from .._patch import Edit, NotNeeded, Patch


def _patch(name: str, module: str, **idle_values: object) -> Patch:
    return Patch(name, module, lambda found: per_thread_globals(found, idle_values))


def _plan_optimized_module_flag(eval_frame: ModuleType) -> list[Edit]:
    if not any("in_optimized_module" in name for name in vars(eval_frame)):  # 2.9
        raise NotNeeded("this torch has no such flag")
    return per_thread_globals(eval_frame, {"_in_optimized_module": False})


def _plan_graph_break_flag(utils: ModuleType) -> list[Edit]:
    idle_values: dict[str, object] = {"_error_on_graph_break": False}
    if "_cudagraph_override" in vars(utils):  # set in the same way by newer releases
        idle_values["_cudagraph_override"] = None
    return per_thread_globals(utils, idle_values)


def _plan_fake_kernel_context(fake_impl: ModuleType) -> list[Edit]:
    return per_thread_globals(fake_impl, {"global_ctx_getter": fake_impl.get_none})


def _plan_module_types(symbolic_convert: ModuleType) -> list[Edit]:
    import_name = own_function(symbolic_convert, "InstructionTranslatorBase.IMPORT_NAME")
    if "istype" not in import_name.__code__.co_names:
        raise NotNeeded("this Dynamo accepts modules of any type")
    return [rebind_globals(import_name, istype=isinstance)]


PATCHES = (
    # A module with per-thread globals has a type of its own, and importing from it breaks a graph
    # (to torch 2.11).
    Patch("module_types", "torch._dynamo.symbolic_convert", _plan_module_types),
    # A compile lifts the current trace's patches, which must be its own thread's.
    _patch("fx_current_patcher", "torch.fx._symbolic_trace", CURRENT_PATCHER=None),
    # During a compile, other threads' new graphs become `_LazyGraphModule`s.
    _patch(
        "fx_lazy_graph_flag",
        "torch.fx._lazy_graph_module",
        _use_lazy_graph_module_flag=False,
        _force_skip_lazy_graph_module_flag=False,
    ),
    # Overlapping calls of compiled modules leave it true, which turns `ModTracker` off (from 2.10).
    Patch("optimized_module_flag", "torch._dynamo.eval_frame", _plan_optimized_module_flag),
    # One thread's `error_on_graph_break(True)` makes graph breaks an error in all.
    Patch("graph_break_flag", "torch._dynamo.utils", _plan_graph_break_flag),
    # `torch.library.get_ctx()` in one thread's fake kernel gets the context of another's.
    Patch("fake_kernel_context", "torch._library.fake_impl", _plan_fake_kernel_context),
)
