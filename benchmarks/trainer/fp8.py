"""Whether FP8 learns like bf16: a small target is trained on real text, and then its drafters."""

import json
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from common import DEVICE, free_memory, save_tokenizer
from table import print_head, print_row

from dflash_reference import TrainConfig, train
from dflash_reference._data.sources import Source

_VOCABULARY, _TARGET_STEPS, _DRAFTER_STEPS, _WINDOW = 8192, 300, 400, 20


def compare_fp8(data: Path, folder: Path) -> None:
    target_loss = _train_target(data, folder / "target")
    print_head(
        f"FP8: mean loss by {_WINDOW} steps of {_DRAFTER_STEPS}. Target's loss {target_loss:.2f}",
        *("`--fp8`", "First", "Last", "Last over bf16's", "Largest gap from bf16's"),
    )
    curves = {}
    for setting in ("off", "head", "all"):
        free_memory()
        curve = curves[setting] = _loss_curve(data, folder, setting)
        ratios = [ours / plain for ours, plain in zip(curve, curves["off"], strict=True)]
        gap = max(abs(ratio - 1) for ratio in ratios)
        print_row(setting, f"{curve[0]:.3f}", f"{curve[-1]:.3f}", f"{ratios[-1]:.4f}", f"{gap:.2%}")


def _train_target(data: Path, folder: Path) -> float:
    texts = [
        "".join(f"{message['content']}<end>" for message in conversation.messages)
        for conversation in Source(data).read(need_answers=True)
    ]
    tokenizer = save_tokenizer(folder, texts, _VOCABULARY - 1)  # which leaves a row for the mask
    stream = torch.tensor(
        [token for ids in tokenizer(texts).input_ids for token in ids], device=DEVICE
    )
    config = transformers.Qwen3Config(
        vocab_size=_VOCABULARY,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
    )
    torch.manual_seed(0)
    model: Any = transformers.Qwen3ForCausalLM(config).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=_TARGET_STEPS)
    windows = stream.unfold(0, 256, 1)
    for _ in range(_TARGET_STEPS):
        rows = windows[torch.randint(len(windows), (32,), device=DEVICE)]
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(rows, labels=rows, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    return float(loss.detach())


def _loss_curve(data: Path, folder: Path, setting: Any) -> list[float]:
    config = TrainConfig(
        target=folder / "target",
        data=data,
        out=folder / setting,
        steps=_DRAFTER_STEPS,
        target_devices=[str(DEVICE)],
        drafter_devices=[str(DEVICE)],
        layers=2,
        block_size=8,
        batch_size=8,
        anchors=32,
        max_length=256,
        fp8=setting,
    )
    train(config)
    rows = (folder / setting / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(row)["loss"] for row in rows]
    return [statistics.fmean(losses[at : at + _WINDOW]) for at in range(0, len(losses), _WINDOW)]
