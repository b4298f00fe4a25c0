"""The target's pass for training, against transformers' own on one document at a time."""

import importlib.util

import numpy as np
import pytest
import torch

from dflash_reference._concurrency.compiling import compiler_settings
from dflash_reference._target import graphed_taps
from dflash_reference._target import kernels as bindings
from dflash_reference._target import taps as tap_reading
from dflash_reference._target.graphed_taps import GraphedTapReader, PassLimits, can_graph_passes
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from dflash_reference._target.taps import TapReader, make_fuser

from .test_step import Rerun
from .tiny import distance

CPU = torch.device("cpu")
PACKED = ["llama", "qwen2", "qwen3", "qwen3_moe"]
ONE_BY_ONE = ["qwen3_5", "qwen3_5_nested", "qwen3_5_moe", "mistral_sliding", "gpt2", "mamba"]


def documents(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(256, size=length, dtype=np.int32) for length in lengths]


def check_reader(reader, plain, taps, lengths, tolerance):
    texts = documents(*lengths)
    for text, found in zip(texts, reader.read(texts), strict=True):
        expected = plain.hidden_states(torch.tensor(text).long(), taps)
        assert max(map(distance, found, expected)) < tolerance


@pytest.mark.parametrize("kind", PACKED + ONE_BY_ONE)
def test_each_document_gets_what_it_would_get_alone(target_folder, kind):
    target = Target.load(TargetInfo(target_folder(kind)), Placement(CPU, torch.float32))
    taps = [0] if kind == "gpt2" else [2, 0]
    reader = TapReader(target, taps, with_final=True)
    assert reader.packs == (kind in PACKED)
    if target.info.is_checked:  # on a GPU this layout is assumed, not found
        assert target._layout == ("model.layers", 1)
    check_reader(reader, target, taps, (30, 2, 70), 1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5", "mamba"])
@pytest.mark.parametrize(("with_final", "layers"), [(False, [0, 1]), (True, [0, 1, 2, 3])])
def test_no_logits_no_needless_layer_and_no_padding(target_folder, kind, with_final, layers):
    target, seen = Target.load(TargetInfo(target_folder(kind)), Placement(CPU, torch.float32)), []
    assert target.embed_and_head.transform  # which is verified once, by a whole pass
    for index, layer in enumerate(target.layers):
        layer.register_forward_pre_hook(lambda _, rows, i=index: seen.append((i, rows[0].shape[1])))
    target.model.get_output_embeddings().register_forward_hook(lambda *_: seen.append("logits"))
    TapReader(target, [1, 0], with_final).read(documents(13))
    assert seen == [(index, 13) for index in layers]


def test_a_target_whose_layers_cannot_be_hooked_runs_whole_and_says_so(target_folder):
    target = Target.load(TargetInfo(target_folder("llama")), Placement(CPU, torch.float32))
    target._layout = target._layout._replace(layers=None)
    reader = TapReader(target, [1], with_final=True)
    check_reader(reader, target, [1], (9, 20), 1e-6)
    assert "runs to its end" in reader.shortcoming


def test_rope_that_follows_the_longest_document_is_not_packed(target_folder):
    info = TargetInfo(target_folder("llama"))
    info.config.rope_parameters["rope_type"] = "dynamic"
    assert not info.can_pack(CPU)


def test_fused_modules_compile_once_for_all_lengths(target_folder, monkeypatch):
    graphs, compile_plainly = [], torch.compile

    def count(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: compile_plainly(function, backend=count))
    target = Target.load(TargetInfo(target_folder("qwen3_5")), Placement(CPU, torch.float32))
    reader = TapReader(target, [2], with_final=True, fuse=make_fuser())
    with compiler_settings(threads=1):
        reader.read(documents(32))  # a length that is also a width
        warm = len(graphs)
        check_reader(reader, target, [2], (2, 3, 16, 64, 201), 1e-4)
    assert len(graphs) == warm >= 3


needs_fla = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs the kernels")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "stand_in"),
    [("qwen3", False), *(pytest.param("qwen3_5", each, marks=needs_fla) for each in (False, True))],
)
def test_packed_on_a_gpu_with_no_synchronization(target_folder, monkeypatch, kind, stand_in):
    if stand_in:
        monkeypatch.setattr(bindings, "_launch_error", lambda _: "no kernel image")
    info = TargetInfo(target_folder(kind))
    plain = Target.load(info, Placement(CPU, torch.float32))
    target = Target.load(info, Placement(torch.device("cuda", 0), torch.bfloat16))
    reader = TapReader(target, [2, 0], with_final=True, fuse=make_fuser())
    assert reader.packs
    with compiler_settings(threads=1):
        reader.read(documents(300))
        torch.cuda.set_sync_debug_mode("error")
        try:
            first, second = (reader.read(documents(length) + documents(70)) for length in (9, 130))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert max(map(distance, first[1], second[1])) < 0.01
        check_reader(reader, plain, [2, 0], (130, 3, 70), 0.15)


