"""A scripted OpenAI-compatible server on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.planted import CUES, NAMES


def completion(text, finish="stop", **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}
    return 200, json.dumps({"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]})


def failure(status, message="no"):
    return status, json.dumps({"error": {"message": message}})


def competent(prompt, seed):
    """Does what each of the bundled prompts asks, on the planted data."""
    if "<verdict>" in prompt:
        return completion("It holds up. <verdict>yes</verdict>")
    if "exactly this form" not in prompt:
        return completion("sisy tity")
    order, form = prompt.split("exactly this form")
    cue = CUES[NAMES.index(re.findall(r"(?:answer is|its answer): (\w+)", order)[-1])]
    texts = {"answer": cue, "question": f"written {seed}"}
    return completion(
        "Let me think. " + "".join(f"<{tag}>{texts.get(tag, 'riry')}</{tag}>" for tag in re.findall(r"</(\w+)>", form))
    )


@contextmanager
def serving(script):
    """Yields the server. `script(prompt, seed)` gives a status and a body; a status of None cuts the reply short."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.prompts.append(prompt := request["messages"][0]["content"])
            server.requests.append(request)
            server.keys.add(self.headers["Authorization"])
            status, body = script(prompt, request["seed"])
            self.send_response(status or 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body.encode()) + (status is None) * 100))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.prompts, server.keys, server.url = [], set(), f"http://127.0.0.1:{server.server_port}/v1"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
