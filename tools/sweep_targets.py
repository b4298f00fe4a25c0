"""Try every causal and image-text family of the installed transformers, as a tiny random model.

    python tools/sweep_targets.py results.json [FAMILY ...]

A family is `exact` if it trains, regenerates and decodes as its own uncached forward pass does, or
`refused` if `train` raises a one-line `InputError`. It is `unbuilt` if this script cannot make a
tiny model of it. Anything else has `failed`, and the exit status is 1. The file keeps the outcomes,
and without names only the families that it lacks, or that failed or were unbuilt, run again.
"""

import argparse
import contextlib
import gc
import json
import logging
import logging.handlers
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a model on the hub

import numpy as np
import tiny_families
import torch
import transformers
from torch import Tensor

import dflash_reference
from dflash_reference import InputError, TrainConfig
from dflash_reference._base.errors import one_line
from dflash_reference._decoding.generation import complete, through_stop
from dflash_reference._decoding.padded_batch import generate_padded
from dflash_reference._decoding.probes import cache_use, pads_exactly
from dflash_reference._decoding.sampler import Sampler
from dflash_reference._decoding.speculator import Speculator
from dflash_reference._decoding.target_runner import DynamicRunner
from dflash_reference._formats.loading import load_drafter
from dflash_reference._target.info import TargetInfo
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from dflash_reference._target.taps import TapReader

CPU_SECONDS, MEMORY = 60, 8 * 2**30
QUESTIONS = ["Why?", "Count from one to seven."]
NEW_TOKENS = 10
TEXT = torch.randperm(256, generator=torch.Generator().manual_seed(0))[:48]


def uncached(model: Any, ids: Tensor, **options: Any) -> Any:
    return model(input_ids=ids[None], use_cache=False, **options)


def assert_close(what: str, found: Tensor, expected: Tensor) -> None:
    """Row by row. Tokens that the model rules out are left aside."""
    allowed = expected[0] > -1e9
    found, expected = found[:, : len(allowed)][:, allowed], expected[:, allowed]
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    assert error < 1e-3, f"{what}: off by {error:.2g}"


def train(folder: Path, labels: str) -> Path:
    return dflash_reference.train(
        TrainConfig(
            target=folder / "target",
            data=folder / "data.jsonl",
            out=folder / labels,
            labels=labels,
            steps=1,
            batch_size=2,
            anchors=4,
            target_devices=["cpu"],
            drafter_devices=["cpu"],
            tensorboard=False,
            report=False,
        )
    )


def check_taps(target: Target, model: Any, taps: list[int]) -> Tensor:
    """Training's taps and soft labels, against the model's own layers and logits."""
    is_soft = target.embed_and_head.transform is not None
    documents = [TEXT[:9].numpy().astype(np.int32), TEXT.numpy().astype(np.int32)]
    found, final = TapReader(target, taps, is_soft).read(documents)[1]
    stack = target.layers and next(
        module
        for module in model.modules()
        if isinstance(module, torch.nn.ModuleList)
        and [type(layer) for layer in module] == [type(layer) for layer in target.layers]
    )
    skipped = range(2, 4) if model.config.model_type == "mllama" else ()  # after its layer 1
    seen: dict[Any, Any] = {}
    with contextlib.ExitStack() as hooks:
        for layer in stack or ():
            hooks.enter_context(layer.register_forward_hook(lambda m, _, y: seen.update({m: y})))
        output = uncached(model, TEXT, output_hidden_states=True)
    for tap, part in zip(taps, found.chunk(len(taps), -1), strict=True):
        state = seen[stack[tap]] if stack else output.hidden_states[tap + 1 - (tap in skipped)]
        state = state[0] if isinstance(state, tuple | list) else state
        streams = state[0].reshape(len(TEXT), -1, part.shape[1])
        assert_close(f"tap {tap}", part, streams.mean(1))
    if is_soft:
        assert_close("soft labels", target.embed_and_head.target_logits(final), output.logits[0])
    return found.clone()


