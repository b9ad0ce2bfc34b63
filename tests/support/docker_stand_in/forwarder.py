"""Plays docker-proxy for one container: it accepts on the host at once, and connects inside the container's network.

Arguments: the engine's folder, the container, its last StartedAt, the process that is starting it, the address to
connect to, and FD:PORT for each listening socket.
"""

import contextlib
import ctypes
import os
import select
import socket
import sys
import threading
import time

import engine

CLONE_NEWNET = 0x40000000
RESTART_SECONDS = 5


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Forwarder:
    def __init__(self, root, container, address):
        self.root, self.container, self.address, self.pid = root, container, address, 0

    def accept(self, listener, port):
        while True:
            threading.Thread(target=self.relay, args=[listener.accept()[0], port], daemon=True).start()

    def relay(self, outer, port):
        """Only this thread enters the container's network."""
        with outer, contextlib.suppress(OSError), open(f"/proc/{self.pid}/ns/net") as network:
            if ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET):
                return
            with socket.create_connection((self.address, port)) as inner:
                for end in (outer, inner):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=copy, args=[outer, inner], daemon=True).start()
                copy(inner, outer)

    def next_start(self, last_start, may_come):
        """The container once it has started again, or None."""
        while True:
            is_last_look, found = not may_come(), engine.inspect(self.root, self.container)
            if found and found["State"]["StartedAt"] != last_start:
                return found
            if is_last_look or not found:
                return None
            time.sleep(0.05)

    def follow(self, found):
        """Returns when the container has ended, and its restart policy has not brought it back."""
        while found:
            self.pid = found["State"]["Pid"]
            with contextlib.suppress(OSError), open(os.pidfd_open(self.pid)) as process:
                select.select([process], [], [])
            if found["HostConfig"]["RestartPolicy"]["Name"] in ("", "no"):
                return
            deadline = time.monotonic() + RESTART_SECONDS
            found = self.next_start(found["State"]["StartedAt"], lambda end=deadline: time.monotonic() < end)


def main(root, container, last_start, starter, address, *listeners):
    forwarder = Forwarder(root, container, address)
    found = forwarder.next_start(last_start, lambda: os.getppid() == int(starter))
    if not found:
        return
    forwarder.pid = found["State"]["Pid"]
    for descriptor, port in (map(int, listener.split(":")) for listener in listeners):
        threading.Thread(target=forwarder.accept, args=[socket.socket(fileno=descriptor), port], daemon=True).start()
    forwarder.follow(found)


if __name__ == "__main__":
    main(*sys.argv[1:])
