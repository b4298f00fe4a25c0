"""Training on the hidden states of a vLLM server, or of speculators' offline files."""

import collections
import dataclasses
import json
import os
import shlex
import signal
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

pytest.importorskip("httpx2")

from dflash_reference import InputError, train
from dflash_reference._base.errors import RunError, Terminated
from dflash_reference._commands import cli
from dflash_reference._commands.train import dry_run
from dflash_reference._data.token_store import Sample
from dflash_reference._regenerate import client
from dflash_reference._target.info import TargetInfo
from dflash_reference._training import validation, vllm_client
from tests.harness import PATIENCE

from .runs import assert_same_result, plan_for, resume, saved_steps, train_until
from .test_processes import start_two
from .vllm_server import VllmServer, write_offline_data

TAPS, LAYER_IDS = [2, 0], [3, 1, 4]  # out of order, while vLLM sorts
PROBES = 8


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.0)
    monkeypatch.setattr(vllm_client, "_CLOSING_SECONDS", PATIENCE)


@pytest.fixture
def server(target_folder, tmp_path):
    with VllmServer(target_folder("qwen3"), LAYER_IDS, tmp_path / "layers-1-3-4") as server:
        yield server


@pytest.fixture
def live(configure):
    return lambda **changes: configure("qwen3", **{"taps": TAPS, "steps": 3, **changes})


@pytest.fixture
def served(live, server):
    return lambda **changes: live(hidden_states=server.url, target_devices=None, **changes)


@pytest.fixture
def stored(live, server, tmp_path):
    paths = write_offline_data(server, list(plan_for(live()).samples), tmp_path / "offline")
    return lambda **changes: live(target_devices=None, **paths | changes)


def after_probes(server, fault):
    server.fault = lambda *args: fault(*args) if len(server.prompts) > PROBES else None


@pytest.mark.parametrize("labels", ["data", "target"])
def test_a_server_and_files_train_what_the_live_target_does(
    live, served, stored, server, labels, monkeypatch
):
    train(expected := live(labels=labels))
    monkeypatch.delattr(TargetInfo, "load_model")
    for config in (served(labels=labels), stored(labels=labels)):
        train(config)
        assert_same_result(config, expected)
    samples = [sample.ids.tolist() for sample in plan_for(expected).samples]
    assert sorted(server.prompts[PROBES:]) == sorted(samples)
    assert not server.files


def test_cached_states_spare_the_server_all_but_a_spot_check(served, server):
    train(first := served(cache_gib=1))
    server.prompts.clear()
    train(second := served(cache_gib=1))
    assert len(server.prompts) == PROBES + 4
    assert_same_result(first, second)


def test_the_server_answers_the_prompts_of_validation_and_the_report(
    live, served, server, data, monkeypatch
):
    drafts, original = [], validation._rounds
    monkeypatch.setattr(validation, "_rounds", lambda *both: drafts.append(both) or original(*both))
    held_out = {"validation_data": data, "validation_prompts": 2}
    for settings in (held_out, {"report": True}):
        found = []
        for config in (make(validation_tokens=5, steps=1, **settings) for make in (live, served)):
            train(config)
            found.append(drafts[:])
            drafts.clear()
        assert found[0] == found[1] != []
    assert (config.out / "report.html").is_file()
    assert not server.files


def test_the_samples_of_several_steps_are_in_flight_at_once(served, server):
    together = threading.Barrier(12, timeout=PATIENCE)
    after_probes(server, lambda *_: together.wait() and None)
    train(served())
    assert len(server.prompts) == PROBES + 12


FAULTS = {
    "busy": lambda tensors: 503,
    "never written": lambda tensors: tensors.clear(),
    "other tokens": lambda tensors: tensors["token_ids"][-1:].add_(1) is None,
    "not a number": lambda tensors: tensors["hidden_states"][-1, 0, :1].fill_(torch.nan) is None,
    "infinite": lambda tensors: tensors["hidden_states"][0, -1, :1].fill_(-torch.inf) is None,
    "too short": lambda tensors: tensors.update(hidden_states=tensors["hidden_states"][1:]),
}


