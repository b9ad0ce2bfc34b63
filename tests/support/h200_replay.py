"""Plays SGLang's launches on an H200 back from their logs, and then serves tokens at a fixed rate.

It is started as `python -m sglang.launch_server`, and picks the log by the fraction. With REPLAY_MISBEHAVES set, it
does something for each check in tests/gpu to object to.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RECORDINGS = Path(__file__).parents[1] / "fixtures" / "recordings" / "sglang-0.5.15-h200"
MISBEHAVES = bool(os.environ.get("REPLAY_MISBEHAVES"))
READY = "The server is fired up and ready to roll!"
SECONDS_A_FRAME = 0.07  # the prefill capture then takes about as long as it did
TOK_S = 220  # as on the H200
# No H200 log has this failure. The message is 0.5.15's, with the figures of the recorded weights.
NO_ROOM = (
    "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static={}. "
    "Raise --mem-fraction-static above 0.099 (minimum viable = 1 - available/pre = 0.0990)."
)


def write(text):
    os.write(1, text.encode())


def log(text):
    write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")


def recording(name, port):
    text = (RECORDINGS / name).read_bytes().decode()
    return re.sub(r"\b31000\b", str(port), text)


def lines_before(marker, text):
    return text[: text.rindex("\n", 0, text.index(marker)) + 1]


def fail_with_too_low_a_fraction(flags):
    text = lines_before("KV Cache is allocated", recording("fraction-0.5.log", flags.port))
    write(text.replace("mem_fraction_static=0.5", f"mem_fraction_static={flags.mem_fraction_static}"))
    error = "RuntimeError: something else" if MISBEHAVES else NO_ROOM.format(flags.mem_fraction_static)
    log(f'Scheduler hit an exception: Traceback (most recent call last):\n  File "<replay>", line 1, in init\n{error}')


def play_launch(flags):
    name = "fraction-0.5.log" if flags.mem_fraction_static == 0.5 else "launch-and-traffic.log"
    text = lines_before(READY, recording(name, flags.port))
    if MISBEHAVES:
        write(text.replace("916323", "870000"))
        return
    for frame in re.split(r"(?=\r)", text):
        write(frame)
        time.sleep(SECONDS_A_FRAME)


class Server(ThreadingHTTPServer):
    """The replay's HTTP side, with the counters behind /metrics."""

    request_queue_size = 256

    def __init__(self, flags):
        super().__init__(("127.0.0.1", flags.port), Handler)
        self.refuses_chat = MISBEHAVES and flags.mem_fraction_static != 0.5
        self.streams = set()
        self.tokens = 0

    def metrics(self):
        """The H200's own page, with the two figures that must move."""
        text = (RECORDINGS / "metrics.txt").read_text()
        text = re.sub(r"(sglang:num_running_reqs\S+) \S+", rf"\1 {len(self.streams)}", text)
        return re.sub(r'(sglang:realtime_tokens_total\S+mode="decode"\S+) \S+', rf"\1 {self.tokens}", text)


class Handler(BaseHTTPRequestHandler):
    """Answers the routes that servedeck and SGLang's benchmark need."""

    def log_request(self, code="-", size="-"):
        log(f'INFO:     127.0.0.1:{self.client_address[1]} - "{self.requestline}" {code} {self.responses[code][0]}')

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.path == "/v1/models":
            self.answer(200, json.dumps({"data": [{"id": "replay", "owned_by": "sglang"}]}))
        elif self.path == "/metrics":
            self.answer(200, self.server.metrics())
        else:
            self.answer(404)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/completions":
            self.answer(200, json.dumps({"choices": [{"text": "Hi"}]}))
        elif self.server.refuses_chat:
            self.answer(500)
        else:
            self.server.streams.add(self)
            with contextlib.suppress(ConnectionError):
                self.stream(request)
            self.server.streams.remove(self)

    def stream(self, request):
        is_engines_benchmark = "max_completion_tokens" in request
        wanted = request["max_completion_tokens" if is_engines_benchmark else "max_tokens"]
        tok_s = 0.85 * TOK_S if MISBEHAVES and is_engines_benchmark else TOK_S
        log("Prefill batch, #new-seq: 1, #new-token: 80, #running-req: 0, #queue-req: 0")
        self.answer(200)
        began = time.monotonic()
        for count in range(1, wanted + 1):
            time.sleep(max(0, began + count / tok_s - time.monotonic()))
            choice = {"delta": {"content": f"w{count} "}, "finish_reason": "length" if count == wanted else None}
            event = {"choices": [choice], "usage": {"completion_tokens": count}}
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.server.tokens += 1
        self.wfile.write(b"data: [DONE]\n\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--mem-fraction-static", type=float)
    flags, _ = parser.parse_known_args()
    if flags.mem_fraction_static < 0.1:
        fail_with_too_low_a_fraction(flags)
        raise SystemExit(1)
    if flags.mem_fraction_static > 0.99:
        write(recording("fraction-0.995-fails.log", flags.port))
        raise SystemExit(1)
    play_launch(flags)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=Server(flags).serve_forever, daemon=True).start()
    log(READY)
    signal.sigwait([signal.SIGTERM])
    log("SIGTERM received. Draining requests and shutting down...")
