"""Finds the launches in a shell script, and in any command line that another reader has found."""

import posixpath
from dataclasses import dataclass, replace

from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.containers import inside_container
from servedeck.profiles.importing.inline import RUNNERS, InlineScript, inline_script
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.prefixes import program_of, without_prefixes
from servedeck.profiles.importing.references import References
from servedeck.profiles.importing.shell.branches import Command
from servedeck.profiles.importing.shell.interpreter import Shell, Start
from servedeck.profiles.importing.steps import STEPS_LEFT_OUT, cannot_launch, is_step, step_note
from servedeck.profiles.run_options import RUNTIMES, container_command

_MOST_STEP_NOTES = 60
_Found = tuple[Command, Launch]


@dataclass(frozen=True)
class Script:
    """What a script would run."""

    launches: list[Launch]
    """If the script has no engine's command and no container, this holds the command most likely to start a server."""
    commands: list[Command]


def read_script(text: str, source: Source, outer: Launch | None = None) -> Script:
    outer = outer or Launch(1, [])
    shell = Shell(text, source, Start(outer.line, outer.env))
    return Script([launch for _, launch in _launches(shell, outer, source)], shell.commands)


def resolve(launch: Launch, source: Source, stdin: str | None = None, keeps_shell: bool = False) -> list[Launch]:
    """Looks through containers and shells for the engine's own command."""
    if not launch.follows_entry_point:
        launch = without_prefixes(launch)
    words = launch.words
    if cannot_launch(words) or not (words or launch.follows_entry_point):
        return []
    if not launch.in_container and (run := container_command(words)):
        return resolve(inside_container(launch, run, source), source, stdin)
    if script := inline_script(words, stdin, source):
        return _in_inline_script(launch, script, source, keeps_shell)
    if program_of(words) in RUNTIMES:
        return []
    found = source.find_engine(words)
    if not found:
        return [launch]
    if program_of(words) in RUNNERS:
        return resolve(replace(launch, words=words[found.start :]).noting(_runner_note(launch)), source)
    return [replace(launch, engine=found.engine, command=words[: found.end], words=words[found.end :])]


def _runner_note(launch: Launch) -> Note:
    text = f"{program_of(launch.words)} was left out: servedeck starts the server itself, on the profile's node."
    return Note(Severity.LEFT_OUT, launch.line, text)


def _launches(shell: Shell, outer: Launch, source: Source) -> list[_Found]:
    """Each command of a script that starts a server, with its launch."""
    found = _resolved(shell.commands, outer, source)
    if not any(launch.engine or launch.launcher != outer.launcher for _, launch in found):
        first = len(shell.commands)
        shell.call_other_functions()
        found += _resolved(shell.commands[first:], outer, source)
    servers = [(command, launch) for command, launch in found if launch.engine or launch.launcher != outer.launcher]
    if found and not any(launch.engine for _, launch in servers):
        likeliest = max(reversed(found), key=lambda one: sum(word.startswith("--") for word in one[1].words))
        if likeliest not in servers:
            servers.append(likeliest)
    steps = _steps_before(shell.commands, {id(command) for command, launch in servers if launch.engine})
    distinct_commands = {id(command): command for command, _ in servers}.values()
    return [
        (command, launch.noting(*steps[id(command)]))
        for command in distinct_commands
        for launch in _with_environment(command, shell, outer, source)
    ]


def _resolved(commands: list[Command], outer: Launch, source: Source) -> list[_Found]:
    """Resolves each command without the script's exported variables, which are slow to work out."""
    return [
        (command, launch)
        for command in commands
        for launch in resolve(_launch_of(command, outer, {}), source, command.stdin)
    ]


def _launch_of(command: Command, outer: Launch, env: dict[str, str]) -> Launch:
    return replace(
        outer,
        line=command.node.line,
        words=command.argv,
        env=env | command.own_env,
        cwd=unknowns.joined_path(outer.cwd, command.cwd) if command.cwd else outer.cwd,
        follows_entry_point=False,
        is_alternative=outer.is_alternative or command.is_alternative,
        loses_redirection=outer.loses_redirection or command.node.writes_to_file,
    ).noting(*command.doubts)


def _with_environment(command: Command, shell: Shell, outer: Launch, source: Source) -> list[Launch]:
    exported = shell.variables.exported_at(command.export_position)
    env = {name: variable.values[0] for name, variable in exported.items() if variable.values}
    launches = []
    for launch in resolve(_launch_of(command, outer, env), source, command.stdin):
        is_in_new_container = launch.in_container and not outer.in_container
        names = [name for name in exported if name in launch.env or not is_in_new_container]
        launch = launch.noting(*(doubt for name in names for doubt in exported[name].doubts))
        launches.append(launch if is_in_new_container else _in_virtualenv(launch, command.virtualenv, source))
    return launches