def test_a_fault_that_passes_loses_and_repeats_no_sample(live, served, server, caplog):
    faults, lock, seen = list(FAULTS.values()), threading.Lock(), set()

    def fail_once(prompt, tensors):
        with lock:
            is_new = tuple(prompt) not in seen
            seen.add(tuple(prompt))
            return faults.pop()(tensors) if is_new and faults else None

    after_probes(server, fail_once)
    train(config := served())
    train(expected := live())
    assert_same_result(config, expected)
    tries = collections.Counter(map(tuple, server.prompts[PROBES:]))
    assert sorted(tries.values()) == [1] * 6 + [2] * 6
    assert caplog.text.count("Asking the server again") == 5
    assert not server.files


@pytest.mark.parametrize(("fault", "cause"), [("busy", "HTTP 503"), ("infinite", "not finite")])
def test_a_fault_that_lasts_stops_a_run_which_then_resumes(live, served, server, fault, cause):
    train(expected := live())
    last, stepped = plan_for(expected).sample_at(11).ids.tolist(), threading.Event()

    def fail(prompt, tensors):
        return prompt == last and stepped.wait(PATIENCE) and FAULTS[fault](tensors)

    after_probes(server, fail)
    config = served(queue_gib=6e-5)  # for a few samples, so that each pass is of one
    with pytest.raises(RunError, match=cause):
        train(config, on_step=lambda metrics: metrics.step == 2 and stepped.set())
    assert saved_steps(config) == [2]
    assert not server.files
    server.fault = lambda *_: None
    assert resume(config) == [3]
    assert_same_result(config, expected)


def test_a_signal_stops_a_run_whose_server_hangs_and_the_next_start_tidies(
    served, server, monkeypatch, caplog
):
    monkeypatch.setattr(vllm_client, "_CLOSING_SECONDS", 0.0)
    released = threading.Event()
    hanging = threading.Barrier(4, lambda: os.kill(os.getpid(), signal.SIGTERM), PATIENCE)

    def hang(*_):
        hanging.wait()
        released.wait(PATIENCE)

    after_probes(server, hang)
    with pytest.raises(Terminated):
        train(config := served(steps=1))
    assert not server.files
    assert "may still write" in caplog.text
    monkeypatch.setattr(vllm_client, "_CLOSING_SECONDS", PATIENCE)
    server.fault = lambda *_: None
    (server.folder / "cmpl-another-run.safetensors").touch()
    released.set()  # the server now writes four files that nobody waits for
    assert all(server.writes.acquire(timeout=PATIENCE) for _ in range(PROBES + 4))
    assert len(server.files) == 5
    assert resume(config) == [1]
    assert server.files == ["cmpl-another-run.safetensors"]


def test_two_processes_share_a_server(live, served, server):
    train(expected := live())
    config = served()
    assert [process.result() for process in start_two([config, config])] == [0, 0]
    assert_same_result(config, expected, exactly=False)
    assert len(server.prompts) == 2 * PROBES + 12
    assert not server.files


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda _: {"folder": None}, "names no file"),
        (lambda _: {"layer_ids": [1, 3]}, r"shape \[\d+, 2, 32\], and vLLM's layers \[1, 3, 4\]"),
        (lambda _: {"layer_ids": [0, 1, 2]}, "leaves out the last layer"),
        (lambda root: {"folder": root / "layers-1-2-4"}, r"extracts layers \[1, 2, 4\]"),
        (lambda root: {"named_folder": root / "not-mounted"}, "shared_storage_path, under"),
    ],
)
def test_a_wrongly_started_server_gets_the_right_command(served, server, tmp_path, changes, cause):
    vars(server).update(changes(tmp_path))
    with pytest.raises(InputError, match=cause) as caught:
        train(served())
    vllm, serve, target, *flags = shlex.split(str(caught.value).partition("server with: ")[2])
    assert (vllm, serve, target) == ("vllm", "serve", server.target)
    assert dict(zip(flags[::2], map(json.loads, flags[1::2]), strict=True)) == {
        "--speculative-config": {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}},
        },
        "--kv-transfer-config": {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": "/tmp/hidden-states/layers-1-3-4"},
        },
    }


def test_a_server_that_cannot_serve_this_run_is_refused_before_it(served, server, target_folder):
    with pytest.raises(InputError, match="runs another model"):
        train(served(target=target_folder("llama")))
    server.max_length = max(plan_for(served()).samples.lengths)
    with pytest.raises(InputError, match="raise its --max-model-len"):
        train(served())
    server.__exit__()
    with pytest.raises(InputError, match=r"cannot connect.*vllm serve"):
        train(served())


