"""A stand-in for vLLM 0.36 with `extract_hidden_states`, on loopback, that runs a tiny target.

Like vLLM, it sorts the layer ids, counts the embedding as layer 0, takes the last layer's output
before the norm, locks before it replies, writes after, and writes for a client that has left.
"""

import contextlib
import fcntl
import json
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from safetensors.torch import save_file


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        card = {"id": "served", "root": self.server.target, "max_model_len": self.server.max_length}
        self._reply(200 if self.path == "/v1/models" else 404, {"data": [card]})

    def do_POST(self):
        server, request = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(request)
        if (self.path, request["model"]) != ("/v1/completions", "served"):
            return self._reply(404, {})
        server.prompts.append(request["prompt"])
        tokens, tensors = server.run(request["prompt"], request["max_tokens"])
        ids = {"token_ids": tokens, "prompt_token_ids": request["prompt"]}
        reply = {"choices": [ids if request.get("return_token_ids") else {}]}
        if not server.folder:
            return self._reply(200, reply | {"kv_transfer_params": None})
        request_id = request.get("request_id", uuid.uuid4().hex)
        name = f"cmpl-{request_id}-0-{uuid.uuid4().hex[:8]}.safetensors"
        file = server.folder / name
        server.folder.mkdir(parents=True, exist_ok=True)
        with open(f"{file}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            path = os.path.join(server.named_folder or server.folder, name)
            status = server.fault(request["prompt"], tensors) or 200
            with contextlib.suppress(ConnectionError):
                self._reply(status, reply | {"kv_transfer_params": {"hidden_states_path": path}})
            if tensors:
                save_file(tensors, file)
        server.writes.release()
        return None

    def _reply(self, status, body):
        body = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class VllmServer(ThreadingHTTPServer):
    """`fault` gets each prompt and its tensors, which it may change, and may return a status."""

    request_queue_size = 128

    def __init__(self, target, layer_ids, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.target, self.layer_ids, self.folder = str(target), layer_ids, folder
        self.max_length, self.named_folder, self.prompts = 512, None, []
        self.fault = lambda prompt, tensors: None
        self._model = transformers.AutoModelForCausalLM.from_pretrained(target, use_kernels=False)
        self._model.model.norm.register_forward_pre_hook(self._keep_last)
        self._one_pass, self.writes = threading.Lock(), threading.Semaphore(0)
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def _keep_last(self, _norm, inputs):
        self._last = inputs[0]

    @torch.no_grad()
    def run(self, prompt, max_tokens=1):
        """Return the greedy tokens, and the tensors of the prompt's file."""
        with self._one_pass:
            output = self._model(torch.tensor([prompt]), output_hidden_states=True, use_cache=False)
            layers = [*output.hidden_states[:-1], self._last]
            tokens = [int(output.logits[0, -1].argmax())]
            while len(tokens) < max_tokens and tokens[-1] != self._model.config.eos_token_id:
                logits = self._model(torch.tensor([prompt + tokens]), use_cache=False).logits
                tokens.append(int(logits[0, -1].argmax()))
        states = torch.stack([layers[layer][0] for layer in sorted(self.layer_ids)], dim=1)
        return tokens, {"hidden_states": states, "token_ids": torch.tensor(prompt)}

    @property
    def files(self):
        return sorted(path.name for path in self.folder.glob("*"))


def write_offline_data(server, samples, folder):
    """Lay out what speculators' `prepare-data` and `generate-offline-data` leave in a folder."""
    import datasets

    ids = [sample.ids.tolist() for sample in samples]
    masks = [sample.supervised.astype(int).tolist() for sample in samples]
    table = {"input_ids": ids, "loss_mask": masks, "seq_len": list(map(len, ids))}
    datasets.Dataset.from_dict(table).with_format("torch").save_to_disk(folder)
    (folder / "hidden_states").mkdir()
    for row, prompt in enumerate(ids):
        save_file(server.run(prompt)[1], folder / "hidden_states" / f"hs_{row}.safetensors")
    return {"data": folder, "hidden_states": folder / "hidden_states"}
