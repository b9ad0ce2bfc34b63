"""What an sbatch script has beyond any other script. A profile has no launcher for Slurm."""

import re

from servedeck.profiles.importing.notes import Note, Severity

_DIRECTIVE = re.compile(r"#SBATCH\s+(-[\w-]+)")
_SRUN_SWITCH = re.compile(
    r"-[EHKOQWXZklsuv]+|--(exclusive|overlap|exact|pty|label|unbuffered|overcommit|oversubscribe|verbose|quiet"
    r"|kill-on-bad-exit|preserve-env|contiguous|multi-prog|container-(writable|readonly|remap-root|mount-home)|no-.*)"
)


def directive_notes(script: str) -> list[Note]:
    text = "The profile asks Slurm for nothing, so launch it inside an allocation. Left out"
    directives = ((number, _DIRECTIVE.match(line)) for number, line in enumerate(script.split("\n"), 1))
    return [Note(Severity.LEFT_OUT, number, text, f"#SBATCH {found[1]}") for number, found in directives if found]


def after_srun(words: list[str], line: int) -> tuple[list[str], Note]:
    """The command that `srun` starts."""
    position = 1
    while position < len(words) and words[position].startswith("-"):
        option = words[position]
        has_value = "=" in option or (not option.startswith("--") and len(option) > 2)
        position += 1 if has_value or option == "--" or _SRUN_SWITCH.fullmatch(option) else 2
    names = [word.partition("=")[0] for word in words[1:position] if re.match("--[a-z]", word)]
    options = f" with its options ({', '.join(names)})" if names else ""
    text = f"srun was left out{options}. The profile starts one server, directly on its node."
    return words[position:], Note(Severity.LEFT_OUT, line, text)
