"""The processes of a simulated server, which the real agent finds, starts and stops like any other."""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from urllib.parse import urlsplit

from servedeck.backends.demo import sglang_launch, vllm_launch
from servedeck.backends.demo.simulated_api import CACHE_HEADER, FASTEST_PACE, Api, read_request
from servedeck.backends.demo.simulated_launch import Launch
from servedeck.backends.demo.simulated_nvml import HARDWARE_FILE, NODE_FOLDER, Claim, this_node

PACE = float(os.environ.get("SERVEDECK_DEMO_PACE", 1))


def log(text: str) -> None:
    os.write(1, text.encode())


def demo_is_open() -> bool:
    return (NODE_FOLDER / HARDWARE_FILE).exists() and os.path.exists(f"/proc/{os.environ['SERVEDECK_DEMO_OWNER']}")


class Ranks:
    """A small process for each rank, named as the engine names it. Each ends when its parent does."""

    def __init__(self, title: str, count: int) -> None:
        self.processes = [
            subprocess.Popen([f"{title}_TP{rank}", "-c", "read line"], executable="/bin/sh", stdin=subprocess.PIPE)
            for rank in range(count)
        ]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self.gpus = [int(gpu) for gpu in visible if gpu.isdigit()] or list(range(count))
        self.gib = 0.0
        self.load = 0.0

    def claim(self, gib: float, load: float) -> None:
        if gib == self.gib and load == self.load:
            return
        self.gib = gib
        self.load = load
        for gpu, process in zip(self.gpus, self.processes, strict=False):
            scratch = NODE_FOLDER / f".{process.pid}"
            scratch.write_text(json.dumps(asdict(Claim(process.pid, round(gib * 1024), load))))
            scratch.replace(NODE_FOLDER / f"claim-{gpu}-{os.getpid()}.json")


async def _launch_and_serve(launch: Launch) -> int:
    """Returns the exit status."""
    hurry = NODE_FOLDER / "hurry"  # for the demo's servers that are already up when it opens
    pace = 0 if hurry.exists() else PACE
    hurry.unlink(missing_ok=True)
    ranks = None
    for step in launch.steps():
        await asyncio.sleep(step.seconds * pace)
        if not demo_is_open():
            return 0
        log(step.text)
        if step.held_gib is not None:
            if ranks is None:
                ranks = Ranks(launch.rank_title, launch.ranks * launch.replicas)
            ranks.claim(step.held_gib, 0.6 if "Capturing" in step.text else 0.12)
    if launch.failed or ranks is None:
        return 1
    await _serve(launch, ranks)
    return 0


async def _serve(launch: Launch, ranks: Ranks) -> None:
    api = Api(launch, log, this_node().users, max(PACE, FASTEST_PACE))
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    await asyncio.start_server(api.serve, "127.0.0.1", launch.flags["port"], backlog=1024)
    decoding = asyncio.create_task(api.decode())
    while demo_is_open() and not terminated.is_set():
        ranks.claim(ranks.gib, 0.93 if api.counters.running else 0)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(terminated.wait(), 1)
    log(launch.line(launch.shutdown_text))
    while api.generations and demo_is_open():
        await asyncio.sleep(0.1)
    decoding.cancel()
    log(launch.line(f"INFO:     Finished server process [{os.getpid()}]"))


def _run(kind: type[Launch], flags: argparse.Namespace, is_upgraded: bool = False) -> None:
    launch = kind(vars(flags), dict(os.environ), this_node().gpu_mib / 1024, is_upgraded=is_upgraded)
    try:
        sys.exit(asyncio.run(_launch_and_serve(launch)))
    finally:
        for claim in NODE_FOLDER.glob(f"claim-*-{os.getpid()}.json"):
            claim.unlink()


def sglang(is_upgraded: bool = False) -> None:
    _run(sglang_launch.SGLangLaunch, sglang_launch.parse_flags(sys.argv[1:]), is_upgraded)


def vllm() -> None:
    _run(vllm_launch.VllmLaunch, vllm_launch.parse_flags(sys.argv[2:]))


async def _has_hierarchical_cache(port: int | None) -> bool:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(b"GET /server_info HTTP/1.1\r\n\r\n")
        return b'"enable_hierarchical_cache": true' in await reader.read()


async def _route(port: int, prefill_port: int | None, decode_port: int | None) -> None:
    extra_header = ""
    if await _has_hierarchical_cache(prefill_port):
        extra_header = f"{CACHE_HEADER}: 1\r\n"

    async def forward(client_reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with contextlib.closing(client), contextlib.suppress(OSError, EOFError):
            request = await read_request(client_reader)
            head = f"{request.first_line}\r\n{extra_header}Content-Length: {len(request.body)}\r\n\r\n"
            answer, server = await asyncio.open_connection("127.0.0.1", decode_port)
            with contextlib.closing(server):
                server.write(head.encode() + request.body)
                while data := await answer.read(65536):
                    client.write(data)
                    await client.drain()

    await asyncio.start_server(forward, "127.0.0.1", port, backlog=1024)
    log(f"Simulated router listening on port {port}\n")
    while demo_is_open():
        await asyncio.sleep(1)


class RouterArgs:
    """The simulated router's flags, in a class with the same name as the real router's."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        for name in ("--port", "--prefill", "--decode", "--host", "--prometheus-host", "--policy", "--api-key"):
            parser.add_argument(name, nargs="+")
        parser.add_argument("--pd-disaggregation", action="store_true")


def router() -> None:
    parser = argparse.ArgumentParser(prog="launch_router.py")
    RouterArgs.add_cli_args(parser)
    flags, _ = parser.parse_known_args()
    asyncio.run(_route(int(flags.port[0]), urlsplit(flags.prefill[0]).port, urlsplit(flags.decode[0]).port))