def test_layers_that_cannot_be_confirmed_are_warned_of(served, server, tmp_path, caplog):
    train(served(steps=0))
    assert not caplog.text
    server.folder = tmp_path / "states"
    train(served(steps=0))
    assert "eagle_aux_hidden_state_layer_ids are [1, 3, 4]" in caplog.text


def test_a_target_with_several_streams_trains_only_on_the_datas_labels(served, monkeypatch, caplog):
    monkeypatch.setattr(transformers.Qwen3Config, "hc_mult", 4, raising=False)
    with pytest.raises(InputError, match="needs --labels data"):
        train(served(labels="target"))
    assert train(served(steps=1)).is_dir()
    assert "the served model is unchecked" in caplog.text


def test_a_dry_run_counts_no_layers_and_sends_no_prompt(served, server):
    host = dry_run(served(dry_run=True)).memory[torch.device("cpu")]
    assert host["target's weights"] == 2 * 264 * 32 * 4
    assert not server.prompts


def test_a_dry_run_on_files_guesses_no_taps_and_counts_no_token_cache(stored):
    assert not dry_run(stored(dry_run=True)).disk["cached tokens"]
    with pytest.raises(InputError, match="give --taps"):
        dry_run(stored(dry_run=True, taps=None))


def test_a_run_moves_between_a_server_and_the_whole_target_only_if_told(live, served):
    config = train_until(served(), 1)
    with pytest.raises(InputError, match="weights changed from embedding, norm and head"):
        resume(config, hidden_states=None)
    assert resume(config, hidden_states=None, accept_changes=True) == [2, 3]


def test_files_are_cut_like_samples_and_a_run_resumes_from_its_folder(live, stored):
    train(expected := live(max_length=30))
    config = train_until(stored(max_length=30, report=True), 1)
    assert cli.run(["train", "--resume", "--out", str(config.out)]) == 0
    assert_same_result(config, expected, exactly=False)  # the files come from longer passes
    assert "No target ran" in (config.out / "report.html").read_text()


def test_rows_without_a_file_or_an_answer_are_counted(live, server, tmp_path, data, caplog):
    samples = list(plan_for(expected := live()).samples)
    unanswered = Sample(samples[0].ids, samples[0].supervised & False)
    malformed = Sample(samples[0].ids, samples[0].supervised[1:])
    rows = [samples[5], unanswered, *samples[:4], malformed, *samples[4:]]
    config = live(**write_offline_data(server, rows, tmp_path / "offline"))
    (config.hidden_states / "hs_0.safetensors").unlink()
    with pytest.raises(InputError, match="row 7: loss_mask must"):
        train(config)
    train(config := dataclasses.replace(config, skip_malformed=True))
    train(expected)
    assert_same_result(config, expected)
    for cause in ("it has no file", "no two supervised tokens", "loss_mask must"):
        assert f"1 skipped: {cause}" in caplog.text


def test_files_that_do_not_fit_are_refused(stored, data, tmp_path):
    for changes, cause in [
        ({"taps": None}, "give --taps"),
        ({"taps": [1]}, r"hs_0.* shape \[\d+, 3, 32\].*check --data, --target and --taps"),
        ({"data": data}, "as the dataset of `speculators prepare-data`"),
        ({"hidden_states": tmp_path}, "neither a folder with hs_N"),
        ({"validation_data": data}, "validation needs a target"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(stored(**changes))
    file = stored().hidden_states / "hs_7.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(RunError, match=r"cannot read .*hs_7.*delete it"):
        train(stored())
    file.write_bytes(file.with_stem("hs_8").read_bytes())
    with pytest.raises(RunError, match=r"hs_7.*other tokens"):
        train(stored())


def test_files_in_fp8_are_scaled(stored):
    def rewrite(change):
        for file in stored().hidden_states.iterdir():
            tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
            save_file(tensors | change(tensors.pop("hidden_states")), file)

    rewrite(lambda states: {"hidden_states": 4 * (states / 4).to(torch.float8_e4m3fn).float()})
    train(expected := stored())
    rewrite(
        lambda states: {
            "hidden_states": (states / 4).to(torch.float8_e4m3fn),
            "hidden_states_scales": torch.full((len(states), 1, 1), 4.0),
        }
    )
    train(config := stored())
    assert_same_result(config, expected)
