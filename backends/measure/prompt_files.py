"""Reads an operator's own prompts: text, CSV, JSON lines or a JSON list, ShareGPT, or an OpenAI batch file."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from servedeck.backends.protocol.operations.loading import Prompt
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import MAX_FILE_BYTES, SAVE_AS_UTF8, nesting_error, pasting_advice, read_text
from servedeck.profiles.text import invalid_text_at
from servedeck.profiles.values import is_too_deep, number

PROMPT_KEYS = ("prompt", "text", "question", "instruction", "input")
LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
NUMBER_KEYS = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
PASSED_KEYS = ("top_k", "seed", "stop", "response_format", "tool_choice", "reasoning_effort", "chat_template_kwargs")
SETTING_KEYS = ("system", *LENGTH_KEYS, *NUMBER_KEYS)
DELIMITERS = "\t,;|"
TITLE_LINES = 10
"""How far down a CSV's header is looked for."""
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}
_NOT_BLANK = re.compile(r"\S")
_JSON_START = re.compile(r"""\s*(?:(?:```|#|//).*\n\s*)*+(\{\s*["'“]|\[\s*[{"“])""")
"""Allows a code fence or a comment first, so that such a file is reported as broken JSON, not read as text."""
_JSON_KEY = re.compile(rf"""["'“]({"|".join(PROMPT_KEYS)}|messages|conversations|body)["'”]\s*:""")
_THOUSANDS = re.compile(r"\d+[.,]\d{3}")
_ADVICE = 'Write {"prompt": "..."} or {"messages": [{"role": ..., "content": ...}]}.'


