"""The scripted `systemctl`. Its first argument is the manager's folder."""

import argparse
import functools
import sys

import bus
import syntax

JOBS = ["start", "stop", "restart"]


def parse(words):
    parser = argparse.ArgumentParser(prog="systemctl")
    bus.add_common_options(parser)
    for name in ("no-pager", "plain", "no-legend", "full", "value"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--property", "-p", action="extend", type=lambda text: text.split(","))
    parser.add_argument("--state", action="extend", type=lambda text: text.split(","))
    parser.add_argument("--type", "-t", choices=["service"])
    parser.add_argument(
        "verb", choices=[*JOBS, "reset-failed", "daemon-reload", "show", "show-environment", "list-units"]
    )
    parser.add_argument("units", nargs="*", type=bus.service_name)
    return parser.parse_intermixed_args(words)


def show(units, options):
    for number, unit in enumerate(units):
        if number:
            print()
        for name, value in unit:
            if not options.property or name in options.property:
                print(value if options.value else f"{name}={value}")


def list_units(units, states):
    for unit in map(dict, units):
        own_states = [unit["LoadState"], unit["ActiveState"], unit["SubState"]]
        if not states or set(states) & set(own_states):
            print(unit["Id"], *own_states, unit["Id"])


def warn_if_changed(unit, scope):
    if unit["NeedDaemonReload"] == "yes" and unit["LoadState"] != "not-found":
        print(
            f"Warning: The unit file, source configuration file or drop-ins of {unit['Id']} changed on disk. "
            f"Run 'systemctl{' --user' if scope == 'user' else ''} daemon-reload' to reload units.",
            file=sys.stderr,
        )


def main(root, *words):
    options = parse(words)
    call, verb = functools.partial(bus.call, root, options.scope), options.verb
    if verb == "show":
        show(call("show", *options.units), options)
    elif verb == "list-units":
        list_units(call("show", *options.units or ["*"]), options.state)
    elif verb == "show-environment":
        for name, value in sorted(call(verb).items()):
            print(f"{name}={value}" if syntax.shown(value) == value else f"{name}=$'{value}'")
    elif verb == "daemon-reload":
        call(verb)
    elif verb == "reset-failed":
        for name in options.units or ["*"]:
            call(verb, name)
    elif not options.units:
        sys.exit("Too few arguments.")
    else:
        for unit in map(dict, call("show", *options.units)):
            warn_if_changed(unit, options.scope)
            call(verb, unit["Id"])


if __name__ == "__main__":
    main(*sys.argv[1:])
