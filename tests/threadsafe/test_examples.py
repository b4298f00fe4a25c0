"""The examples, run as scripts. Their threads are ordered from outside, through `--backend`."""

import concurrent.futures
import contextlib
import http.client
import io
import json
import multiprocessing
import re
import runpy
import socketserver
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.harness import ROOT
from torch_threadsafe_compile._proof.interleaving import PATIENCE, Gate, spawn, spawn_until, wait
from torch_threadsafe_compile._proof.processes import in_fresh_process
from torch_threadsafe_compile._proof.races.support import Counting, on_waiting

WORDS = ["hello", "there"]
BURST = 2


def run_example(name, backend, *flags):
    """Return what it prints."""
    torch._dynamo.register_backend(backend, name="ordered")
    sys.argv = [name, "--backend", "ordered", *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue()


def save_model(folder):
    """Return the model's embeddings of `WORDS` once and 20 times, from passes without padding."""
    import tokenizers
    import transformers

    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({WORDS[0]: 1, WORDS[1]: 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2Model(config).eval()
    model.save_pretrained(folder)
    outputs = [model(torch.tensor([[1, 2] * times])) for times in (1, 20)]
    return [output.last_hidden_state[0].mean(0).tolist() for output in outputs]


def post(address, text, path="/"):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=PATIENCE)) as connection:
        connection.request("POST", path, text)
        response = connection.getresponse()
        return {"status": response.status, **json.load(response)}


def requests_beside_a_compile_and_a_load(folder, *flags):
    """The whole burst arrives during the first compile. The long text needs another.

    The second model's load waits for the burst, and then stops half way for one more request.
    """
    import transformers

    # The default reaches every thread. With the usual eight, the test would only take longer.
    torch._dynamo.config._config["recompile_limit"].default = BURST + ("--stock" not in flags)
    gate, arrived, seen = Gate(), threading.Semaphore(0), {}
    backend, serve_forever = Counting(on_compile=gate.park), socketserver.BaseServer.serve_forever
    before_load, in_load, loads = Gate(), Gate(), []
    submit, post_init = ThreadPoolExecutor.submit, transformers.GPT2Model.post_init

    def submit_and_hold_the_load(pool, job, *args, **kwargs):
        if torch.bfloat16 not in args:
            return submit(pool, job, *args, **kwargs)
        transformers.GPT2Model.post_init = lambda model: (in_load.park(), post_init(model))
        loads.append(submit(pool, lambda: (before_load.park(), job(*args))[1]))
        return loads[0]

    def serve_our_requests(server):
        spawn(serve_forever, server, 0.01)
        address, text = server.server_address, " ".join(WORDS)
        assert post(address, " ")["status"] == 400
        on_waiting(arrived.release)
        futures = [spawn_until(gate, post, address, text)]
        assert not futures[0].done(), futures[0].result()
        for _ in range(BURST - 1):
            futures.append(spawn(post, address, text))
            assert arrived.acquire(timeout=PATIENCE)
        gate.open()
        seen["burst"] = [future.result(PATIENCE) for future in futures]
        before_load.open()
        wait(in_load.reached)
        seen["beside the load"] = post(address, text)
        seen["too early"] = post(address, text, "/second")["status"]
        in_load.open()
        loads[0].result(PATIENCE)
        seen["compiles"] = len(backend.compiles)
        seen["long"] = post(address, " ".join(WORDS * 20))
        seen["second"] = post(address, text, "/second")
        server.shutdown()

    with (
        mock.patch.object(socketserver.BaseServer, "serve_forever", serve_our_requests),
        mock.patch.object(ThreadPoolExecutor, "submit", submit_and_hold_the_load),
    ):
        run_example("server.py", backend, str(folder), "--port=0", *flags)
    return seen


def serve_both_ways(folder):
    """Each server gets a fork of this process, which saves importing transformers twice."""
    results, serve = [save_model(folder)], requests_beside_a_compile_and_a_load
    for flags in ([], ["--stock"]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            results.append(process.submit(serve, folder, *flags).result())
    return results


def test_the_server_runs_out_of_compiles_only_on_stock_torch(tmp_path):
    (short, long), library, stock = in_fresh_process(serve_both_ways, tmp_path)
    second = library.pop("second")["embedding"]
    assert second == torch.tensor(second).bfloat16().tolist() == pytest.approx(short, abs=0.05)
    assert library == {
        "burst": [answer(short)] * BURST,
        "beside the load": answer(short),
        "too early": 503,
        "compiles": 1,
        "long": answer(long),
    }
    assert stock["compiles"] == BURST
    for request in ("beside the load", "long"):
        assert stock[request]["status"] == 500
        assert "FailOnRecompileLimitHit" in stock[request]["error"]


def answer(embedding):
    return {"status": 200, "embedding": pytest.approx(embedding, abs=1e-5)}


def batches_during_the_students_compile(*flags):
    """All batches but the first wait for that compile, and it waits for those asked for so far."""
    submit, jobs, compiling = ThreadPoolExecutor.submit, [], threading.Event()

    def submit_and_hold(pool, job):
        def held():
            wait(compiling)
            return job()

        jobs.append(submit(pool, held if jobs else job))
        return jobs[-1]

    def on_compile():
        if threading.current_thread() is threading.main_thread():
            compiling.set()
            assert not concurrent.futures.wait(jobs, PATIENCE).not_done

    # One teacher thread draws in a fixed order.
    with mock.patch.object(ThreadPoolExecutor, "submit", submit_and_hold):
        printed = run_example(
            "trainer.py", Counting(on_compile), "--steps=40", "--threads=1", *flags
        )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    return losses, int(re.search(r"(\d+) of 40 batches were repeats", printed)[1])


def test_the_trainer_learns_from_new_batches():
    losses, repeats = in_fresh_process(batches_during_the_students_compile)
    assert repeats == 0
    assert losses[-1] < losses[0] / 2


def test_the_stock_trainer_repeats_batches():
    _, repeats = in_fresh_process(batches_during_the_students_compile, "--stock")
    assert repeats == runpy.run_path(str(ROOT / "examples" / "trainer.py"))["PREFETCH"]
