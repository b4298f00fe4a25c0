"""Sizes, stand-in models and timing that the parts share."""

import copy
import dataclasses
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from dflash_reference._drafters.architectures import build_drafter
from dflash_reference._drafters.config import FULL, SLIDING, DrafterConfig
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement

GIB = 2**30
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16
_LAYER_PERIOD = ["linear_attention"] * 3 + ["full_attention"]


@dataclasses.dataclass(frozen=True)
class Size:
    drafter: DrafterConfig
    tokens: int
    anchors: int
    target_attention: dict[str, int]


def _drafter(width: int, mlp: int, heads: int, head_dim: int, **others: Any) -> DrafterConfig:
    return DrafterConfig(
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        head_dim=head_dim,
        layer_types=(SLIDING,) * 4 + (FULL,),
        mask_token_id=300,
        rope_theta=1e7,
        max_position_embeddings=262144,
        **others,
    )


def _attention(
    heads: int, key_heads: int, size: int, linear: tuple[int, int, int]
) -> dict[str, int]:
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": size,
        "linear_num_key_heads": linear[0],
        "linear_num_value_heads": linear[1],
        "linear_key_head_dim": linear[2],
        "linear_value_head_dim": linear[2],
    }


_DEEP = {"target_layer_ids": (1, 16, 31, 46, 61), "num_target_layers": 64, "sliding_window": 2048}
_SHALLOW = {"target_layer_ids": (1, 2, 3, 4, 5), "num_target_layers": 8, "sliding_window": 64}
# Qwen3.6-27B and its drafter.
REFERENCE = Size(
    _drafter(5120, 17408, 32, 128, vocab_size=248320, block_size=32, **_DEEP),
    tokens=16384,
    anchors=1024,
    target_attention=_attention(24, 4, 256, (16, 48, 128)),
)
# Its depth and lengths. The kernels are as many, and take the GPU next to no time.
THIN = dataclasses.replace(
    REFERENCE,
    drafter=_drafter(256, 256, 4, 64, vocab_size=2048, block_size=32, **_DEEP),
    target_attention=_attention(2, 1, 64, (1, 1, 128)),
)
_DENSE = {"target_layer_ids": (1, 9, 17, 25, 33), "num_target_layers": 36, "sliding_window": 2048}
QWEN3_8B = Size(
    _drafter(4096, 12288, 32, 128, vocab_size=151936, block_size=16, **_DENSE), 8192, 1024, {}
)
# Small enough that launching kernels takes longer than running them.
SMALL = Size(_drafter(1024, 3072, 8, 128, vocab_size=32768, block_size=16, **_SHALLOW), 512, 64, {})
# Without a GPU, this shows that the benchmark runs, and nothing else.
TOY = Size(
    _drafter(64, 128, 4, 16, vocab_size=512, block_size=4, **_SHALLOW),
    tokens=256,
    anchors=32,
    target_attention=_attention(4, 2, 16, (2, 4, 16)),
)
SIZE = REFERENCE if ON_GPU else TOY
_CALLS, _WARM_UPS = (8, 2) if ON_GPU else (1, 1)


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def seconds_per_call(
    work: Callable[[], object], calls: int = _CALLS, warm_ups: int = _WARM_UPS
) -> float:
    """The mean over calls that follow each other without a pause, as in training."""
    for _ in range(warm_ups):
        work()
    synchronize()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    return (time.perf_counter() - start) / calls


def peak_gib() -> float:
    """Allocated during the last timed calls, with all that was there before them."""
    return torch.cuda.max_memory_allocated() / GIB if ON_GPU else float("nan")


def free_memory() -> None:
    torch._dynamo.reset()
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()


def matmul_rate() -> float:
    """FLOP/s, after seconds of load: a card runs faster until its power limit takes hold."""
    size, calls = (8192, 1500) if ON_GPU else (256, 10)
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=DTYPE)
    return 2 * size**3 / seconds_per_call(lambda: left @ right, calls, warm_ups=calls)


def random_matrix(*shape: int, scale: float = 0.02) -> Tensor:
    return torch.empty(shape, device=DEVICE, dtype=DTYPE).normal_(0, scale)


def random_weights(config: DrafterConfig, seed: int = 0) -> dict[str, Tensor]:
    """Like the trainer's initial weights, but drawn on the device, which is much quicker."""
    torch.manual_seed(seed)
    shapes = {name: weight.shape for name, weight in build_drafter(config).named_parameters()}
    return {
        name: random_matrix(*shape) if len(shape) == 2 else random_matrix(*shape).fill_(1)
        for name, shape in shapes.items()
    }


def random_model(config: Any) -> Any:
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def save_tokenizer(folder: Path) -> None:
    """Save a tokenizer whose tokens are bytes."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=0,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<end>"],
        show_progress=False,
    )
    backend.train_from_iterator([], trainer)
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def qwen3_config(size: Size, **changes: int) -> Any:
    """A dense target whose layers have the drafter's shape."""
    same = ("hidden_size", "vocab_size", "intermediate_size", "head_dim")
    same += ("num_attention_heads", "num_key_value_heads")
    shape = {name: getattr(size.drafter, name) for name in same}
    shape["num_hidden_layers"] = size.drafter.num_target_layers
    return transformers.Qwen3Config(**shape | changes, tie_word_embeddings=True)


def qwen3_target(size: Size, device: torch.device, folder: Path, **changes: int) -> Target:
    return as_target(random_model(qwen3_config(size, **changes)).to(device), folder)


def hybrid_target(folder: Path, size: Size = SIZE) -> Target:
    """A Qwen3.5/3.6 of full depth. Four layers' random weights repeat, to save time and memory."""
    drafter = size.drafter
    repeats = drafter.num_target_layers // len(_LAYER_PERIOD)

    def config(repeats: int) -> Any:
        return transformers.Qwen3_5TextConfig(
            vocab_size=drafter.vocab_size,
            hidden_size=drafter.hidden_size,
            intermediate_size=drafter.intermediate_size,
            num_hidden_layers=repeats * len(_LAYER_PERIOD),
            layer_types=_LAYER_PERIOD * repeats,
            **size.target_attention,
        )

    model = random_model(config(1))
    shared = {id(weight): weight for weight in model.parameters()}
    period = list(model.model.layers)
    for _ in range(repeats - 1):
        model.model.layers.extend(copy.deepcopy(period, {**shared, id(model.config): model.config}))
    model.config.num_hidden_layers = drafter.num_target_layers
    model.config.layer_types = _LAYER_PERIOD * repeats
    return as_target(model, folder)


def as_target(model: Any, folder: Path) -> Target:
    model.config.save_pretrained(folder)
    save_tokenizer(folder)
    info = TargetInfo(folder)
    info.check_kernels([model.device], allow_slow=True)
    return Target(info, model, Placement(model.device, model.dtype))