def _in_virtualenv(launch: Launch, virtualenv: str, source: Source) -> Launch:
    """Gives a bare program name the path that it has in the virtual environment which the script activates."""
    if not virtualenv:
        return launch
    found = source.find_engine([*launch.command, *launch.words[:1]])
    if not found or "/" in launch.command[found.start] or found.is_binary:
        subject = f"`source {unknowns.shown(virtualenv)}/bin/activate`"
        is_needless = found and launch.command[found.start].startswith(virtualenv)
        note = Note(Severity.LEFT_OUT, 0, STEPS_LEFT_OUT, subject)
        return launch if is_needless else launch.noting(note)
    command = list(launch.command)
    path = posixpath.join(virtualenv, "bin", command[found.start])
    if not unknowns.is_absolute(path) and not unknowns.is_absolute(launch.cwd):
        path = posixpath.relpath(path, launch.cwd or ".")
    command[found.start] = path
    return replace(launch, command=command)


def _steps_before(commands: list[Command], servers: set[int]) -> dict[int, tuple[Note, ...]]:
    """For the `id` of each command, notes on the set-up steps that come before it."""
    notes: tuple[Note, ...] = ()
    before = {}
    for command in commands:
        before[id(command)] = notes
        if id(command) not in servers and is_step(command):
            note = step_note(command)
            has_room = len(notes) < _MOST_STEP_NOTES * (2 if note.severity == Severity.GUESSED else 1)
            if has_room and all(note.subject != other.subject for other in notes):
                notes = (*notes, note)
    return before


def _in_inline_script(outer: Launch, script: InlineScript, source: Source, keeps_shell: bool) -> list[Launch]:
    start = Start(outer.line, outer.env, script.arguments or ["bash"], outer.in_container)
    shell = Shell(script.text, source, start)
    if program_of(script.lead) in RUNNERS:
        outer = outer.noting(_runner_note(outer))
    found = _launches(shell, outer, source)
    if len(found) == 1 and (keeps_shell or _needs_shell(script, shell, outer, *found[0])):
        kept = _with_script_kept(outer, script, shell, found[0][0], source)
        if kept:
            return [kept]
    notes = []
    if script.has_wrapper:
        notes.append(Note(Severity.BROKEN, outer.line, f"{program_of(script.lead)} around the script was left out."))
    if script.is_login:
        notes.append(Note(Severity.LEFT_OUT, outer.line, "The login shell around the command was left out."))
    if any(map(_diverts_output, shell.commands)):
        found = [(command, replace(launch, loses_redirection=True)) for command, launch in found]
    return [launch.noting(*notes) for _, launch in found]


def _diverts_output(command: Command) -> bool:
    return program_of(command.argv) == "tee" or (command.argv == ["exec"] and command.node.writes_to_file)


def _needs_shell(script: InlineScript, shell: Shell, outer: Launch, command: Command, launch: Launch) -> bool:
    """Whether the script does more than a profile's flags and variables can express."""
    has_steps = any(is_step(other) for other in shell.commands if other is not command)
    exported = shell.variables.exported_at(command.export_position).values()
    has_computed_values = any(variable.doubts for variable in exported) or any(
        not unknown.is_outside for text in (launch.cwd, *launch.env.values()) for unknown in unknowns.within(text)
    )
    uses_image_variables = launch.in_container and any(
        unknowns.only_unknown(value) for name, value in launch.env.items() if value != outer.env.get(name)
    )
    return script.has_wrapper or script.is_login or has_steps or has_computed_values or uses_image_variables


def _with_script_kept(
    outer: Launch, script: InlineScript, shell: Shell, command: Command, source: Source
) -> Launch | None:
    """Keeps the script as the profile's command, and passes the engine's flags to it as arguments.

    None where the script cannot be rewritten for that, or would put a secret into the profile.
    """
    alone = replace(_launch_of(command, outer, outer.env), cwd=outer.cwd, is_alternative=outer.is_alternative)
    launches = resolve(alone, source)
    if len(launches) != 1:
        return None
    launch = launches[0]
    if not (launch.engine and launch.launcher == outer.launcher and command.is_in_main_text):
        return None
    references = References(script.text, outer.env, source)
    steps = {one.node.start: one for one in shell.commands if one.is_in_main_text and one.stdin is None}
    hidden = [
        step
        for step in steps.values()
        if step.node is not command.node and references.cannot_be_kept(script.text[step.node.start : step.node.end])
    ]
    words = script.with_flags_passed(command.node, launch.command, [step.node for step in hidden])
    if not words:
        return None
    words[len(script.lead)] = references.quoted(words[len(script.lead)])
    if any(map(source.holds_secret, words)):
        return None
    text = "Steps that may hold a secret, and were replaced by `true`"
    notes = [replace(step_note(step), severity=Severity.GUESSED, text=text) for step in hidden]
    return replace(launch, command=words, follows_entry_point=outer.follows_entry_point).noting(*notes)
