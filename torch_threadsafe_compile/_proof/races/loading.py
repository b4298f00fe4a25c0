"""Loading models with torch, transformers and accelerate."""

import functools
import importlib
import importlib.metadata
import importlib.util
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..interleaving import PATIENCE, Gate, spawn, spawn_parked
from . import Requirement, race
from .support import Counting, Pause, X, first_in_first_out, forbid_waiting, no_pause, while_parked


def _has_transformers_5() -> bool:
    found = importlib.metadata.distributions(name="transformers")
    return any(int(it.version.partition(".")[0]) >= 5 for it in found)


_WITH_TRANSFORMERS: dict[str, Any] = {
    "needs": Requirement("transformers 5", _has_transformers_5),
    "slow": True,
}
_ACCELERATE = Requirement("accelerate", lambda: importlib.util.find_spec("accelerate"))


class _Settings:
    pass


def _saved(value: object) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@race("default_device", "compiled again")
def warm_call_beside_a_default_device() -> None:
    def on_meta(pause: Pause) -> None:
        torch.set_default_device("meta")
        pause()
        torch.set_default_device(None)

    compiled = torch.compile(lambda: torch.ones(2), backend=(backend := Counting()))
    compiled()
    assert not while_parked(on_meta, compiled).is_meta
    assert len(backend.compiles) == 1, "compiled again"


@race("torch_load", "Weights only load failed")
def overlapping_safe_globals() -> None:
    def load(pause: Pause) -> object:
        with torch.serialization.safe_globals([_Settings]):
            pause()
            return torch.load(_saved(_Settings()))

    assert all(isinstance(it, _Settings) for it in first_in_first_out(load, load))
    assert _Settings not in while_parked(load, torch.serialization.get_safe_globals)


@race("torch_load", "found the repository's module")
def import_beside_a_hub_load() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "hubconf.py").write_text("def model(work):\n    return work()")
        Path(folder, "module_of_a_repository.py").touch()
        find = functools.partial(importlib.util.find_spec, "module_of_a_repository")

        def load(pause: Pause) -> None:
            hub: Any = torch.hub
            assert hub.load(folder, "model", lambda: (pause(), find())[1], source="local")

        assert while_parked(load, find) is None, "found the repository's module"


@race("package_importer", "half imported")
def threads_share_a_package_importer() -> None:
    from torch.package.package_exporter import PackageExporter
    from torch.package.package_importer import PackageImporter

    with PackageExporter(file := io.BytesIO()) as exporter:
        exporter.extern("sys")
        exporter.save_source_string("model", "import sys\nsys.pause_import()\nready = True")
    importer: Any = PackageImporter(io.BytesIO(file.getvalue()))
    gate = Gate()
    vars(sys)["pause_import"] = gate.park
    first = spawn_parked(gate, importer.import_module, "model")

    def open_at_the_lock(frame: Any, *_: object) -> None:
        if frame.f_code.co_name == "_one_at_a_time":  # it has come as far as it can
            gate.open()

    def second() -> bool:
        sys.setprofile(open_at_the_lock)
        return hasattr(importer.import_module("model"), "ready")

    assert spawn(second).result(PATIENCE), "got a half imported module"
    gate.open()
    first.result(PATIENCE)


@race("accelerate_loads", "on the meta device", needs=_ACCELERATE)
def layer_beside_empty_weights() -> None:
    accelerate = importlib.import_module("accelerate")

    def build_empty(pause: Pause) -> nn.Linear:
        with accelerate.init_empty_weights():
            pause()
            return nn.Linear(2, 2)

    def build() -> nn.Linear:
        return nn.Linear(2, 2)

    assert not while_parked(build_empty, build).weight.is_meta, "a layer is on the meta device"
    assert all(layer.weight.is_meta for layer in first_in_first_out(build_empty, build_empty))
    assert not build().weight.is_meta, "later layers are on the meta device"


def _tiny_llama() -> Any:
    transformers = importlib.import_module("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, tie_word_embeddings=True, use_cache=False
    )
    return transformers.LlamaForCausalLM(config).eval()


@race("transformers_loads", "computed in bfloat16", **_WITH_TRANSFORMERS)
def request_beside_from_pretrained() -> None:
    saved, folder = _tiny_llama(), tempfile.TemporaryDirectory()
    saved.save_pretrained(folder.name)

    def load(pause: Pause = no_pause, dtype: torch.dtype = torch.bfloat16) -> Any:
        def post_init(model: Any) -> None:
            pause()
            type(saved).post_init(model)

        pausing: Any = type("Pausing", (type(saved),), {"post_init": post_init})
        return pausing.from_pretrained(folder.name, dtype=dtype)

    def request(x: torch.Tensor) -> torch.Tensor:
        return x + torch.arange(4) / 3 + torch.linspace(0, 1, 4, dtype=torch.get_default_dtype())

    compiled = torch.compile(request, backend=(backend := Counting()), fullgraph=True)
    cold = torch.compile(lambda x: request(x), backend=backend, fullgraph=True)
    expected = compiled(X)
    forbid_waiting()
    with folder:
        results = while_parked(load, lambda: [request(X), compiled(X), cold(X)])
        assert all(torch.equal(it, expected) for it in results), "computed in bfloat16"
        assert torch.equal(cold(X), expected) and len(backend.compiles) == 2, "compiled again"
        models = [*first_in_first_out(load, lambda pause: load(pause, torch.float16)), load()]
    for model, dtype in zip(models, (torch.bfloat16, torch.float16, torch.bfloat16), strict=True):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model.lm_head.weight, saved.lm_head.weight.to(dtype))
    assert torch.get_default_dtype() is torch.float32


@race("transformers_outputs", "lost hidden states", **_WITH_TRANSFORMERS)
def hidden_states_beside_an_export() -> None:
    served, exported, ids = _tiny_llama(), _tiny_llama(), torch.arange(4)[None]

    def request(pause: Pause = no_pause) -> Any:
        with served.model.layers[1].register_forward_pre_hook(lambda *_: (pause(), None)[1]):
            return served(ids, output_hidden_states=True).hidden_states

    def export(pause: Pause) -> None:
        exported.model.layers[1].register_forward_pre_hook(lambda *_: (pause(), None)[1])
        torch.export.export(exported, (ids,), strict=False)

    expected = request()
    states, _ = first_in_first_out(request, export)
    assert len(states) == len(expected), "lost hidden states"
    assert all(map(torch.equal, states, expected))