def check_rollback(target: Target, model: Any, taps: list[int], trained: Tensor) -> None:
    """Random models repeat themselves, so feed a fixed text, with wrong drafts after each piece."""
    runner, done, logits = DynamicRunner(target, taps), 5, uncached(model, TEXT).logits[0]
    if switch := target.info.rope_switch:  # a token before it must not know of those after
        logits[:switch] = uncached(model, TEXT[:switch]).logits[0]
        trained[:switch] = target.hidden_states(TEXT[:switch], taps)[0]
    first = runner.start(TEXT[:done].tolist(), with_taps=True)
    assert_close("the prompt's taps", first.taps, trained[:done])
    for kept in (1, 6, 3, 8, 2, 7, 8, 1, 4):
        result = runner.verify(torch.cat([TEXT[done : done + kept], TEXT[: 8 - kept]]))
        assert_close(f"logits from {done}", result.logits[:kept], logits[done : done + kept])
        assert_close(f"taps from {done}", result.taps[:kept], trained[done : done + kept])
        runner.keep(kept)
        done += kept
    runner.start(TEXT[:40].tolist(), with_taps=False)
    for place in (40, 41):
        assert_close("a step", runner.step(TEXT[place : place + 1]), logits[place : place + 1])


def check_padding(target: Target, model: Any) -> None:
    found: list[Tensor] = []

    def follow_text(logits: Tensor) -> Tensor:
        found.append(logits[0])
        return TEXT[20 + len(found)].repeat(2)

    generate_padded(target, [TEXT[:21].tolist(), TEXT[:31].tolist()], follow_text, 8, ())
    assert_close("a padded row", torch.stack(found), uncached(model, TEXT[:28]).logits[0, 20:])


def check_answers(folder: Path, target: Target, model: Any, drafter: Path) -> None:
    """`regenerate` in a batch, plain and speculative decoding all equal an uncached loop."""
    tokenizer, out = target.info.tokenizer, folder / "answers.jsonl"
    try:
        dflash_reference.regenerate(
            folder / "target", folder / "data.jsonl", out, max_new_tokens=NEW_TOKENS, device="cpu"
        )
        lines = out.read_text().splitlines()
    except InputError as error:  # a random model may write only bytes that are no text
        assert "answer is empty" in str(error), error
        lines = []
    written = [json.loads(line)["messages"][-1]["content"] for line in lines]
    speculator = Speculator(target, load_drafter(drafter).drafter)
    prompts = [tokenizer.encode(f"<start>u:{each}<end>\n<start>a:") for each in QUESTIONS]
    for prompt, batched in zip(prompts, complete(target, prompts, NEW_TOKENS), strict=True):
        ids: list[int] = []
        for _ in range(NEW_TOKENS):
            ids.append(int(uncached(model, torch.tensor(prompt + ids)).logits[0, -1].argmax()))
        ids = through_stop(ids, target.stop_tokens)
        answer = [token for token in ids if token not in target.stop_tokens]
        assert batched.ids == answer, "a padded batch differs"
        text = tokenizer.decode(answer).strip("\N{REPLACEMENT CHARACTER}").strip()
        assert not text or any(text in each for each in written), "regenerate differs"
    assert list(chain(*speculator.speculate(prompt, NEW_TOKENS))) == ids, "speculation differs"
    assert speculator.decode_plainly(prompt, NEW_TOKENS) == ids, "plain decoding differs"

    sampler, seeds = Sampler(temperature=1.0), [0, 1]
    together = complete(target, prompts, NEW_TOKENS, sampler, seeds)
    assert together[:1] == complete(target, prompts[:1], NEW_TOKENS, sampler, seeds[:1]), "sampling"
    speculator.sampler = sampler
    assert list(speculator.speculate(prompt, 4))


