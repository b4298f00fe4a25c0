import shutil
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from dflash_reference import InputError, train
from dflash_reference._concurrency.ordered_queue import OrderedQueue
from dflash_reference._drafters.architectures import build_drafter, new_weights
from dflash_reference._settings.config_file import read_config_file
from dflash_reference._settings.recipes import RECIPES
from dflash_reference._target.model import Target
from dflash_reference._target.placement import Placement
from dflash_reference._target.taps import TapReader
from dflash_reference._training.folder import RunFolder
from dflash_reference._training.optimizer import learning_rate_at
from dflash_reference._training.pipeline import Pipeline, load_targets
from dflash_reference._training.replica import Replica
from dflash_reference._training.sources import live_sources
from dflash_reference._training.workers import thread_positions
from tests.harness import ROOT, wait

from .losses import slot_weights
from .runs import after_each_call, plan_for, resume
from .tiny import fill_blocks, read_metrics, write_rows


def run(config):
    weights = load_file(train(config) / "model.safetensors")
    return [row["loss"] for row in read_metrics(config.out)], weights


@pytest.mark.parametrize(
    "changes", [{}, {"labels": "target"}, {"vocabulary": "seen", "dtype": "bfloat16"}]
)
def test_the_loss_falls(configure, changes):
    losses, _ = run(configure(steps=40, learning_rate=0.01, drafter_devices=["cpu"] * 2, **changes))
    assert max(losses[-5:]) < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("labels", "position_weights", "vocabulary"),
    [("data", "decay", "full"), ("target", "decay", "full"), ("data", "dpace", "seen")],
)
def test_the_pipeline_equals_a_plain_loop_over_single_blocks(
    configure, labels, position_weights, vocabulary
):
    recipe = {"labels": labels, "position_weights": position_weights, "vocabulary": vocabulary}
    config = configure(steps=3, target_devices=["cpu"] * 2, drafter_devices=["cpu"] * 3, **recipe)
    losses, weights = run(config)

    plan = plan_for(config)
    target = Target.load(plan.target, Placement(torch.device("cpu"), torch.float32))
    first = new_weights(plan.drafter, config.seed, target.embed_and_head.head)
    drafter = build_drafter(plan.drafter, first)
    optimizer = torch.optim.AdamW(drafter.parameters(), weight_decay=0)
    for step in range(3):
        terms = []
        for position in plan.schedule.positions(step):
            sample = plan.samples[plan.schedule.sample_at(position)]
            ids = torch.tensor(sample.ids).long()
            taps, _ = target.hidden_states(ids, plan.drafter.target_layer_ids)
            next_token = target.model(ids[None]).logits[0].detach().softmax(-1)
            for anchor in plan.schedule.anchors_at(position, sample, 8).tolist():
                place = torch.tensor([anchor])
                hidden = fill_blocks(
                    drafter, taps[:anchor], place, ids[place], target.embed_and_head.embedding
                )
                logits = target.embed_and_head.logits(hidden)
                if vocabulary == "seen":
                    logits = logits.where(torch.tensor(plan.samples.answer_tokens), -torch.inf)
                block = {}
                for slot in range(1, min(4, len(ids) - anchor)):
                    label = (
                        ids[anchor + slot] if labels == "data" else next_token[anchor + slot - 1]
                    )
                    block[slot] = F.cross_entropy(logits[slot], label)
                by_slot = slot_weights(block, 2.5 if position_weights == "decay" else None)
                terms += [(by_slot[slot], block[slot]) for slot in block]
        loss = sum(weight * term for weight, term in terms) / sum(weight for weight, _ in terms)
        assert losses[step] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = learning_rate_at(step, 3, plan.recipe.learning_rate)
        optimizer.step()
    torch.testing.assert_close(weights, drafter.state_dict(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"target_devices": ["cpu"] * 3, "drafter_devices": ["cpu"] * 2},
        {"drafter_devices": ["cpu"] * 4},  # the last batch leaves two threads without a sample
        {"checkpointing": True},
        {"chunk_slots": 12},
        {"keep_gib": 1},
        {"queue_gib": 2.5e-5, "target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 3},
    ],
)
def test_threads_and_memory_settings_do_not_change_the_result(configure, changes):
    common = {"steps": None, "epochs": 3, "batch_size": 17}
    losses, weights = run(configure(**common))
    other_losses, other_weights = run(configure(**common, **changes))
    assert len(losses) == 3
    assert other_losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(other_weights, weights, atol=5e-5, rtol=0)


