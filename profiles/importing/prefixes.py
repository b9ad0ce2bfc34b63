"""Removes the words in front of a command that a profile does not need (`nohup`) or stores elsewhere (`env A=1`)."""

import posixpath
import re
from dataclasses import replace

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.slurm import after_srun

_IGNORED = ("nohup", "exec", "setsid", "time", "command")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
_MOST_PREFIXES = 10


def program_of(words: list[str]) -> str:
    return posixpath.basename(words[0]) if words else ""


def without_prefixes(launch: Launch) -> Launch:
    for _ in range(_MOST_PREFIXES):
        words = launch.words
        program = program_of(words)
        first = unknowns.only_unknown(words[0]) if words else None
        if program in _IGNORED and words[1:] and not words[1].startswith("-"):
            launch = replace(launch, words=words[1:])
        elif program == "env" and words[1:]:
            launch = _after_env(launch)
        elif program == "srun":
            rest, note = after_srun(words, launch.line)
            launch = replace(launch, words=rest).noting(note)
        elif first and first.kind == "optional":
            launch = replace(launch, words=words[1:])
        else:
            break
    return launch


def _after_env(launch: Launch) -> Launch:
    env = dict(launch.env)
    notes = []
    position = 1
    while position < len(launch.words):
        word = launch.words[position]
        if assignment := _ASSIGNMENT.fullmatch(word):
            env[assignment[1]] = assignment[2]
        elif not word.startswith("-"):
            break
        elif word != "--":
            text = "Options of env that were left out"
            notes.append(Note(Severity.LEFT_OUT, launch.line, text, word.partition("=")[0]))
            if word in ("-u", "--unset", "-C", "--chdir"):
                position += 1
                env.pop("".join(launch.words[position : position + 1]), None)
        position += 1
    return replace(launch, words=launch.words[position:], env=env).noting(*notes)
