"""A scripted server, for what a real engine cannot be made to do on demand. Standard library only.

It is started as `python -m sglang.launch_server` from a folder of one-line modules, and writes SGLang's lines.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

FAULTS = ["crash", "die-silently", "ignore-term", "fork", "hang", "401", "garbage", "endless", "cut", "error-in-200"]
FAULTS += [
    "never-answer",
    "corrupt",
    "escapes",
    "mute",
    "pings",
    "hang-completions",
    "reranker",
    "asleep",
    "flood",
    "no-ready-line",
    "fail-and-stay",
    "other-answers",
    "no-logprobs",
    "buffered",
    "endless-answer",
    "crash-under-load",
]
WORKER = """import os, signal, sys, time
signal.sigwait([signal.SIGTERM])
print(os.getpid(), file=open(sys.argv[1] + ".reached", "a"), flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
"""
TRACEBACK = 'Scheduler hit an exception: Traceback (most recent call last):\n  File "model.py", line 1, in load'
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


class ServerArgs:
    @staticmethod
    def add_cli_args(parser):
        for name in ("model-path", "host", "api-key", "config", "dist-init-addr", "speculative-draft-model-path"):
            parser.add_argument(f"--{name}")
        for name in ("port", "tp-size", "nnodes", "node-rank", "max-running-requests", "context-length"):
            parser.add_argument(f"--{name}", type=int)
        parser.add_argument("--mem-fraction-static", type=float, default=0.85)
        parser.add_argument("--device", default="cpu")
        parser.add_argument("--enable-metrics", action="store_true")
        parser.add_argument("--faults", nargs="+", choices=FAULTS, default=[])
        parser.add_argument("--gate", help="It stays in the weights phase until this file exists.")
        parser.add_argument("--exit-gate", help="After TERM, it stays until this file exists.")
        parser.add_argument("--worker-gate", help="It has a worker, which after TERM stays until this file exists.")
        parser.add_argument("--disaggregation-mode")
        parser.add_argument("--pd-disaggregation", action="store_true")
        parser.add_argument("--prometheus-host")
        parser.add_argument("--prefill", nargs="+")
        parser.add_argument("--decode", nargs="+")
        parser.add_argument("--replay", help="Write this log in pieces of any size, and do nothing else.")
        parser.add_argument("--tok-s", type=float, help="The rate of each stream.")
        parser.add_argument("--requests-file", help="Append each request's path and key to this file.")
        parser.add_argument("--headless", action="store_true", help="Act as a data-parallel follower of vLLM.")
        parser.add_argument("--owned-by", default="sglang")
        parser.add_argument("--step-ms", type=float, help="It batches: a token takes this long, and requests queue.")
        parser.add_argument("--stream-ms", type=float, default=0, help="Each running request adds this to a step.")
        parser.add_argument("--prefill-ms", type=float, default=0, help="Before a batched request's first step.")
        parser.add_argument("--most-slots", type=int, help="With more, it runs out of memory as it starts.")
        parser.add_argument("--arrivals-file", help="Append each chat request's time to this file.")
        parser.add_argument("--chunk-tokens", type=int, default=4)


def log(text):
    with contextlib.suppress(OSError):  # as Python's logging goes on when the disk is full
        os.write(1, f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n".encode())


def replay(path):
    with open(path, "rb") as file:
        data = file.read()
    pieces = random.Random(len(data))
    while data:
        data = data[os.write(1, data[: pieces.choice([1, 7, 90, 1500, 4000])]) :]
        time.sleep(0.004)
    signal.pause()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def default_rate(tokens):
    """Fast, but an answer that is long enough to be timed must not reach a busy client all at once."""
    return 4000 if tokens < 16 else min(4000, tokens / 0.4)


class Server:
    def __init__(self, flags):
        self.flags = flags
        self.running = self.tokens = self.finished = 0
        self.slots = asyncio.Semaphore(flags.max_running_requests or 10**6)
        self.batch = 0

    def event(self, delta, tokens, finish=None, **usage):
        usage["completion_tokens"] = tokens
        document = {"choices": [{"delta": delta, "finish_reason": finish}], "usage": usage}
        return chunk(f"data: {json.dumps(document)}\n\n".encode())

    async def stream_in_batch(self, writer, fields):
        """A token a chunk. Its capacity follows from its flags. Every word of a prompt is a token."""
        flags = self.flags
        wanted = fields.get("max_tokens") or fields["max_completion_tokens"]
        words = len(json.dumps(fields["messages"]).split())
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n")
        writer.write(b"Transfer-Encoding: chunked\r\n\r\n")
        async with self.slots:
            self.batch += 1
            due = time.monotonic() + flags.prefill_ms / 1000
            for tokens in range(1, wanted + 1):
                due += (flags.step_ms + flags.stream_ms * self.batch) / 1000
                await asyncio.sleep(due - time.monotonic())
                if writer.is_closing():
                    break
                finish = "length" if tokens == wanted else None
                writer.write(
                    self.event({"content": f"w{random.getrandbits(40):x} "}, tokens, finish, prompt_tokens=words)
                )
                self.tokens += 1
            self.batch -= 1
        usage = {"choices": [], "usage": {"prompt_tokens": words, "completion_tokens": wanted}}
        writer.write(chunk(f"data: {json.dumps(usage)}\n\ndata: [DONE]\n\n".encode()) + chunk(b""))

    async def stream(self, writer, wanted, tools):
        """Reasoning first, several tokens a chunk, on a fixed schedule, and every third event in two packets."""
        flags, began = self.flags, time.monotonic()
        tok_s = flags.tok_s or default_rate(wanted)
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + self.event({"role": "assistant"}, 0))
        while "pings" in flags.faults and not writer.is_closing():
            writer.write(chunk(b": ping\n\n"))
            await asyncio.sleep(0.2)
        while "endless-answer" in flags.faults and not writer.is_closing():
            writer.write(self.event({"content": "more " * 20}, 1) * 100)
            await writer.drain()
        if "crash-under-load" in flags.faults:
            log(f"{TRACEBACK}\n{OUT_OF_MEMORY}")
            os._exit(1)
        for number, tokens in enumerate(range(flags.chunk_tokens, wanted + 1, flags.chunk_tokens)):
            due_tokens = wanted if "buffered" in flags.faults else tokens
            await asyncio.sleep(began + due_tokens / tok_s - time.monotonic())
            if writer.is_closing() or (number == 2 and "cut" in flags.faults):
                return
            if number == 2 and "error-in-200" in flags.faults:
                return writer.write(chunk(b'data: {"error": {"message": "the scheduler gave up"}}\n\n'))
            text = "<|im_end|>" if "corrupt" in flags.faults and self.running > 60 else f"w{random.getrandbits(40):x} "
            text = f"\x1b[2J{text}" if "escapes" in flags.faults else text
            text = "" if "mute" in flags.faults else text
            event = self.event({"reasoning_content" if number < 4 else "content": text}, tokens)
            for part in (event[:40], event[40:]) if number % 3 == 0 else (event,):
                writer.write(part)
            self.tokens += flags.chunk_tokens
        if any(tool["function"]["name"] == "get_time" for tool in tools):
            for piece in ({"name": "get_time", "arguments": '{"zone"'}, {"arguments": ': "UTC"}'}):
                writer.write(self.event({"tool_calls": [{"index": 0, "function": piece}]}, wanted))
        writer.write(self.event({}, wanted, "length") + chunk(b"data: [DONE]\n\n") + chunk(b""))

    def whole_answer(self, fields):
        """For a request that is not streamed. The fault swaps the likeliest word with the next."""
        words = ["Lyon", "Paris"] if "other-answers" in self.flags.faults else ["Paris", "Lyon"]
        top = [{"token": word, "logprob": logprob} for word, logprob in zip(words, (-0.2, -2.0), strict=True)]
        logprobs = None if "no-logprobs" in self.flags.faults else {"content": [{**top[0], "top_logprobs": top}]}
        choice = {"message": {"content": words[0]}, "logprobs": logprobs}
        return json.dumps({"choices": [choice], "usage": {"prompt_tokens": len(json.dumps(fields["messages"]))}})

    def answer(self, path):
        if path == "/metrics" and self.flags.enable_metrics:
            return (
                f"sglang:num_running_reqs {self.running}\nsglang:num_requests_total {self.finished}\n"
                f'sglang:realtime_tokens_total{{mode="decode"}} {self.tokens}\n'
            )
        documents = {
            "/v1/models": {"data": [{"id": "scripted", "owned_by": self.flags.owned_by}]},
            "/v1/completions": None if "never-answer" in self.flags.faults else {"choices": [{"text": "Hi"}]},
            "/server_info": vars(self.flags),
        }
        if "reranker" in self.flags.faults:
            documents |= {"/v1/completions": None, "/health": {"ok": True}}
        if self.flags.disaggregation_mode:
            documents["/health_generate"] = {"ok": True}
        if "asleep" in self.flags.faults:
            documents["/is_sleeping"] = {"is_sleeping": True}
        return documents.get(path) and json.dumps(documents[path])

    async def misbehave(self, writer):
        faults = self.flags.faults
        if "hang" in faults:
            await asyncio.sleep(3600)
        writer.write(b"HTTP/1.1 401 No\r\n\r\n" if "401" in faults else b"HTTP/1.1 200 OK\r\n\r\n\xff{[<")
        while "endless" in faults:
            writer.write(b"x" * 65536)
            await writer.drain()

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            first, *rows = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value.strip() for name, _, value in (row.partition(":") for row in rows)}
            body, path = await reader.readexactly(int(headers.get("content-length", 0))), first.split()[1]
            is_refused = self.flags.api_key and headers.get("authorization") != f"Bearer {self.flags.api_key}"
            log(f'INFO:     127.0.0.1:1 - "{first}" {"401 Unauthorized" if is_refused else "200 OK"}')
            if self.flags.requests_file:
                with open(self.flags.requests_file, "a") as file:
                    print(path, headers.get("authorization", ""), file=file)
            if path == "/v1/completions" and "hang-completions" in self.flags.faults:
                await asyncio.sleep(3600)
            if is_refused:
                writer.write(b"HTTP/1.1 401 Unauthorized\r\n\r\n")
            elif path == "/metrics" and {"hang", "401", "garbage", "endless"} & set(self.flags.faults):
                await self.misbehave(writer)
            elif path == "/v1/chat/completions" and json.loads(body).get("logprobs"):
                self.finished += 1
                writer.write(f"HTTP/1.1 200 OK\r\n\r\n{self.whole_answer(json.loads(body))}".encode())
            elif path == "/v1/chat/completions":
                if not self.running:
                    log("Prefill batch, #new-seq: 1, #new-token: 9, #running-req: 0, #queue-req: 0")
                self.running += 1
                try:
                    fields = json.loads(body)
                    if self.flags.arrivals_file:
                        with open(self.flags.arrivals_file, "a") as file:
                            print(time.monotonic(), file=file)
                    if self.flags.step_ms:
                        await self.stream_in_batch(writer, fields)
                    else:
                        await self.stream(writer, fields.get("max_tokens", 24), fields.get("tools", []))
                finally:
                    self.running, self.finished = self.running - 1, self.finished + 1
            else:
                answer = self.answer(path)
                writer.write(f"HTTP/1.1 {'200 OK' if answer else '404 No'}\r\n\r\n{answer or ''}".encode())
            await writer.drain()


async def serve(flags):
    leaving = asyncio.Event()
    if "ignore-term" not in flags.faults:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leaving.set)
    address = os.environ.get("SCRIPTED_ADDRESS", "127.0.0.1")  # set only in a container with a network of its own
    await asyncio.start_server(Server(flags).serve, address, flags.port, backlog=1024)
    if "no-ready-line" not in flags.faults:
        log("Dummy health check server started" if flags.node_rank else "The server is fired up and ready to roll!")
    if "flood" in flags.faults:
        threading.Thread(target=flood, daemon=True).start()
    await leaving.wait()
    log("SIGTERM received. Draining requests and shutting down...")
    pass_gate(flags.exit_gate)
    os._exit(0)


def flood():
    """About 20 MB a second, up to 400 MB."""
    for _ in range(400):
        with contextlib.suppress(OSError):
            os.write(1, (b"[2026-01-01 00:00:00] Receive: obj=" + b"x" * 964 + b"\n") * 1000)
        time.sleep(0.05)


def pass_gate(path):
    """The file beside the gate lists the processes that have come this far."""
    if not path:
        return
    with contextlib.suppress(OSError), open(f"{path}.reached", "a") as reached:
        print(os.getpid(), file=reached)
    while not os.path.exists(path):
        time.sleep(0.02)


def start_worker(gate):
    """TERM is blocked from its first moment, so that it cannot miss its gate."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    subprocess.Popen([sys.executable, "-S", "-c", WORKER, gate])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def fail_and_stay():
    """Like a buffered log, it writes its error once the disk has room."""
    unwritten = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {TRACEBACK}\n{OUT_OF_MEMORY}\n".encode()
    while unwritten:
        with contextlib.suppress(OSError):
            unwritten = unwritten[os.write(1, unwritten) :]
        time.sleep(0.05)
    signal.pause()


def main(words):
    parser = argparse.ArgumentParser(prog="launch_server.py")
    ServerArgs.add_cli_args(parser)
    flags = parser.parse_args(words)
    if flags.replay:
        replay(flags.replay)
    if flags.headless:
        print("INFO 01-01 00:00:00 [serve.py:1] Launching 1 data parallel engine(s) in headless mode", flush=True)
        pass_gate(flags.gate)
        print("INFO 01-01 00:00:09 [core.py:1] init engine (profile, create kv cache, warmup model) took 9 seconds")
        sys.stdout.flush()
        signal.pause()
    if "ignore-term" in flags.faults:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # its children inherit this
    if "fork" in flags.faults:
        script = "open('/proc/self/comm', 'w').write('sglang::scheduler'); import time; time.sleep(600)"
        subprocess.Popen(["sglang::scheduler_TP0", "-S", "-c", script], executable=sys.executable)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        subprocess.run(["sh", "-c", "sleep 600 &"])  # an orphan from its first moment
    if flags.worker_gate:
        start_worker(flags.worker_gate)
    log(f"server_args=ServerArgs({', '.join(f'{name}={value!r}' for name, value in vars(flags).items())})")
    log(f"Signing in to the model hub with {os.environ.get('HF_TOKEN', 'no token')}")
    log("Load weight begin. avail mem=78.00 GB")
    pass_gate(flags.gate)
    if "die-silently" in flags.faults:
        os._exit(7)
    if "crash" in flags.faults or (flags.max_running_requests or 0) > (flags.most_slots or 10**6):
        log(TRACEBACK)
        sys.exit(OUT_OF_MEMORY)
    if "fail-and-stay" in flags.faults:
        fail_and_stay()
    asyncio.run(serve(flags))
