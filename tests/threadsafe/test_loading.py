"""What loaders share beyond the races, and what must keep working beside the patches."""

import io
import mmap
import os
import sys
import types

import pytest
import torch
from torch import nn
from torch.serialization import add_safe_globals, get_safe_globals, safe_globals

import torch_threadsafe_compile as library
from tests.harness import PATIENCE, spawn
from torch_threadsafe_compile._patch import Patch, Unsupported
from torch_threadsafe_compile._proof.races.loading import _tiny_llama
from torch_threadsafe_compile._proof.races.support import Counting, while_parked
from torch_threadsafe_compile._registry import Registry

from .support import fresh, snapshot


def beside(block, look):
    """What `look` gives inside the block, and in another thread meanwhile."""
    with block:
        return look(), spawn(look).result(PATIENCE)


def blocks_of_transformers_stay_in_their_thread():
    import accelerate.big_modeling
    from transformers import PreTrainedModel, initialization, monkey_patching
    from transformers.integrations import hub_kernels
    from transformers.integrations.accelerate import skip_device_map_check
    from transformers.models.llama import modeling_llama

    def initializes():
        weight = torch.ones(2)
        weight._is_hf_initialized = True
        bare_global = eval("constant_", vars(nn.modules.activation))
        nn.init.zeros_(weight), bare_global(weight, 0)
        return not weight.any()

    class Other(modeling_llama.LlamaMLP):
        pass

    def uses_other():
        mlp = modeling_llama.LlamaDecoderLayer(config, 0).mlp
        assert eval("isinstance(mlp, LlamaMLP)", vars(modeling_llama), {"mlp": mlp})
        return type(mlp) is Other

    config, tie = _tiny_llama().config, PreTrainedModel.tie_weights
    check, before = accelerate.big_modeling.check_device_map, snapshot()
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and "__dir__" in vars(module):
            del sys.modules[name]  # an alias: `apply_patches` would import all that it stands for
    monkey_patching.register_patch_mapping({"LlamaMLP": Other})
    for block, is_in_force in [
        (initialization.guard_torch_init_functions(), lambda: not initializes()),
        (initialization.no_init_weights(), lambda: not initializes()),
        (initialization.no_tie_weights(), lambda: PreTrainedModel.tie_weights is not tie),
        (monkey_patching.apply_patches(), uses_other),
        (skip_device_map_check(), lambda: accelerate.big_modeling.check_device_map is not check),
        (hub_kernels.allow_all_hub_kernels(), lambda: hub_kernels.ALLOW_ALL_KERNELS is True),
    ]:
        assert beside(block, is_in_force) == (True, False), block.func
        assert not is_in_force()
    monkey_patching.clear_patch_mapping()
    assert snapshot().items() >= before.items()


def hidden_states_compile_once_for_all_threads():
    model, ids, backend = _tiny_llama(), torch.arange(4)[None], Counting()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    expected = model(ids, output_hidden_states=True).hidden_states
    for _ in range(2):
        output = spawn(lambda: compiled(ids, output_hidden_states=True)).result(PATIENCE)
        torch.testing.assert_close(output.hidden_states, expected)
    assert len(backend.compiles) == 1


def built_in_bfloat16():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8}
    found = {}
    for family in ("gemma3_text", "mamba", "wav2vec2"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes, num_attention_heads=4)
        config.conv_dim = (4,) * 7
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        found[family] = {**model.state_dict(), **dict(model.named_buffers())}
    return found


@fresh
def test_transformers():
    """In one process, since importing it takes longer than all the rest."""
    expected = built_in_bfloat16()
    import transformers
    from transformers.utils import import_utils

    library.enable(strict=True)
    library.disable()
    import_utils.direct_transformers_import(transformers.__path__[0])  # as its own imports do
    assert sys.modules["transformers"] is not transformers
    library.enable(strict=True)
    torch.testing.assert_close(built_in_bfloat16(), expected, rtol=0, atol=0)
    blocks_of_transformers_stay_in_their_thread()
    hidden_states_compile_once_for_all_threads()


@fresh
def test_safe_globals_of_a_block_and_of_all():
    from accelerate.utils.other import load

    library.enable(strict=True)
    before = set(get_safe_globals())

    def added():
        return set(get_safe_globals()) - before

    with safe_globals([range]):
        add_safe_globals([slice])
        assert beside(safe_globals([range, slice]), added) == ({range, slice}, {slice})
        torch.save(1, file := io.BytesIO())
        assert load(io.BytesIO(file.getvalue())) == 1
        assert added() == {range, slice}
    assert added() == {slice}
    with safe_globals([range]):
        torch.serialization.clear_safe_globals()
        assert get_safe_globals() == []


class Later:
    """Pauses a load once all that comes before it has been read."""

    def __setstate__(self, _state):
        Later.pause()


@fresh
def test_a_load_validates_its_own_sparse_tensors():
    library.enable(strict=True)
    invalid, later = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False), Later()
    later.state = 1
    torch.save([invalid, later], bad := io.BytesIO())
    torch.save(1, good := io.BytesIO())
    torch.sparse.check_sparse_tensor_invariants.enable()

    def load_invalid(pause):
        Later.pause = pause
        with pytest.raises(RuntimeError, match="inconsistent with indices"), safe_globals([Later]):
            torch.load(io.BytesIO(bad.getvalue()))

    assert while_parked(load_invalid, lambda: torch.load(io.BytesIO(good.getvalue()))) == 1


@fresh
def test_options_of_serialization_hold_for_all_unless_in_a_block():
    library.enable(strict=True)
    options = torch.serialization
    block = options.set_default_mmap_options(mmap.MAP_SHARED)
    assert beside(block, options.get_default_mmap_options) == (mmap.MAP_SHARED, mmap.MAP_PRIVATE)
    options.set_default_mmap_options(mmap.MAP_SHARED)
    options.set_crc32_options(False)
    assert spawn(options.get_default_mmap_options).result(PATIENCE) == mmap.MAP_SHARED
    assert spawn(options.get_crc32_options).result(PATIENCE) is False


@fresh
def test_compiled_code_follows_its_own_threads_default_device():
    library.enable(strict=True)
    for make in (lambda: torch.ones(2), lambda: torch.ones(2).to(torch.get_default_device())):
        compiled = torch.compile(make, backend="aot_eager")
        for device in ("cpu", "meta", "cpu"):
            torch.set_default_device(device)
            assert compiled().device.type == device
            assert not spawn(compiled).result(PATIENCE).is_meta
            # After None, `get_default_device` raises on stock torch 2.9.
            torch.set_default_device(None if torch.__version__ >= "2.10" else "cpu")
            assert not compiled().is_meta


@fresh
def test_a_forked_child_has_no_overlays_of_other_threads():
    from accelerate import init_empty_weights

    def build_empty(pause):
        with init_empty_weights():
            pause()

    def fork():
        if not (child := os.fork()):
            os._exit(vars(nn.Module)["register_parameter"] is not original)
        return os.waitpid(child, 0)[1]

    library.enable(strict=True)
    original = nn.Module.register_parameter
    assert while_parked(build_empty, fork) == 0


@fresh
def test_a_warning_names_the_package_that_the_patch_edits():
    def refuse(_module):
        raise Unsupported("too new")

    sys.modules["other"] = types.ModuleType("other")
    sys.modules["other"].__version__ = "9.1"
    library._REGISTRY = Registry([Patch("loads", "other", refuse)])
    with pytest.warns(library.UnsupportedPatchWarning, match="cannot apply to other 9.1"):
        library.enable()