def test_a_given_decay_overrules_a_default_of_dpace(configure, monkeypatch):
    monkeypatch.setitem(RECIPES, "cpu", replace(RECIPES["cpu"], position_weights="dpace"))
    given = ({}, {"loss_decay": 3.0}, {"position_weights": "decay"})
    resolved = [plan_for(configure(**each)).resolved() for each in given]
    chosen = [(each.position_weights, each.loss_decay) for each in resolved]
    assert chosen == [("dpace", None), ("decay", 3.0), ("decay", 2.5)]
    with pytest.raises(InputError, match="no use for --loss-decay"):
        configure(position_weights="dpace", loss_decay=3.0)


def test_a_run_keeps_its_position_weights(configure):
    config = configure(steps=1, position_weights="dpace")
    train(config)
    with pytest.raises(InputError, match="--position-weights changed from dpace to decay"):
        resume(config, steps=2, position_weights=None, loss_decay=3.0)
    assert resume(config, steps=2, position_weights=None) == [2]
    assert read_config_file(RunFolder(config.out).config)["position_weights"] == "dpace"


def test_a_checkpoint_from_before_dpace_resumes_with_decay(configure, monkeypatch):
    monkeypatch.setitem(RECIPES, "cpu", replace(RECIPES["cpu"], position_weights="dpace"))
    config = configure(layers=1, taps=[1], steps=3)
    shutil.copytree(ROOT / "tests/formats/v1/checkpoints", config.out / "checkpoints")
    with pytest.raises(InputError, match="--position-weights changed from decay to dpace"):
        resume(config, position_weights="dpace")
    assert resume(config, accept_changes=True) == [3]
    assert read_config_file(RunFolder(config.out).config)["position_weights"] == "decay"


def test_the_result_depends_on_the_seed_and_not_on_which_thread_is_first(
    configure, monkeypatch, tmp_path
):
    devices = {"target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 2, "batch_size": 2}
    # Samples of one length, so that the two of a step come from different target threads.
    rows = [{"question": f"Say {letter}", "answer": letter * 20} for letter in "abcdefgh"]
    devices["data"] = write_rows(tmp_path / "even.jsonl", rows)

    def run_with_leader(leader, seed=0):
        """The leading drafter finishes its sample of each step before the other gets its own."""
        finished = [threading.Event() for _ in range(6)]
        put, config = OrderedQueue.put, configure(seed=seed, **devices)
        plan = plan_for(config)
        led, steps_done = (
            {thread_positions(plan, step)[leader][0] for step in range(6)},
            iter(finished),
        )

        def put_late(queue, position, item):
            if hasattr(item, "states") and position not in led:
                wait(finished[position // 2])
            put(queue, position, item)

        def note_progress(*_):
            if threading.current_thread().name == f"drafter-{leader}":
                next(steps_done).set()

        with monkeypatch.context() as patch:
            patch.setattr(OrderedQueue, "put", put_late)
            after_each_call(patch, Replica, "accumulate", note_progress)
            return run(config)

    first, second = run_with_leader(0), run_with_leader(1)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert run_with_leader(0, seed=1)[0] != first[0]


@pytest.mark.parametrize(("keep_gib", "fewest", "most"), [(0, 36, 36), (1, 12, 12), (1e-4, 14, 34)])
def test_kept_hidden_states_spare_the_target(
    configure, monkeypatch, caplog, keep_gib, fewest, most
):
    calls = []
    after_each_call(monkeypatch, TapReader, "read", lambda _, ids: calls.extend(map(len, ids)))
    config = configure(steps=None, epochs=3, keep_gib=keep_gib)
    train(config)
    assert fewest <= len(calls) <= most
    plan = plan_for(config)
    kept_tokens = (3 * sum(map(len, plan.samples)) - sum(calls)) / 2
    assert kept_tokens * plan.bytes_per_token <= keep_gib * 2**30
    assert ("runs again" in caplog.text) == (keep_gib == 1e-4)


def test_master_weights_and_optimizer_state_are_fp32_and_the_ends_stay_frozen(configure):
    plan = plan_for(configure(dtype="bfloat16", drafter_devices=["cpu"] * 2))
    targets = load_targets(plan)
    frozen = targets[torch.device("cpu")].embed_and_head
    pipeline, head = Pipeline(plan, live_sources(plan, targets), frozen), frozen.head.clone()
    masters = pipeline.run(lambda _: None)
    optimizers = {each for own in pipeline.optimizer._shards for each in own.optimizers.values()}
    states = [state for each in optimizers for state in each.state.values()]
    assert len(states) == len(masters)
    tensors = [*masters.values(), *(tensor for state in states for tensor in state.values())]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}
    for replica in pipeline._replicas:
        assert all(torch.equal(replica.weights[name], masters[name].bfloat16()) for name in masters)
        assert torch.equal(replica.cross_entropy.frozen.head, head)
