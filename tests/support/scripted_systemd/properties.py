"""A service as `systemctl show` prints it: in systemd's order, whatever order was asked for."""

import time

import syntax
from service import CODES


def _yes(is_so):
    return "yes" if is_so else "no"


def _moment(seconds):
    return time.strftime("%a %Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)) if seconds else "n/a"


def _command(service, command):
    """The arguments' quoting is lost."""
    return (
        f"{{ path={command.argv[0]} ; argv[]={' '.join(command.argv)} ; "
        f"ignore_errors={_yes('-' in command.prefixes)} ; "
        f"start_time=[{_moment(service.started_at)}] ; stop_time=[{_moment(service.ended_at)}] ; "
        f"pid={service.last_pid} ; code={CODES[service.code]} ; status={service.shown_status()} }}"
    )


def _directory(service):
    """A mark stands before one that may be missing, as a user unit's default may."""
    directory = service.unit.directory
    if not directory and service.scope == "user" and service.unit.load_state != "not-found":
        return f"!{service.environment['HOME']}"
    return f"!{directory[1:]}" if directory.startswith("-") else directory


def of(service, needs_reload):
    """Pairs, since ExecStart and EnvironmentFiles have a line for each item, and none when they are empty."""
    unit = service.unit
    fragment, *drop_ins = unit.files or [""]
    return [
        ("Type", "simple"),
        ("Restart", unit.restart),
        ("MainPID", service.main_pid),
        ("Result", service.result),
        ("NRestarts", service.restarts),
        ("ExecMainPID", service.last_pid),
        ("ExecMainCode", service.code),
        ("ExecMainStatus", service.status),
        *(("ExecStart", _command(service, command)) for command in unit.commands),
        ("Environment", " ".join(syntax.shown(f"{name}={value}") for name, value in unit.environment.items())),
        *(
            ("EnvironmentFiles", f"{path.removeprefix('-')} (ignore_errors={_yes(path.startswith('-'))})")
            for path in unit.environment_files
        ),
        ("WorkingDirectory", _directory(service)),
        ("User", unit.user),
        ("Id", service.name),
        ("LoadState", unit.load_state),
        ("ActiveState", service.state[0]),
        ("SubState", service.state[1]),
        ("FragmentPath", fragment),
        ("DropInPaths", " ".join(map(syntax.shown, drop_ins))),
        ("NeedDaemonReload", _yes(needs_reload)),
        ("Transient", _yes(unit.is_transient)),
        ("InvocationID", service.invocation),
    ]
