"""Keeps the steps of a script that only refer to a secret, as in `hf auth login --token $HF_TOKEN`.

Masking hides a whole word of a command if a secret's name is followed by anything, even a mere `$VARIABLE`. Quotes
around the name stop that, and change nothing for the shell. So they are added where the value is only a reference.
"""

import re
from collections import Counter

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Source

_NAME = r"[A-Za-z_]\w*"
_SETTING = re.compile(
    r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|"""  # what is quoted stays as it is
    rf"(?<!\S)(?:(?P<export>export[ \t]+)(?P<variable>{_NAME})(?==)|(?P<flag>--?[A-Za-z][\w.-]*))(?P<gap>=|[ \t]+)"
    rf'(?P<quote>"?)(?P<value>\${_NAME}|\$\{{{_NAME}\}}|{unknowns.MARK.pattern})(?P=quote)(?![^\s;&|)])',
    re.ASCII | re.DOTALL,
)
_REFERENCE = re.compile(rf"\$\{{?({_NAME})", re.ASCII)


class References:
    """The references to secrets in one script, which starts with the variables in `env`."""

    def __init__(self, script: str, env: dict[str, str], source: Source) -> None:
        self._has_document = "<<" in script
        self._bare_words = Counter(re.findall(_NAME, _REFERENCE.sub("", script), re.ASCII))
        """How often each name appears without a `$`, as that of a variable does where the script sets it."""
        self._passed = {
            name for name, value in env.items() if (one := unknowns.only_unknown(value)) and one.name == name
        }
        self._source = source

    def quoted(self, text: str) -> str:
        """Adds the quotes.

        A script with a here-document is left alone, since quotes there would become part of the text.
        """
        return text if self._has_document else _SETTING.sub(self._quoted_setting, text)

    def cannot_be_kept(self, step: str) -> bool:
        """Whether a step would be masked even with quotes, and can be dropped.

        False if the script itself may set the secret, since dropping the step would not remove that.
        """
        names = set(_REFERENCE.findall(step))
        is_from_outside = bool(names or unknowns.within(step)) and names.isdisjoint(self._bare_words)
        return is_from_outside and self._source.holds_secret(self.quoted(step))

    def _quoted_setting(self, found: re.Match[str]) -> str:
        if not (found["value"] and self._source.holds_secret(found[0])):
            return found[0]
        name = found["flag"] or found["variable"]
        outer = unknowns.only_unknown(found["value"])
        variable = outer.name if outer else found["value"].strip("${}")
        is_set_here = self._bare_words[variable] > (1 if variable == name else 0)
        if is_set_here or (outer and not (outer.is_inherited and variable in self._passed)):
            return found[0]
        names = (f'"{name}"', f'{name[:-1]}"{name[-1]}"')
        forms = (f'{found["export"] or ""}{one}{found["gap"]}"${variable}"' for one in names)
        return next((form for form in forms if not self._source.holds_secret(form)), found[0])
