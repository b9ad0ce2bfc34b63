"""The scripted `journalctl`. Its first argument is the manager's folder."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

import bus

LONGEST_WITHOUT_ALL = 4096


def microseconds(text):
    return round((time.time() if text == "now" else float(text.removeprefix("@"))) * 1e6)


def parse(words):
    parser = argparse.ArgumentParser(prog="journalctl")
    for scope in ("user", "system"):
        parser.add_argument(f"--{scope}", dest="scope", action="store_const", const=scope)
    for names in (["--all", "-a"], ["--follow", "-f"], ["--quiet", "-q"], ["--no-pager"]):
        parser.add_argument(*names, action="store_true")
    parser.add_argument("--output", "-o", choices=["json", "cat"], required=True)
    parser.add_argument("--output-fields", type=lambda text: text.split(","))
    parser.add_argument("--lines", "-n")
    parser.add_argument("--since", "-S", type=microseconds, default=0)
    parser.add_argument("--unit", "-u", type=bus.service_name)
    parser.add_argument("matches", nargs="*", type=lambda text: text.split("=", 1))
    return parser.parse_intermixed_args(words)


def is_wanted(entry, options):
    """Without --user, --unit means a system unit, but a field matches in both journals."""
    scope = options.scope or ("system" if options.unit else entry["scope"])
    allowed = {name: [value for other, value in options.matches if other == name] for name, _ in options.matches}
    return (
        entry["scope"] == scope
        and options.unit in (None, entry["unit"])
        and int(entry["__REALTIME_TIMESTAMP"]) >= options.since
        and all(entry.get(name) in values for name, values in allowed.items())
    )


def shown(entry, options):
    message = entry["MESSAGE"]
    if options.output == "cat":
        return message.encode() if isinstance(message, str) else bytes(message)
    moment = entry["__REALTIME_TIMESTAMP"]
    fields = {
        name: value for name, value in entry.items() if name.isupper() and name in (options.output_fields or entry)
    }
    if "MESSAGE" in fields and not options.all and len(message) >= LONGEST_WITHOUT_ALL:
        fields["MESSAGE"] = None
    always = {"__CURSOR": f"t={int(moment):x}", "__REALTIME_TIMESTAMP": moment, "_BOOT_ID": "0" * 32}
    return json.dumps({**always, **fields}, ensure_ascii=False, separators=(",", ":")).encode()


def new_entries(file, options):
    entries = []
    while (line := file.readline()).endswith(b"\n"):
        entries.append(json.loads(line))
    file.seek(-len(line), 1)
    return [entry for entry in entries if is_wanted(entry, options)]


def main(root, *words):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    options = parse(words)
    count = options.lines or ("10" if options.follow and not options.since else "all")
    with Path(root, "journal").open("rb") as file:
        entries = new_entries(file, options)
        if count != "all":
            entries = entries[max(0, len(entries) - int(count)) :]
        while True:
            sys.stdout.buffer.writelines(shown(entry, options) + b"\n" for entry in entries)
            sys.stdout.buffer.flush()
            if not options.follow:
                return
            time.sleep(0.05)
            entries = new_entries(file, options)


if __name__ == "__main__":
    main(*sys.argv[1:])
