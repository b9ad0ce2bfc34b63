"""The quoting, escapes and variables of systemd's files."""

import os
import re

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "s": " "}
ESCAPE = re.compile(r"""\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[abfnrtvs\\"'])""")
PIECE = r"""(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|((?:\\.|[^ \t\n"'\\])+))"""
# In an environment file, quotes count only at the start of a value or straight after other quotes.
QUOTED = r"""(?:'([^']*)'|"((?:\\.|[^"\\])*)")[ \t]*"""
ASSIGNMENT = re.compile(
    rf"\s*(?:[#;](?:\\.|[^\n\\])*|(?P<name>[^=\n]+)=[ \t]*(?P<quoted>(?:{QUOTED})*)(?P<bare>(?:\\.|[^\n\\])*)|[^\n]*)",
    re.DOTALL,
)
SECONDS = {"": 1, "s": 1, "sec": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600}


def _unescaped(match):
    code = match[1]
    if code[0] in "uU":
        return chr(int(code[1:], 16))
    if len(code) == 3:
        return os.fsdecode(bytes([int(code[1:], 16) if code[0] == "x" else int(code, 8)]))
    return ESCAPES.get(code, code)


def words(text, has_escapes=True):
    """C escapes count inside both kinds of quotes, and an unknown one stays as it is."""
    if re.sub(PIECE, "", text).strip():
        raise ValueError(f"Unbalanced quoting: {text}")
    found = []
    for word in re.finditer(f"{PIECE}+", text):
        pieces = ["".join(piece) for piece in re.findall(PIECE, word[0])]
        found.append("".join(ESCAPE.sub(_unescaped, p) if has_escapes else re.sub(r"\\(.)", r"\1", p) for p in pieces))
    return found


def with_specifiers(text, specifiers):
    def replaced(match):
        if match[1] not in specifiers:
            raise ValueError(f"Failed to resolve unit specifiers in {text}: Invalid slot")
        return specifiers[match[1]]

    return re.sub(r"%([%A-Za-z0-9])", replaced, text)


def with_variables(argv, variables):
    """$NAME counts only as a whole word, and is split. ${NAME} counts anywhere, and is not."""
    expanded = []
    for word in argv:
        if word.startswith("$") and word[1:2] not in ("{", "$"):
            expanded += words(variables.get(word[1:], ""), has_escapes=False)
        else:
            expanded.append(
                re.sub(r"\$\$|\$\{([^}:]*)\}", lambda m: "$" if m[0] == "$$" else variables.get(m[1], ""), word)
            )
    return expanded


def settings(text):
    """Yields the section, key and value of each."""
    lines = [line for line in text.split("\n") if not line.lstrip().startswith(("#", ";"))]
    joined = re.sub(r"\\(.)", lambda match: " " if match[1] == "\n" else match[0], "\n".join(lines), flags=re.DOTALL)
    section = ""
    for line in map(str.strip, joined.split("\n")):
        if line.startswith("["):
            section = line.strip("[]")
        elif "=" in line:
            yield section, *map(str.strip, line.split("=", 1))


def _without_backslashes(text, before):
    return re.sub(rf"\\({before})", lambda match: match[1].replace("\n", ""), text, flags=re.DOTALL)


def environment_file(text):
    variables = {}
    for match in ASSIGNMENT.finditer(text):
        if re.fullmatch(NAME, name := (match["name"] or "").strip()):
            pieces = re.findall(QUOTED, match["quoted"], re.DOTALL)
            quoted = "".join(single + _without_backslashes(double, r'["\\`$\n]') for single, double in pieces)
            variables[name] = quoted + _without_backslashes(re.sub(r"(?<!\\)[ \t\r]+\Z", "", match["bare"]), ".")
    return variables


def seconds(text):
    if text == "infinity":
        return float("inf")
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(r"([\d.]+)\s*([a-z]*)", text))


def shown(word):
    """As `systemctl show` writes one item of a list."""
    if not re.search(r"""[\x00-\x20\x7f"\\`$*?\['()<>|&;!]""", word):
        return word
    escaped = re.sub(r'["\\`$]', r"\\\g<0>", word).replace("\n", r"\n").replace("\t", r"\t")
    return f'"{escaped}"'
