"""speculators' own client and readers against our stand-in for vLLM, and against our reader."""

import pytest
import torch

from dflash_reference._training.stored_states import StoredStates

from .runs import plan_for
from .vllm_server import VllmServer, write_offline_data


@pytest.mark.parametrize("origin", ["files", "fp8 files", "server"])
def test_speculators_reads_what_we_read(configure, tmp_path, origin):
    theirs = pytest.importorskip("speculators.train.data")
    from hs_connectors.fp8_utils import SCALES_KEY, quantize_tensor_to_fp8
    from hs_connectors.transfer import FileTransfer, FP8Transfer
    from safetensors.torch import load, save_file

    live = configure("qwen3", taps=[0, 2])
    with VllmServer(live.target, [1, 3, 4], tmp_path / "states") as server:
        paths = write_offline_data(server, list(plan_for(live).samples), tmp_path / "offline")
        transfer = FileTransfer(tmp_path / "none" if origin == "server" else paths["hidden_states"])
        if origin == "fp8 files":
            transfer = FP8Transfer(paths["hidden_states"], torch.float32)
            for file in paths["hidden_states"].iterdir():
                tensors = load(file.read_bytes())
                states, scales = quantize_tensor_to_fp8(tensors["hidden_states"])
                save_file(tensors | {"hidden_states": states, SCALES_KEY: scales}, file)
        dataset = theirs.ArrowDataset(512, paths["data"], transfer, vllm_endpoint=server.url)
        rows = [dataset[row] for row in range(len(dataset))]

    stored = StoredStates(configure("qwen3", **paths))
    samples = stored.read_samples(264, 512, None)
    plan = plan_for(configure("qwen3", taps=[0, 2], labels="target"))
    items = stored.load(plan).sources()[0].read(list(range(len(samples))))
    for row, sample, item in zip(rows, samples, items, strict=True):
        assert row["input_ids"].tolist() == sample.ids.tolist()
        assert row["loss_mask"].tolist() == sample.supervised.tolist()
        assert torch.equal(row["hidden_states"], item.states.taps[0])
        final = stored._reader.outer.final_norm(row["verifier_last_hidden_states"])
        assert torch.equal(final, item.states.final[0])