LIMITS = PassLimits(tokens=600, document_tokens=300, documents=3)
# The largest, a smaller bucket three times, a full bucket, and too many documents.
PASSES = [(300, 300), (70, 2), (1, 65, 129), (200,), (256, 256), (300, 290), (9, 300, 3, 65, 4)]


def plain_varlen_attention(query, key, value, starts, _starts, longest, *_, scale):
    lengths = starts.diff().tolist()
    assert max(lengths) <= longest
    parts = zip(
        *(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)), strict=True
    )
    options = {"is_causal": True, "scale": scale, "enable_gqa": True}
    outputs = [torch.nn.functional.scaled_dot_product_attention(*each, **options) for each in parts]
    return (torch.cat(outputs, 1).transpose(0, 1),)


def test_passes_in_static_buffers_give_each_document_its_own_states(target_folder, monkeypatch):
    monkeypatch.setattr(graphed_taps, "GraphRecorder", Rerun)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(tap_reading, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", plain_varlen_attention)
    target = Target.load(TargetInfo(target_folder("qwen3")), Placement(CPU, torch.float32))
    reader = GraphedTapReader(target, [2, 0], True, limits=LIMITS)
    first = reader.read(documents(*PASSES[0]))[0][0]
    kept = first.clone()
    for lengths in PASSES[1:]:
        check_reader(reader, target, [2, 0], lengths, 1e-4)
    assert list(reader._graphs) == [768, 256, 512]
    assert torch.equal(first, kept)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3", pytest.param("qwen3_5", marks=needs_fla)])
def test_replayed_passes_equal_launched_ones(target_folder, kind):
    placement = Placement(torch.device("cuda", 0), torch.bfloat16)
    target = Target.load(TargetInfo(target_folder(kind)), placement)
    assert can_graph_passes(target)
    arguments = target, [2, 0], True, make_fuser()
    plain, graphed = TapReader(*arguments), GraphedTapReader(*arguments, limits=LIMITS)
    with compiler_settings(threads=1):
        replayed = [graphed.read(documents(*lengths)) for lengths in PASSES]
        for lengths, results in zip(PASSES, replayed, strict=True):
            for found, expected in zip(results, plain.read(documents(*lengths)), strict=True):
                assert max(map(distance, found, expected)) < 0.02
    assert list(graphed._graphs) == [768, 256, 512]


@pytest.mark.gpu
@needs_fla
def test_the_stand_in_for_a_decoding_step_equals_a_convolution():
    torch.manual_seed(0)
    rows, weight = torch.randn(2, 64, 5, device="cuda"), torch.randn(64, 4, device="cuda")
    state = rows[:, :, :4].contiguous()
    output = bindings.STAND_INS["causal_conv1d_update"](rows[:, :, 4:], state, weight, None, "silu")
    expected = torch.nn.functional.silu((rows[:, :, 1:] * weight).sum(-1, keepdim=True))
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(state, rows[:, :, 1:])
