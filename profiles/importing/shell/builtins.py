"""The commands that change the shell itself, and those whose output follows from their words."""

import posixpath
import re
import shlex

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.shell.scanner import unescaped
from servedeck.profiles.importing.shell.variables import ARGUMENTS, EXPORT_ALL, FOLDER, VIRTUALENV, Variable, Variables

MOST_ITERATIONS = 64
_FOLDER_STACK = "pushd's folders"


def apply_builtin(argv: list[str], variables: Variables, line: int) -> bool:
    """Applies a command that changes the shell itself, such as `cd`. Returns False for any other command."""
    operands = [word for word in argv[1:] if not word.startswith("-")]
    match argv:
        case ["cd" | "pushd" as name, *rest]:
            if name == "pushd":
                variables.set(_FOLDER_STACK, variables.text(FOLDER), *(variables.peek(_FOLDER_STACK).values or ())[:20])
            default = unknowns.other("$OLDPWD", line) if rest == ["-"] else unknowns.variable("~", line)
            _change_folder(operands[0] if operands else default, variables)
        case ["popd", *_]:
            folder, *others = variables.read(_FOLDER_STACK).values or ("",)
            variables.set(_FOLDER_STACK, *others)
            variables.set(FOLDER, folder)
            variables.put("PWD", Variable((folder,) if unknowns.is_absolute(folder) else None))
        case ["set", *options]:
            _apply_set(options, variables)
        case ["shift", *rest]:
            if arguments := variables.read(ARGUMENTS).values:
                count = int(rest[0]) if rest and re.fullmatch("[0-9]{1,3}", rest[0]) else 1
                variables.set(ARGUMENTS, *arguments[count:])
        case ["source" | ".", script] if script.endswith("bin/activate"):
            variables.set(VIRTUALENV, unknowns.joined_path(variables.text(FOLDER), script.removesuffix("bin/activate")))
        case ["deactivate"]:
            variables.set(VIRTUALENV, "")
        case [":" | "true" | "trap" | "shopt", *_]:
            pass
        case _:
            return False
    return True


def _change_folder(path: str, variables: Variables) -> None:
    is_absolute = unknowns.is_absolute(path)
    variables.set(FOLDER, unknowns.joined_path("" if is_absolute else variables.text(FOLDER), path))
    if is_absolute or variables.peek("PWD").values:
        variables.set("PWD", unknowns.joined_path("" if is_absolute else variables.text("PWD"), path))


def _apply_set(options: list[str], variables: Variables) -> None:
    for position, (before, option) in enumerate(zip(["", *options], options, strict=False)):
        if option == "allexport" or re.fullmatch(r"[-+][a-zA-Z]*a[a-zA-Z]*", option):
            sign = before if option == "allexport" else option
            variables.put(EXPORT_ALL, Variable(("on",) if sign.startswith("-") else None))
        elif option == "--" or not (option.startswith(("-", "+")) or before.endswith("o")):
            first_argument = position + 1 if option == "--" else position
            variables.set(ARGUMENTS, *options[first_argument:])
            return


def read_into(argv: list[str], stdin: str | None, separator: str, variables: Variables, line: int) -> None:
    """Applies `read` or `mapfile`. Their input is known only from a here-string or a here-document."""
    names = [word for word in argv[1:] if word.isidentifier()]
    options = "".join(word for word in argv[1:] if word.startswith("-"))
    if stdin is None or argv[0] != "read" or len(names) != 1:
        for name in names:
            variables.set(name, unknowns.other(f"${name}", line))
    elif "a" in options:
        variables.set(names[0], *(stdin.split(separator) if separator.strip() else stdin.split()))
    else:
        variables.set(names[0], (stdin if "d" in options else stdin.partition("\n")[0]).strip())


def output_of(argv: list[str], stdin: str | None, variables: Variables, line: int) -> str:
    """What a command prints. If that is unknown, the mark names only the program, since its arguments may be secret."""
    operands = [word for word in argv[1:] if not word.startswith("-")]
    match [posixpath.basename(argv[0]), *operands]:
        case ["echo", *_]:
            words = argv[2:] if argv[1:2] in (["-n"], ["-e"]) else argv[1:]
            ending = "" if argv[1:2] == ["-n"] else "\n"
            return " ".join(words) + ending
        case ["printf", *_] if argv[1:] and (printed := _printf_output(argv[1], argv[2:])) is not None:
            return printed
        case ["cat"] if stdin is not None:
            return stdin
        case ["cat", path] if not unknowns.within(unknowns.with_tilde(path)):
            return unknowns.Unknown("file", unknowns.shown(path), line).mark
        case ["printenv", name] if variables.peek(name).values is None:
            return unknowns.variable(name, line)
        case ["pwd"] if variables.peek("PWD").values:
            return variables.text("PWD")
        case ["dirname", path] if not unknowns.MARK.search(posixpath.basename(path)):
            return posixpath.dirname(path.rstrip("/")) or "."
        case ["basename", path, *suffix] if not unknowns.MARK.search(posixpath.basename(path.rstrip("/"))):
            return posixpath.basename(path.rstrip("/")).removesuffix("".join(suffix))
        case ["realpath" | "readlink", path] if unknowns.is_absolute(path):
            return unknowns.joined_path("", path)
        case ["which" | "command", program]:
            return program
        case ["seq", *bounds] if (numbers := number_range(bounds)) is not None:
            return "\n".join(numbers)
    return unknowns.other(f"$({unknowns.shown(argv[0])[:40]}{' ...' if argv[1:] else ''})", line)


def number_range(bounds: list[str]) -> list[str] | None:
    """The numbers that `seq` prints for one or two bounds. None for other arguments, or too many numbers."""
    if len(bounds) not in (1, 2) or not all(re.fullmatch("[0-9]{1,9}", bound) for bound in bounds):
        return None
    numbers = range(int(bounds[0]) if bounds[1:] else 1, int(bounds[-1]) + 1)
    return list(map(str, numbers)) if len(numbers) <= MOST_ITERATIONS else None


def _printf_output(template: str, values: list[str]) -> str | None:
    pieces = re.split("(%.)", template)
    fields = pieces[1::2]
    if not set(fields) <= {"%s", "%d", "%q"} or len(template) * len(values) > 1 << 16:
        return None
    pieces[::2] = map(unescaped, pieces[::2])
    printed = []
    # printf repeats its template until the values are used up.
    starts = range(0, len(values), len(fields)) if fields and values else [0]
    for start in starts:
        given = [*values[start : start + len(fields)], *[""] * len(fields)]
        pieces[1::2] = [shlex.quote(v) if field == "%q" else v for field, v in zip(fields, given, strict=False)]
        printed += pieces
    return "".join(printed)
