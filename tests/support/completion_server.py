"""A mock of vLLM's completion API on loopback, with a real model's log-probabilities."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

MODEL_NAME = "served"


class CompletionServer(ThreadingHTTPServer):
    """Follows `request_output_to_completion_response` of vLLM.

    Attributes:
        intercept: Receives each request's path and body, and may return (status, content[, headers]).
        rewrite: Modifies each successful completion in place.
    """

    request_queue_size = 64

    def __init__(self, model, tokenizer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model, self.tokenizer = model, tokenizer
        self.card = {"id": MODEL_NAME, "owned_by": "vllm", "max_model_len": 64}
        self.adds_start_token = True  # to a text, and never to token ids
        self.requests = []  # of (path, headers, body)
        self.intercept = lambda path, body: None
        self.rewrite = lambda completion: None
        self._model_lock = threading.Lock()

    def answer(self, path, body):
        if intercepted := self.intercept(path, body):
            return intercepted
        if path == "/v1/models":
            return 200, {"data": [self.card]}
        if path != "/v1/completions":
            return 404, {"detail": "Not Found"}
        prompt = body["prompt"]
        rows = list(map(self._encode, [prompt] if isinstance(prompt[0], str | int) else prompt))
        if max(map(len, rows)) + body["max_tokens"] > self.card["max_model_len"]:
            return 400, {"error": {"message": "This model's maximum context length is exceeded."}}
        if max(map(max, rows)) >= len(self.tokenizer):
            return 400, {"error": {"message": "A token id is out of vocabulary."}}
        with self._model_lock, torch.no_grad():
            choices = [{"index": index, **self._complete(ids, body)} for index, ids in enumerate(rows)]
        completion = {
            "model": body["model"],
            "choices": choices,
            "usage": {"prompt_tokens": sum(map(len, rows))},
        }
        self.rewrite(completion)
        return 200, completion

    def _encode(self, prompt):
        if not isinstance(prompt, str):
            return prompt
        start_ids = [self.tokenizer.bos_token_id] if self.adds_start_token else []
        return start_ids + self.tokenizer.encode(prompt, add_special_tokens=False)

    def _complete(self, prompt_ids, body):
        ids = list(prompt_ids)
        for _ in range(body["max_tokens"]):
            log_probabilities = self.model(torch.tensor([ids])).logits[0].log_softmax(1)
            ids.append(log_probabilities[-1].argmax().item())
        values = [None, *log_probabilities[range(len(ids) - 1), ids[1:]].tolist()]
        start = 0 if body.get("echo") else len(prompt_ids)
        tokens = [self.tokenizer.decode([token_id]) for token_id in ids[start:]]
        logprobs = {"tokens": tokens, "token_logprobs": values[start:]} if "logprobs" in body else None
        return {"text": "".join(tokens), "logprobs": logprobs, "finish_reason": "length"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        self.server.requests.append((self.path, self.headers, body))
        status, content, *headers = self.server.answer(self.path, body)
        payload = (content if isinstance(content, str) else json.dumps(content)).encode()
        with suppress(ConnectionError):  # the client timed out
            self.send_response(status)
            for name, value in dict(*headers, **{"content-length": len(payload)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(payload)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_completions(model=None, tokenizer=None):
    with CompletionServer(model, tokenizer) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
