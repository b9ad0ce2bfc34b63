"""The scripted `systemd-run`. Its first argument is the manager's folder."""

import argparse
import os
import shutil
import sys

import bus


def variable(text):
    """A name alone takes the caller's value."""
    return text.split("=", 1) if "=" in text else (text, os.environ.get(text, ""))


def main(root, *words):
    parser = argparse.ArgumentParser(prog="systemd-run")
    bus.add_common_options(parser)
    parser.add_argument("--unit", "-u", type=bus.service_name, default=f"run-u{os.getpid()}")
    parser.add_argument("--collect", "-G", action="store_true")
    parser.add_argument("--setenv", "-E", action="append", type=variable, default=[])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(words)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        sys.exit("Command line to execute required.")
    if not (program := shutil.which(command[0])):
        sys.exit(f"Failed to find executable {command[0]}: No such file or directory")
    argv = [os.path.abspath(program), *command[1:]]
    bus.call(root, options.scope, "run", options.unit, argv, dict(options.setenv), options.collect)
    if not options.quiet:
        print(f"Running as unit: {options.unit}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
