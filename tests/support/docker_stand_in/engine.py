"""Asks the engine about a container, more cheaply than its client can."""

import http.client
import json
import socket
import urllib.parse


def inspect(root, name):
    """None if there is no such container."""
    connection = http.client.HTTPConnection("engine")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(f"{root}/docker.sock")
        connection.request("GET", f"/containers/{urllib.parse.quote(name, safe='')}/json")
        answer = connection.getresponse()
        return json.load(answer) if answer.status == 200 else None