def check_probes_in_bfloat16(target: Target) -> None:
    """Rounding must neither hide a fault from the product's probes, nor pass for one."""
    rounded = Target.load(target.info, Placement(target.device, torch.bfloat16))
    findings = [
        (cache_use(each).name, pads_exactly(each), each.embed_and_head.transform)
        for each in (target, rounded)
    ]
    assert findings[0] == findings[1], f"float32 and bfloat16 find {findings}"


def check(folder: Path, model: Any) -> Iterator[str]:
    """Yield the remarks on a family that works."""
    rows = [{"question": each, "answer": "one two three"} for each in QUESTIONS]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    try:
        drafter = train(folder, "target")
    except InputError as error:
        drafter = train(folder, "data")
        yield str(error)
    try:
        info = TargetInfo(folder / "target")
        target = Target.load(info, Placement(torch.device("cpu"), torch.float32))
        taps = sorted({0, info.config.num_hidden_layers - 2})
        with torch.no_grad():
            check_rollback(target, model, taps, check_taps(target, model, taps))
            if pads_exactly(target):
                check_padding(target, model)
            check_answers(folder, target, model, drafter)
            check_probes_in_bfloat16(target)
    except InputError as error:
        raise AssertionError(f"refused after training: {error}") from error


def try_family(family: str, folder: Path) -> tuple[str, list[str]]:
    try:
        model = tiny_families.build(family)
        tiny_families.save(model, folder / "target")
    except Exception as error:
        traceback.print_exc()
        return refusal_of_config(family, folder) or ("unbuilt", [one_line(error)])
    logged = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("dflash_reference").addHandler(logged)
    try:
        remarks = list(check(folder, model))
    except InputError as error:
        traceback.print_exc()
        return "failed" if "\n" in str(error) else "refused", [str(error)]
    except Exception as error:
        traceback.print_exc()
        return "failed", [f"{type(error).__name__}: {one_line(error)}"]
    warned = (each.getMessage() for each in logged.buffer if each.levelno >= logging.WARNING)
    return "exact", [each for each in dict.fromkeys([*remarks, *warned]) if "is empty" not in each]


def refusal_of_config(family: str, folder: Path) -> tuple[str, list[str]] | None:
    """A family needs no tiny model if its config alone is refused."""
    with contextlib.suppress(Exception):
        transformers.AutoConfig.for_model(family).save_pretrained(folder / "target")
        try:
            TargetInfo(folder / "target")
        except InputError as error:
            if "causal language model" in str(error):
                return "refused", [str(error)]
    return None


def in_child(family: str, folder: Path, is_verbose: bool) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    if not is_verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    outcome = json.dumps(try_family(family, folder))
    (folder / "outcome.json").write_text(outcome.replace(str(folder / "target"), "TARGET"))


def run_forked(family: str, is_verbose: bool) -> list[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        child = multiprocessing.get_context("fork").Process(
            target=in_child, args=(family, folder, is_verbose)
        )
        child.start()
        child.join(10 * CPU_SECONDS)
        child.kill()
        child.join()
        if not (folder / "outcome.json").exists():
            return ["failed", [f"the process ended with status {child.exitcode}"]]
        return json.loads((folder / "outcome.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--verbose", action="store_true", help="show logs and tracebacks")
    options = parser.parse_intermixed_args()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    settled = {name for name, (outcome, _) in results.items() if outcome in ("exact", "refused")}

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:  # so that children inherit all lazy imports
        try_family("llama", Path(scratch))
    gc.freeze()
    for family in options.families or sorted(set(tiny_families.families()) - settled):
        results[family] = outcome, remarks = run_forked(family, options.verbose)
        print(family, outcome, *remarks, sep="  ", flush=True)
        options.results.write_text(json.dumps(results, indent=1, sort_keys=True))

    print(f"\ntransformers {transformers.__version__}")
    for outcome in ("exact", "refused", "unbuilt", "failed"):
        print(sum(each[0] == outcome for each in results.values()), outcome)
    return any(outcome == "failed" for outcome, _ in results.values())


if __name__ == "__main__":
    sys.exit(main())
