"""The table of patches: one file for each piece of shared state."""

from . import (
    compile_turn,
    compiler_flags,
    decomposition_turn,
    dispatch_mode_flags,
    export_turn,
    fake_cuda_guard,
    fx_module_methods,
    fx_node_metadata,
    fx_trace_turn,
    fx_tracing_flag,
    make_fx_turn,
    triton_autotuner,
)

# The turns come first, so that a trace which meets the other patches also delays their removal.
PATCHES = (
    compile_turn.PATCH,
    fx_trace_turn.PATCH,
    make_fx_turn.PATCH,
    export_turn.PATCH,
    decomposition_turn.PATCH,
    fx_tracing_flag.PATCH,
    fx_module_methods.PATCH,
    fx_node_metadata.PATCH,
    compiler_flags.PATCH,
    dispatch_mode_flags.PATCH,
    fake_cuda_guard.PATCH,
    triton_autotuner.PATCH,
)
