"""How vLLM, SGLang and llama-server treat a request under default flags, around a scripted model.

Written from vLLM 0.36.0, SGLang 1.0.1 and llama.cpp f5e6915.
"""

from .chat_server import GREETING, ChatServer, Response, error


class EngineServer(ChatServer):
    """`prompts` holds what the model was given, as text. It always writes `answer`."""

    context, answer, own_keys = 400, "new", ()

    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer, self.prompts = tokenizer, []

    def respond(self, path, request):
        if path == "/v1/chat/completions":
            return self.chat(request)
        if path != "/v1/completions":
            return super().respond(path, request)
        prompt = request["prompt"]
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return self.generate({"max_tokens": 16, **request}, ids)

    def render(self, messages, tools):
        options = {"add_generation_prompt": True, "return_dict": False}
        return self.tokenizer.apply_chat_template(messages, tools, **options)

    def generate(self, request, ids, echo=""):
        limit, room = request.get("max_tokens", self.context), self.context - len(ids)
        if room < 1:
            return error(400, f"This model's maximum context length is {self.context} tokens.")
        prompt = self.tokenizer.decode(ids)
        if limit > 1 and GREETING not in prompt:
            self.prompts.append(prompt)
        whole = self.tokenizer.encode(self.answer)
        written = whole[: min(limit, room)]
        text = echo + self.tokenizer.decode(written, skip_special_tokens=self.hides(request))
        choice = {"message": {"content": text}} if "messages" in request else {"text": text}
        choice |= dict.fromkeys(self.own_keys)
        choice["finish_reason"] = "stop" if written == whole else "length"
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(written)}
        return Response(200, {"choices": [choice], "usage": usage})

    def hides(self, request):
        """Whether special tokens are left out of the reply."""
        return request.get("skip_special_tokens", True)


class Vllm(EngineServer):
    own_keys = ("stop_reason",)

    def chat(self, request):
        tools = request.get("tools")
        if tools and request.get("tool_choice", "auto") == "auto":
            flags = "--enable-auto-tool-choice and --tool-call-parser"
            return error(400, f'"auto" tool choice requires {flags} to be set')
        if tools:  # they pass through its schema, which orders the keys and adds those missing
            keys = "name", "description", "parameters"
            functions = [{key: tool["function"].get(key) for key in keys} for tool in tools]
            tools = [{"type": "function", "function": each} for each in functions]
        return self.generate(request, self.render(request["messages"], tools))


class Sglang(EngineServer):
    own_keys, reserved = ("matched_stop",), 4  # with a drafter, it keeps room for a block

    def chat(self, request):
        *messages, last = request["messages"]
        tools = None if request.get("tool_choice") == "none" else request.get("tools")
        if last["role"] == "assistant" and request.get("continue_final_message"):
            ids = self.render(messages, tools) + self.tokenizer.encode(last["content"])
        elif last["role"] == "assistant":
            ids = self.render([*messages, {"role": "user", "content": last["content"]}], tools)
        else:
            ids = self.render([*messages, last], tools)
        return self.generate(request, ids)

    def generate(self, request, ids):
        taken = len(ids) + self.reserved
        limit = request.get("max_tokens", self.context - taken)
        if len(ids) < self.context < taken + limit:
            return error(
                400,
                "Requested token count exceeds the model's maximum context length. This model's "
                f"maximum context length is {self.context} tokens on this server. You requested a "
                f"total of {taken + limit} tokens: {taken} tokens from the input messages and "
                f"{limit} tokens for the completion.",
            )
        return super().generate({**request, "max_tokens": limit}, ids)


class LlamaServer(EngineServer):
    def chat(self, request):
        *messages, last = request["messages"]
        if last["role"] != "assistant":
            return self.generate(request, self.render([*messages, last], request.get("tools")))
        if messages[-1]["role"] == "assistant":
            return error(400, "Cannot have 2 or more assistant messages at the end of the list.")
        ids = self.render(messages, request.get("tools")) + self.tokenizer.encode(last["content"])
        return self.generate(request, ids, echo=last["content"])

    def hides(self, request):
        return "<start>" not in request.get("preserved_tokens", ())