def user_message(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _key(name: str) -> str:
    key = re.sub(r"[\s-]+", "_", name.strip().lower())
    return {"system_prompt": "system", "user_prompt": "prompt"}.get(key, key)


def _is_function_tool(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    speaker = given.get("role", given.get("from"))
    role = speaker.strip().lower() if isinstance(speaker, str) else ""
    if "role" in given and role.isascii() and role.isidentifier():
        return {**given, "role": role}
    if role not in _SHAREGPT_ROLES:
        raise InputError(f"{where}: {speaker!r} is not a role.", "Write system, user or assistant.")
    if not isinstance(given.get("value"), str):
        raise InputError(f"{where}: a turn's `value` must be text.")
    return {"role": _SHAREGPT_ROLES[role], "content": given["value"]}


def _given_messages(row: dict[str, Any], where: str) -> list[dict[str, Any]]:
    listed = row.get("messages") or row.get("conversations") or []
    if not (isinstance(listed, list) and all(isinstance(one, dict) for one in listed)):
        raise InputError(f"{where}: no prompt in it.", _ADVICE)
    return [_message(one, where) for one in listed]


def _prompt_text(row: dict[str, Any], keys: tuple[str, ...], where: str) -> str:
    key = next((key for key in keys if row.get(key) is not None), None)
    if key is None:
        return ""
    text = row[key]
    if not isinstance(text, str):
        raise InputError(f"{where}: `{key}` must be text.", _ADVICE)
    if key == "instruction" and isinstance(row.get("input"), str):
        return f"{text}\n\n{row['input']}".strip()
    return text


def _messages(row: dict[str, Any], where: str) -> list[dict[str, Any]]:
    messages = _given_messages(row, where)
    # Beside a whole conversation, a data set's `text` is that conversation in some model's chat template.
    has_user = any(message["role"] == "user" for message in messages)
    text = _prompt_text(row, ("prompt",) if has_user else PROMPT_KEYS, where)
    if text.strip() and all(message.get("content") != text for message in messages):
        messages.append(user_message(text))
    # ShareGPT has the answers too.
    while not row.get("messages") and messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        return []
    if not isinstance(messages[0].get("content"), str | list):
        raise InputError(f"{where}: the first message's content must be text.")
    system = row.get("system")
    if not system or system == messages[0]["content"]:
        return messages
    if not isinstance(system, str | list):
        raise InputError(f"{where}: `system` must be text.")
    if messages[0]["role"] == "system":
        raise InputError(f"{where}: `system` differs from the system message in it.", "Keep one of them.")
    return [{"role": "system", "content": system}, *messages]


def _number(row: dict[str, Any], key: str, where: str) -> float | None:
    given = row.get(key)
    if given in (None, ""):
        return None
    if isinstance(given, str) and key in LENGTH_KEYS and _THOUSANDS.fullmatch(given):
        raise InputError(f"{where}: {key} is {given!r}, which can be read two ways.", "Write digits only, as in 1024.")
    value = number(given.replace(",", ".") if isinstance(given, str) else given)
    if value is None:
        raise InputError(f"{where}: {key} is {given!r}, which is not a number.", "Write it as in 256 or 0.7.")
    return value


def _request_fields(row: dict[str, Any], where: str) -> dict[str, Any]:
    fields = {key: row[key] for key in PASSED_KEYS if row.get(key) not in (None, "")}
    for key in NUMBER_KEYS:
        if (value := _number(row, key, where)) is not None:
            fields[key] = value
    for key in LENGTH_KEYS:
        if (value := _number(row, key, where)) is not None:
            if value < 1 or not value.is_integer():
                raise InputError(f"{where}: {key} is {row[key]!r}.", "Write a whole number above 0.")
            fields["max_tokens"] = int(value)
    return fields


def _from_row(entry: Any, where: str) -> Prompt | None:
    """None for a ShareGPT conversation without a user's turn. The public ShareGPT files have many of those."""
    if isinstance(entry, str):
        entry = {"prompt": entry}
    elif not isinstance(entry, dict):
        entry = {}
    if isinstance(entry.get("body"), dict):  # a line of a batch file
        entry = entry["body"]
    row = {_key(name): value for name, value in entry.items()}
    tools = row.get("tools") or []
    if not (isinstance(tools, list) and all(map(_is_function_tool, tools))):
        raise InputError(f"{where}: `tools` must be a list of OpenAI function tools.")
    messages = _messages(row, where)
    if messages:
        return Prompt(tuple(messages), tuple(tools), fields=_request_fields(row, where))
    if isinstance(row.get("conversations"), list):
        return None
    raise InputError(f"{where}: no prompt in it.", _ADVICE)


def _json_rows(text: str, path: Path) -> list[tuple[str, Any]]:
    """Reads consecutive JSON values, each with its place for messages. A list counts as its items."""
    decoder = json.JSONDecoder()
    rows = []
    line = 1
    counted_to = 0
    end = 0
    while value := _NOT_BLANK.search(text, end):
        start = value.start()
        line += text.count("\n", counted_to, start)
        counted_to = start
        where = f"{path}:{line}"
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = min(error.lineno, text.rstrip().count("\n") + 1)
            advice = pasting_advice(text.split("\n")[line - 1]) or "Write one JSON object a line."
            raise InputError(f"{path}:{line}: not JSON: {error.msg}.", advice) from None
        except ValueError:
            raise InputError(f"{where}: a number has too many digits.") from None
        except RecursionError:
            raise nesting_error(where) from None
        if is_too_deep(document):
            raise nesting_error(where)
        if invalid_text_at(document) is not None:
            raise InputError(f"{where}: a \\u escape is half of a character.", "Remove it, or add the other half.")
        if isinstance(document, list):
            rows += [(f"{path}: item {position}", item) for position, item in enumerate(document, 1)]
        else:
            rows.append((where, document))
    return rows


def _delimiter_of(line: str) -> str:
    """The most frequent delimiter. With none it is a tab, so commas in a single column stay part of the prompt."""
    return max(DELIMITERS, key=line.count)


def _columns_of(line: str) -> list[str]:
    return [_key(cell.strip(' "')) for cell in line.split(_delimiter_of(line))]


def _is_header(line: str) -> bool:
    """Whether the line names a prompt column. A number or a sentence beside that name makes it a row of data."""
    columns = _columns_of(line)
    has_data = any(column.isdigit() or column.endswith(("?", "!")) or column.count("_") > 5 for column in columns)
    return bool(set(columns) & set(PROMPT_KEYS)) and not has_data


def _holds_json(text: str) -> bool:
    """Whether the text is JSON, and not a prompt that begins with some JSON and then asks about it."""
    start = _JSON_START.match(text)
    if not start:
        return False
    first_line = text[start.start(1) :].partition("\n")[0].strip()
    return first_line[-1] in '{}[],"”' or bool(_JSON_KEY.search(first_line))


def _holds_csv(lines: list[str]) -> bool:
    """Whether the lines are a table. A prompt may list the word "text" too, so a matching row must follow."""
    if _key(lines[0]) == "prompt":
        return True
    for header, row in pairwise(lines[: TITLE_LINES + 1]):
        delimiter = _delimiter_of(header)
        if not (_is_header(header) and delimiter in header):
            continue
        columns = _columns_of(header)
        if delimiter in row and (columns[0] == "id" or set(columns) & set(LENGTH_KEYS)):
            return True
        is_spaced_as_prose = f"{delimiter} " in header or f"{delimiter} " in row.split('"')[0]
        if not is_spaced_as_prose and (delimiter in row or row.startswith('"')):
            return True
    return False


def _header_line(lines: list[str], path: Path) -> int:
    """The header's line number. A title such as "Prompt" looks like one, so a line that names a length wins."""
    headers = [position for position, line in enumerate(lines[:TITLE_LINES], 1) if _is_header(line)]
    if not headers:
        raise InputError(
            f"{path} has no column named {', '.join(PROMPT_KEYS[:-1])} or {PROMPT_KEYS[-1]}.",
            "Name the columns in its first line. If it has a prompt a line and no header, end its name in .txt.",
        )
    with_length = [position for position in headers if set(_columns_of(lines[position - 1])) & set(LENGTH_KEYS)]
    return (with_length or headers)[0]


def _records(lines: list[str], header_line: int, path: Path) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row below the header, with the line that it starts on."""
    delimiter = _delimiter_of(lines[header_line - 1])
    # The csv module reads on past an unclosed quote, and its strict mode refuses a space after a closed one.
    cell = rf' *+(?:"(?:[^"]++|"")*+" *+|(?!")[^{delimiter}]*+)'
    well_quoted = re.compile(rf"{cell}(?:[{delimiter}]{cell})*+\s*")
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader((f"{line}\n" for line in lines[header_line:]), delimiter=delimiter, skipinitialspace=True)
    start = header_line
    for cells in reader:
        end = header_line + reader.line_num
        where = f"{path}:{start + 1}"
        if lines[start].strip() == "```":
            raise InputError(f"{where}: not a row of the table.", pasting_advice(lines[start]))
        if not well_quoted.fullmatch("\n".join(lines[start:end])):
            raise InputError(
                f"{where}: a cell opens with a quote that is not closed at the cell's end.",
                'Put the whole cell in double quotes, and write each quote inside it twice ("").',
            )
        yield where, [cell.strip() for cell in cells]
        start = end


def _csv_rows(text: str, path: Path) -> list[tuple[str, Any]]:
    lines = text.split("\n")
    header_line = _header_line(lines, path)
    columns = _columns_of(lines[header_line - 1])
    while not columns[-1]:
        columns.pop()
    prompt_column = next(key for key in PROMPT_KEYS if key in columns)
    used = (prompt_column, "input", *SETTING_KEYS)
    for name in used:
        if columns.count(name) > 1:
            raise InputError(f"{path}:{header_line}: two columns are named {name}.", "Rename or remove one.")
    rows = []
    for where, cells in _records(lines, header_line, path):
        if any(cells[len(columns) :]):
            raise InputError(f"{where}: more cells than the header has.", "Put the prompt in double quotes.")
        is_repeated_header = [_key(cell) for cell in cells[: len(columns)]] == columns  # as in files that were joined
        if is_repeated_header or not any(cells):
            continue
        row = {name: cell for name, cell in zip(columns, cells, strict=False) if name in used}
        if not row.get(prompt_column):
            raise InputError(f"{where}: the {prompt_column} cell is empty.", "Fill it in, or remove the row.")
        rows.append((where, row))
    if not rows:
        raise InputError(f"{path} has no prompts.", f"Write them below the header on line {header_line}.")
    return rows


def read_prompts(path: Path) -> list[Prompt]:
    """JSON, and CSV with a header, are recognised by their content, whatever the file is called."""
    text = read_text(path)
    lines = [(position, line.strip()) for position, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} has no prompts.")
    for position, line in lines:
        if invalid_text_at(line) is not None:
            raise InputError(f"{path}:{position}: not UTF-8 text.", SAVE_AS_UTF8)
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or _holds_json(text):
        rows = _json_rows(text, path)
    elif suffix in (".csv", ".tsv") or _holds_csv([line for _, line in lines]):
        rows = _csv_rows(text, path)
    else:
        return [Prompt((user_message(line),)) for _, line in lines]
    prompts = [prompt for where, row in rows if (prompt := _from_row(row, where))]
    if not prompts:
        raise InputError(f"{path} has no prompts.", _ADVICE)
    return prompts
