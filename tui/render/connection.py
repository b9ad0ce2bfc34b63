"""How to connect to a server, and how fast it answered."""

from servedeck.backends.nodes.spec import KEY_VARIABLE
from servedeck.backends.protocol.operations.serving import ModelAnswer
from servedeck.backends.serving.using import Connection
from servedeck.profiles.values import counted
from servedeck.tui.render.text import Line, dim, figure, line
from servedeck.tui.render.traffic import milliseconds


def connection_lines(connection: Connection) -> list[Line]:
    others = f"  (also {', '.join(connection.api.models[1:])})" if connection.api.models[1:] else ""
    key = f"needed; the curl line takes it from ${KEY_VARIABLE}" if connection.api.needs_key else "none needed"
    return [
        line(dim(" base URL  "), (connection.base_url, "strong")),
        line(dim(" model     "), (connection.model, "strong"), dim(others)),
        line(dim(" key       "), key),
    ]


def answer_figures(answer: ModelAnswer) -> str:
    facts = [f"first token {milliseconds(answer.ttft_ms)}"]
    if answer.decode_tok_s is not None:
        facts.append(figure(answer.decode_tok_s, " tok/s"))
    if answer.output_tokens is not None:
        facts.append(counted(answer.output_tokens, "token"))
    if answer.finish_reason == "length":
        facts.append("cut off at the token limit")
    return " · ".join(facts)
