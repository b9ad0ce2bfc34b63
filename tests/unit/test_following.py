"""Where a follower begins in a long log that holds several launches."""

import contextlib

from servedeck.backends.agent.logs.following import Follower
from servedeck.backends.engines.registry import ENGINES

REQUESTS = "[2026-01-01 00:00:00] Prefill batch, #new-seq: 1\n" * 20_000


def launch(port):
    return f"server_args=ServerArgs(port={port})\nThe server is fired up and ready to roll!\n{REQUESTS}"


def first_line_followed(path):
    with contextlib.closing(Follower(str(path), ENGINES["sglang"].traits)) as follower:
        return next(piece.text for piece in follower.read() if piece.text).partition("\n")[0]


def test_each_follower_begins_at_the_last_launch_however_the_file_has_changed(tmp_path):
    log = tmp_path / "log"
    for text, port in [
        (launch(1) + launch(2), 2),
        (launch(1) + launch(2) + REQUESTS, 2),
        (launch(1) + launch(2) + REQUESTS + launch(3), 3),
        (REQUESTS + launch(40000) + REQUESTS * 4, 40000),
        (launch(5), 5),
    ]:
        log.write_text(text)
        assert first_line_followed(log) == f"server_args=ServerArgs(port={port})"
