"""Runs a profile's on_alert on the node, with the event as JSON on its stdin."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time

from servedeck.backends.agent.background import kill_group
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.alerts import Alerting, ServerEvent
from servedeck.backends.protocol.codec import encode

LONGEST_S = 60


def alerting_of(records: Records, run: int) -> Alerting:
    """A run's alert settings.

    The command is dropped if another user owns the file: in a team's folder others can replace it, and must not get
    their command run as this user.
    """
    alerting = records.read(run, parts.ALERTING) or Alerting()
    with contextlib.suppress(OSError):  # on a full disk it is only in memory, where we put it
        if os.stat(records.part_path(run, parts.ALERTING)).st_uid != os.getuid():
            return Alerting(alerting.limits)
    return alerting


def _document(event: ServerEvent) -> bytes:
    """The event as JSON. `text` sums it up in one sentence, under the key that chat services display."""
    node = socket.gethostname()
    server = f"{event.profile or 'The server'} on {node}:{event.port}"
    when = time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(event.time))
    text = f"{server}, {event.kind.replace('_', ' ')} at {when}: {event.message}"
    return json.dumps({**encode(event), "node": node, "text": text}).encode() + b"\n"


def run(command: list[str], event: ServerEvent) -> str | None:
    """Returns what went wrong. Its output is dropped, since it may repeat a key."""
    name = os.path.basename(command[0])
    home = os.path.expanduser("~")
    try:
        process = subprocess.Popen(
            [os.path.expanduser(command[0]), *command[1:]],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=home if os.path.isdir(home) else "/",
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return f"on_alert ({name}) did not start: {getattr(error, 'strerror', None) or error}."
    try:
        process.communicate(_document(event), timeout=LONGEST_S)
    except subprocess.TimeoutExpired:
        kill_group(process)
        return f"on_alert ({name}) was ended after {LONGEST_S} s."
    return f"on_alert ({name}) exited with status {process.returncode}." if process.returncode else None
