"""`connect` and `ask`."""

import asyncio
import contextlib
import signal
import sys
from pathlib import Path

import click

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations import choosing
from servedeck.backends.operations.choosing import Selection
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.operations.serving import AnswerPiece
from servedeck.backends.serving.forwarding import forwarded
from servedeck.backends.serving.using import Connection, Question, ask_model, connection_to, read_tools, server_to_use
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import read_text
from servedeck.profiles.text import visible
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.cli.printing import SayIfNew, emit, emit_json, say
from servedeck.tui.cli.running import cancel_on, with_fleet
from servedeck.tui.cli.shared_options import json_option, node_argument, port_option, profile_option
from servedeck.tui.render.connection import answer_figures, connection_lines
from servedeck.tui.render.text import Line, line
from servedeck.tui.render.traffic import state_word

ANY_PORT = "any"


async def _chosen(fleet: Fleet, selection: Selection) -> Server:
    server = await server_to_use(fleet, await choosing.server_once_known(fleet, selection))
    if server.is_in_trouble:
        say(f"note: {server.trouble}")
    return server


def _connection_lines(server: Server, connection: Connection) -> list[Line]:
    return [line(f" {server.label}  ", state_word(server)), *connection_lines(connection), [], line(connection.curl)]


def _local_port(forward: str) -> int | None:
    if forward == ANY_PORT:
        return None
    if not (forward.isascii() and forward.isdigit() and 0 < int(forward) < 65536):
        raise InputError(f"--forward takes a port of this machine, not {forward}.", "Name the node before --forward.")
    return int(forward)


@click.command(short_help="Give a server's URL, model name and a curl line.")
@node_argument
@port_option
@profile_option
@click.option(
    "--forward",
    is_flag=False,
    flag_value=ANY_PORT,
    metavar="[LOCAL_PORT]",
    help="Forward the server's port to 127.0.0.1 until interrupted.",
)
@json_option
@with_fleet
async def connect(
    fleet: Fleet, node: str | None, port: int | None, profile: str | None, forward: str | None, as_json: bool
) -> None:
    """Give a server's base URL, the name of its model, and a curl line to try it with.

    \b
      servedeck connect box1
      servedeck connect box1 --forward 8000
    """
    local_port = None if forward is None else _local_port(forward)
    server = await _chosen(fleet, Selection(node, port, profile))
    connection = await connection_to(fleet, server)
    if forward is None:
        emit(as_json, connection.document(), lambda width: _connection_lines(server, connection))
        if connection.only_on_node:
            say(f"note: This address works only on {connection.only_on_node}. Add --forward to reach it from here.")
        return
    cancel_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    async with forwarded(fleet.node(server.node), server, local_port, SayIfNew()) as listening_on:
        local = connection.through(listening_on)
        emit(as_json, local.document(), lambda width: _connection_lines(server, local))
        say(f"Forwarding 127.0.0.1:{listening_on} to {server.node}:{server.port}. Ctrl-C ends that.")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


class _AnswerPrinter:
    """The answer goes to stdout, and its reasoning to stderr, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._part = ""
        self._is_line_open = False

    def _begin(self, part: str, title: str) -> None:
        if part != self._part:
            self.end_line()
            if title:
                say(title)
            self._part = part

    def _write(self, text: str) -> None:
        is_reasoning = self._part == "reasoning"
        shown = visible(text.replace("\r", ""))
        click.echo(click.style(shown, dim=True) if is_reasoning else shown, nl=False, err=is_reasoning)
        self._is_line_open = not text.endswith("\n")

    def end_line(self) -> None:
        if self._is_line_open:
            click.echo(err=self._part == "reasoning")
        self._is_line_open = False

    def __call__(self, piece: AnswerPiece) -> None:
        if piece.reasoning:
            self._begin("reasoning", "Reasoning:")
            self._write(piece.reasoning)
        if piece.text:
            self._begin("text", "Answer:" if self._part else "")
            self._write(piece.text)


def _node_and_prompt(words: tuple[str, ...]) -> tuple[str | None, str]:
    if len(words) > 2:
        raise click.UsageError("Put the prompt in quotes, so that it is one word.")
    prompt = words[-1]
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if not prompt.strip():
        raise InputError("The prompt is empty.")
    return (words[0] if len(words) == 2 else None), prompt


@click.command(short_help="Stream one answer from a server.")
@click.argument("words", nargs=-1, required=True, metavar="[NODE] PROMPT")
@port_option
@profile_option
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--temperature", type=FiniteRange(0), help="By default the server's own.")
@click.option("--max-tokens", type=click.IntRange(1), help="By default the server's own limit.")
@click.option("--tools", type=click.Path(dir_okay=False, path_type=Path), help="A JSON list of tools to offer.")
@json_option
@with_fleet
async def ask(
    fleet: Fleet,
    words: tuple[str, ...],
    port: int | None,
    profile: str | None,
    system: str | None,
    temperature: float | None,
    max_tokens: int | None,
    tools: Path | None,
    as_json: bool,
) -> int:
    """Stream one answer, with its reasoning and tool calls apart, and then its timing. PROMPT `-` is read from stdin.

    \b
      servedeck ask box1 "What is the capital of France?"
      servedeck ask --profile big - < prompt.txt
    """
    node, prompt = _node_and_prompt(words)
    offered = read_tools(read_text(tools), str(tools)) if tools else []
    server = await _chosen(fleet, Selection(node, port, profile))
    printer = _AnswerPrinter()
    question = Question(prompt, system, temperature, max_tokens, offered)
    try:
        answer = await ask_model(fleet, server, question, (lambda piece: None) if as_json else printer)
    finally:
        printer.end_line()
    if as_json:
        emit_json(encode(answer))
    else:
        for call in answer.tool_calls:
            click.echo(visible(f"Tool call: {call.name}({call.arguments})"))
        if answer.ttft_ms is not None:
            say(answer_figures(answer))
    if answer.error:
        say(f"servedeck: {server.label} did not finish its answer: {answer.error}")
    return 0 if answer.error is None else 1
