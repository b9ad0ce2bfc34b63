"""A link that can die while the agent lives: `relay.py DOWN_FILE COMMAND...`.

STOP freezes it. USR1 cuts it, which only the console notices. While DOWN_FILE exists, it makes no connection.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

is_cut = threading.Event()


def cut(*_):
    is_cut.set()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def copy(source, sink):
    with contextlib.suppress(OSError):
        while (data := os.read(source, 65536)) and not is_cut.is_set():
            while data:
                data = data[os.write(sink, data) :]


def pass_requests(agent):
    copy(0, agent.stdin.fileno())
    if not is_cut.is_set():
        agent.stdin.close()


def main(down_file, *command):
    if os.path.exists(down_file):
        sys.exit("the link is down")
    signal.signal(signal.SIGUSR1, cut)
    pipe = subprocess.PIPE
    agent = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
    threading.Thread(target=pass_requests, args=[agent], daemon=True).start()
    copy(agent.stdout.fileno(), 1)
    agent.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
