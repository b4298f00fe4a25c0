import dataclasses
import errno
import json
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_reference import InputError, train
from dflash_reference._base import tensor_files
from dflash_reference._training import checkpoints
from dflash_reference._training.checkpoints import Checkpointer, Checkpoints
from dflash_reference._training.logs import Logs
from dflash_reference._training.shard import Shard
from tests.harness import ChildFailed, Gate, in_fresh_process, wait

from .runs import after_each_call, assert_same_result, resume, saved_steps, train_until
from .tiny import CHAT_TEMPLATE, counting_rows, make_tokenizer, read_metrics, write_rows

TWO_EACH = {"target_devices": ["cpu"] * 2, "drafter_devices": ["cpu"] * 2}


def checkpoint(config, step):
    return config.out / "checkpoints" / f"step-{step:08}"


def _train_and_die_at_change(config, fatal):
    """Die at the `fatal`th change that reaches the folder, or after as many updates."""
    patch, changes = pytest.MonkeyPatch(), iter(range(1, 1000))

    def count(*_):
        if next(changes) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    hooks = [(os, "fsync"), (Path, "rename"), (Path, "replace"), (Logs, "add")]
    for owner, name in (*hooks, (Shard, "update")):
        after_each_call(patch, owner, name, count)
    # One save at a time, so that the changes come in a fixed order.
    after_each_call(patch, Checkpointer, "start", lambda self, *_: self.finish())
    train(config)


def _kill_at_every_change(config):
    """Each start is forked after a whole run, so that none pays for imports and first uses."""
    train(dataclasses.replace(config, out=config.out / "warm-up"))
    configs = []
    for fatal in range(1, 1000):
        configs.append(dataclasses.replace(config, out=config.out / str(fatal)))
        if not (child := os.fork()):
            try:
                _train_and_die_at_change(configs[-1], fatal)
                os._exit(0)
            finally:
                os._exit(1)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            assert status == 0
            return configs
    raise ChildFailed("the run never ended")


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
def test_a_run_killed_at_any_point_resumes_to_the_same_bits(configure):
    config = configure(steps=3, save_every=1, keep_checkpoints=1, batch_size=5, **TWO_EACH)
    *killed, unbroken = in_fresh_process(_kill_at_every_change, config)
    steps_left = set()
    for each in killed:
        steps_left.add(len(resume(each)))
        assert_same_result(each, unbroken)
        assert saved_steps(each)[-1] == 3
        assert not list(each.out.rglob("*.partial"))
    assert steps_left == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16", "labels": "target", "vocabulary": "seen", "keep_gib": 1},
        {"steps": None, "epochs": 3, "batch_size": 5, "validate_every": 2, "validation_tokens": 4},
    ],
)
def test_a_run_may_stop_several_times(configure, data, settings):
    settings = {**settings, **TWO_EACH, "validation_data": data, "validation_prompts": 2}
    train(unbroken := configure(**settings))
    broken = train_until(configure(**settings), 2)
    before = read_metrics(broken.out)
    train_until(dataclasses.replace(broken, resume=True), 5)
    assert resume(broken)[0] == 6
    assert_same_result(broken, unbroken, validated=True)
    assert read_metrics(broken.out)[:2] == before
    elapsed = [row["elapsed_seconds"] for row in read_metrics(broken.out)]
    assert elapsed == sorted(elapsed)


@pytest.mark.parametrize("threads", [1, 3, 5])
def test_resuming_with_other_threads(configure, threads):
    train(unbroken := configure(**TWO_EACH))
    broken = train_until(configure(**TWO_EACH), 3)
    resume(broken, batch_size=None, target_devices=["cpu"], drafter_devices=["cpu"] * threads)
    assert_same_result(broken, unbroken, exactly=False)


