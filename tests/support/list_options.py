"""Prints the options of a click program as JSON, knowing none of its modules: `python list_options.py PROGRAM`."""

import json
import runpy
import sys

import click


def describe(parameter):
    info = parameter.to_info_dict()
    limits = {key: info["type"][key] for key in ("choices", "min", "max") if info["type"].get(key) is not None}
    takes = "nothing" if info.get("is_flag") else info["type"]["name"]
    entry = {"takes": takes, **limits}
    if info["nargs"] != 1:
        entry["values"] = info["nargs"]
    if info["default"] is not None and info["default"] is not False:
        entry["default"] = info["default"]
    return entry | {key: info[key] for key in ("required", "multiple", "hidden", "envvar") if info.get(key)}


def parameters(command, context):
    found = command.get_params(context)
    arguments = [parameter for parameter in found if isinstance(parameter, click.Argument)]
    entries = {f"argument {number}": describe(argument) for number, argument in enumerate(arguments, 1)}
    for entry, argument in zip(entries.values(), arguments, strict=True):
        entry["name"] = argument.human_readable_name
    for option in found:
        if isinstance(option, click.Option):
            names = sorted(option.opts) + sorted(option.secondary_opts)
            entries[" ".join(names)] = describe(option)
    return entries


def walk(command, name, parent=None):
    context = click.Context(command, parent, name, **command.context_settings)
    commands = {context.command_path: parameters(command, context)}
    if isinstance(command, click.Group):
        for child in sorted(command.list_commands(context)):
            commands |= walk(command.get_command(context, child), child, context)
    return commands


def print_options(command, *arguments, **options):
    print(json.dumps(walk(command, "servedeck")))


if __name__ == "__main__":
    click.Command.main = print_options
    runpy.run_path(sys.argv[1], run_name="__main__")
