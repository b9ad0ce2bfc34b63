"""How the scripted clients reach the manager."""

import json
import os
import socket
import sys

READ_ONLY = ("show", "show-environment")


def service_name(name):
    return name if name.endswith((".service", "*")) else f"{name}.service"


def call(root, scope, verb, *arguments):
    """A refusal ends this program."""
    if scope == "user" and not os.environ.get("XDG_RUNTIME_DIR"):
        sys.exit("Failed to connect to bus: No medium found")
    if scope == "system" and verb not in READ_ONLY and not os.environ.get("AS_ADMINISTRATOR"):
        what = {"daemon-reload": "reload daemon", "run": "start transient service unit"}.get(verb)
        sys.exit(f"Failed to {what or f'{verb} {arguments[0]}'}: Interactive authentication required.")
    os.chdir(root)  # the whole path may be too long for a socket
    with socket.socket(socket.AF_UNIX) as bus:
        if error := bus.connect_ex("bus"):
            sys.exit(f"Failed to connect to bus: {os.strerror(error)}")
        bus.sendall(json.dumps([scope, verb, arguments]).encode() + b"\n")
        reply = json.loads(bus.makefile().readline())
    if "refusal" in reply:
        message, status = reply["refusal"]
        print(message, file=sys.stderr)
        sys.exit(status)
    return reply["value"]


def add_common_options(parser):
    parser.add_argument("--user", dest="scope", action="store_const", const="user", default="system")
    parser.add_argument("--system", dest="scope", action="store_const", const="system")
    parser.add_argument("--no-ask-password", action="store_true")
    parser.add_argument("--quiet", "-q", action="store_true")