@pytest.mark.gpu
def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(configure):
    gpu = {"target_devices": ["cuda"], "drafter_devices": ["cuda"] * 2, "dtype": "float32"}
    train(unbroken := configure())
    broken = train_until(configure(), 2)
    train_until(dataclasses.replace(broken, resume=True, save_every=1, **gpu), 4)
    resume(broken)
    losses = [[row["loss"] for row in read_metrics(each.out)] for each in (broken, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_the_last_few_are_kept_and_a_finished_run_can_be_extended(configure):
    train(config := configure(steps=7, save_every=2))
    assert saved_steps(config) == [4, 6, 7]
    assert resume(config) == []
    assert resume(config, steps=9, keep_checkpoints=2) == [8, 9]
    assert saved_steps(config) == [8, 9]
    with pytest.raises(InputError, match="has taken 9 steps"):
        resume(config)


def test_forgotten_flags_delete_nothing_and_are_named(configure, caplog):
    config = train_until(configure(save_every=1, keep_checkpoints=9, checkpointing=True), 4)
    resume(config, save_every=None, keep_checkpoints=None, checkpointing=False)
    assert saved_steps(config) == [1, 2, 3, 4, 5, 6]
    assert "Since the last start, --checkpointing changed from True to False." in caplog.messages


def test_by_default_time_decides_when_to_save(configure, monkeypatch):
    monkeypatch.setattr(checkpoints, "_DEFAULT_SECONDS_BETWEEN", 0)
    train(config := configure())
    assert saved_steps(config) == [4, 5, 6]


def test_training_goes_on_while_a_checkpoint_is_written(configure, monkeypatch):
    train(unhurried := configure(save_every=3))
    gate, write = Gate(), Checkpoints.write
    monkeypatch.setattr(Checkpoints, "write", lambda *args: gate.park() or write(*args))

    def open_later(metrics):
        if metrics.step == 5:
            wait(gate.reached)
            gate.open()

    train(config := configure(save_every=3), on_step=open_later)
    states = [load_file(checkpoint(each, 3) / "state.safetensors") for each in (config, unhurried)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("state.safetensors", lambda content: content[:-9]),
        ("state.safetensors", lambda content: content[:-9] + bytes(9)),
        ("state.safetensors", None),
        ("checkpoint.json", lambda content: content[:99]),
        ("checkpoint.json", lambda content: b"[]"),
    ],
)
def test_a_torn_checkpoint_is_named_and_the_one_before_is_used(configure, caplog, name, damage):
    train(unbroken := configure())
    config = train_until(configure(save_every=2), 4)
    path = checkpoint(config, 4) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with (config.out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    assert resume(config) == [3, 4, 5, 6]
    assert f"{path.parent} is damaged, and is passed over: {name}" in caplog.text
    assert path.parent.with_suffix(".damaged").joinpath("metrics.jsonl").stat().st_size
    assert_same_result(config, unbroken)


def test_a_full_disk_leaves_the_previous_checkpoint(configure, monkeypatch):
    def fill_up(path, _blocks):
        if path.parent.name.startswith("step-00000004"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = configure(steps=4, save_every=2, keep_checkpoints=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left") as raised:
        after_each_call(patch, tensor_files, "write_blocks", fill_up)
        train(config)
    assert "Remedy: free some space" in str(raised.value)
    assert str(checkpoint(config, 2)) in raised.value.__notes__[-1]
    assert list((config.out / "checkpoints").iterdir()) == [checkpoint(config, 2)]
    assert resume(config) == [3, 4]


def test_an_earlier_run_is_never_overwritten(configure):
    finished, stopped = configure(steps=1), train_until(configure(), 1)
    train(finished)
    for config in (finished, stopped):
        files = {path: path.read_bytes() for path in config.out.rglob("*.*")}
        with pytest.raises(InputError, match=r"already holds a run.*--resume"):
            train(config)
        assert files == {path: path.read_bytes() for path in files}
    shutil.rmtree(finished.out / "checkpoints")
    with pytest.raises(InputError, match="holds a finished run"):
        resume(finished)


def test_two_runs_cannot_share_a_folder(configure):
    config = configure(steps=1)

    def start_another(_metrics):
        with pytest.raises(InputError, match="another run is using"):
            resume(config)
        with pytest.raises(ChildFailed, match="another run is using"):
            in_fresh_process(resume, config)
        tried.set()

    tried = threading.Event()
    train(config, on_step=start_another)
    assert tried.is_set()


def test_what_has_changed_is_named_and_what_has_only_moved_is_not(
    configure, target_folder, tmp_path, caplog
):
    config = train_until(configure(), 2)
    moved, retuned, reworded = (shutil.copytree(config.target, tmp_path / name) for name in "abc")
    weights = load_file(retuned / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, retuned / "model.safetensors")
    make_tokenizer("!" + CHAT_TEMPLATE).save_pretrained(reworded)
    edited = write_rows(tmp_path / "edited.jsonl", counting_rows()[::-1])
    for changes, named in [
        ({"data": edited}, "the data changed"),
        ({"target": target_folder("qwen3")}, "the target's config changed"),
        ({"target": retuned}, "the target's weights changed"),
        ({"target": reworded}, "the target's chat template changed"),
        ({"seed": 1}, "--seed changed from 0 to 1"),
        ({"layers": 1, "accept_changes": True}, "shape of drafter: --layers changed from 2 to 1"),
    ]:
        with pytest.raises(InputError, match=named):
            resume(config, **changes)
        assert (saved_steps(config), len(read_metrics(config.out))) == ([2], 2)

    table = tmp_path / "same.csv"
    table.write_text("Question,Answer\n" + "\n".join(",".join(r.values()) for r in counting_rows()))
    assert resume(config, data=table, target=moved) == [3, 4, 5, 6]
    assert resume(config, data=edited, accept_changes=True, steps=7) == [7]
    assert "Going on, although the data changed" in caplog.text


class _MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(configure, tmp_path):
    config = train_until(configure(), 2)
    state, record = (checkpoint(config, 2) / n for n in ("state.safetensors", "checkpoint.json"))
    state.write_bytes(pickle.dumps(_MakesFolder(tmp_path / "ran")))
    document = json.loads(record.read_text())
    record.write_text(json.dumps({**document, "state_crc32": tensor_files.crc32_of(state)}))
    with pytest.raises(InputError, match="cannot load the checkpoint"):
        resume(config)
    assert not (tmp_path / "ran").exists()


def _train_with_remote_code(config, cache):
    os.environ["HF_MODULES_CACHE"] = str(cache)
    with pytest.raises(InputError, match="--trust-remote-code"):
        train(config)
    assert not (cache / "ran").exists()
    train(dataclasses.replace(config, trust_remote_code=True))
    assert (cache / "ran").exists()
    with pytest.raises(InputError, match="--trust-remote-code"):
        resume(config)


def test_remote_code_is_opt_in(configure, target_folder, tmp_path):
    target = shutil.copytree(target_folder(), tmp_path / "target")
    (target / "own.py").write_text(
        "import os, transformers\n"
        "os.makedirs(os.environ['HF_MODULES_CACHE'] + '/ran', exist_ok=True)\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    document = json.loads((target / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    document |= {"model_type": "own", "auto_map": classes}
    (target / "config.json").write_text(json.dumps(document))
    in_fresh_process(_train_with_remote_code, configure(target=target, steps=1), tmp_path / "code")
