"""The one table of actions. The keys, the footer, the help and the palette all come from it."""

from typing import NamedTuple

PANES = ("Live", "Profile", "Log", "Runs", "Bench", "Probe")


class Action(NamedTuple):
    key: str
    handler: str
    """`owner.method`, where the owner is a pane, `app`, `session`, `changes` or `alerts`."""
    label: str
    help: str
    pane: str = ""
    """Where the key applies; everywhere if empty."""
    footer: tuple[str, ...] = ()
    """The panes whose footer shows it."""
    changes: bool = False
    """Left out of a read-only console."""
    when: str = ""
    """A property of the owner that must hold."""

    @property
    def needs_shell(self) -> bool:
        """A URL can only be watched and benchmarked."""
        benchmarks = self.handler in ("Bench.run", "Bench.choose_preset", "Bench.choose_concurrency")
        return (self.changes and not benchmarks) or self.handler.startswith("Runs.")


def _in(
    pane: str, key: str, method: str, label: str, help: str, changes: bool = False, when: str = "", footer: bool = True
) -> Action:
    return Action(key, f"{pane}.{method}", label, help, pane, (pane,) * footer, changes, when)


ACTIONS = [
    Action(
        "escape",
        "app.cancel_job",
        "cancel",
        "Cancel the benchmark, comparison or probe, on its own pane",
        "",
        PANES,
        when="can_cancel",
    ),
    _in("Runs", "d", "diff", "diff", "Compare with the baseline, else with the run before"),
    _in("Live", "enter", "open_node", "open", "Open the chosen node", when="overview"),
    _in("Live", "enter", "stage_fix", "stage fix", "Stage the chosen fix", True, "has_fix"),
    _in("Live", "l", "show_error", "log here", "Show the failure's first line in the log", when="has_failure"),
    _in("Live", "escape", "close_failure", "close", "Close the failure that was rolled back", when="has_rolled_back"),
    Action("d", "Runs.diff_last_good", "diff", "Compare with the last good run", "", ("Live",)),
    Action("G", "changes.roll_back", "go back", "Restart as the last good run", "", ("Live",), True, "has_failed"),
    _in(
        "Live",
        "S",
        "show_stacks",
        "stacks",
        "Show each rank's Python stack (needs py-spy)",
        when="is_running",
        footer=False,
    ),
    _in(
        "Live",
        "escape",
        "toggle_overview",
        "all nodes",
        "Show every node in one row each",
        when="has_many",
        footer=False,
    ),
    _in("Live", "z", "zoom", "zoom", "Give the GPUs the whole pane", footer=False),
    _in("Profile", "e", "edit", "edit", "Edit the value", True),
    _in("Profile", "enter", "edit", "edit", "Edit the value", True, footer=False),
    _in("Profile", "space", "toggle", "toggle", "Toggle a switch", True),
    _in("Profile", "a", "add", "add", "Add a flag or a variable", True),
    _in("Profile", "x", "unset", "unset", "Unset the flag", True),
    Action("w", "Profile.write", "write", "Write the staged edits to the profile", "", ("Profile",), True),
    Action("U", "Profile.undo", "undo", "Undo the last staged edit", changes=True),
    _in("Profile", "v", "show_all", "defaults", "Show or hide the engine's defaults", footer=False),
    _in("Profile", "/", "filter", "filter", "Filter the flags", footer=False),
    _in("Log", "/", "search", "search", "Search the log"),
    _in("Log", "n", "next_match", "next", "Go to the next match"),
    _in("Log", "N", "previous_match", "previous", "Go to the previous match", footer=False),
    _in("Log", "l", "first_error", "first error", "Go to the first error"),
    _in("Log", "v", "show_all", "all lines", "Unfold the ranks and show polling and rate lines"),
    _in("Log", "end", "follow", "follow", "Follow the end of the log"),
    _in("Log", "enter", "open_row", "open", "Show the whole line, or load a part that was left out", footer=False),
    _in("Log", "escape", "back", "back", "Leave a past run's log, or clear the search", footer=False),
    _in("Runs", "enter", "open", "open", "Open the run"),
    _in("Runs", "u", "stage", "stage", "Stage this run as it was requested", True),
    _in("Runs", "m", "mark_baseline", "baseline", "Mark or unmark the baseline", True),
    _in("Runs", "n", "add_note", "note", "Add a note", True),
    _in("Runs", "P", "prune", "prune", "Remove old runs", True, footer=False),
    _in("Runs", "L", "cap", "cap log", "Cap the run's log, keeping the launch and the latest part", True, footer=False),
    _in("Bench", "K", "keep", "keep B", "Keep B and write it to the profile", True, "has_choice"),
    _in("Bench", "A", "go_back", "back to A", "Restart as A", True, "has_choice"),
    _in("Bench", "F", "full", "full A/B", "Compare with four launches a side", True),
    _in("Bench", "enter", "choose_preset", "presets", "Choose a preset and run it", True),
    _in("Bench", "e", "choose_concurrency", "concurrency", "Choose the concurrency and run", True),
    _in("Probe", "enter", "stage_winner", "stage winner", "Stage the winning NCCL setting", True, "has_winner"),
    _in("Probe", "v", "variants", "variants", "Compare NCCL settings", True),
    _in("Probe", "P", "pairs", "pairs", "Probe every pair of GPUs", True),
    Action("R", "changes.restart", "restart", "Start or restart, after a plan", "", ("Live", "Profile", "Runs"), True),
    Action("e", "Profile.show", "edit", "Edit the profile's flags", "", ("Live",), True),
    Action("X", "changes.stop", "stop", "Stop, after a plan; dismiss a server that has failed", "", ("Live",), True),
    Action("b", "Bench.run", "bench", "Run the benchmark", "", ("Live", "Bench"), True),
    Action("B", "Bench.quick", "A/B", "Quick A/B of the staged edits", "", ("Profile", "Bench"), True),
    Action("p", "Probe.run", "probe", "Run the allreduce probe", "", ("Live", "Probe"), True),
    Action("D", "Runs.diff_servers", "diff nodes", "Compare with another node's server, a run or a log file"),
    Action("u", "Runs.stage_last_good", "last good", "Stage the last good run", "", ("Live",), True),
    Action(
        "o",
        "Profile.choose",
        "profile",
        "Open a profile, or make one from an example, a command or the server",
        "",
        ("Profile",),
        True,
    ),
    Action("E", "Profile.open_editor", "$EDITOR", "Edit the profile in $EDITOR", changes=True),
    Action("]", "session.next_node", "next node", "Go to the next node", "", ("Live",), when="has_many"),
    Action("[", "session.previous_node", "previous node", "Go to the previous node", when="has_many"),
    Action(
        "s", "session.next_server", "next server", "Go to the node's next server", "", ("Live",), when="has_servers"
    ),
    Action("r", "session.reconnect", "reconnect", "Connect again now", "", PANES, when="is_cut_off"),
    Action(
        "c",
        "app.copy_report",
        "copy",
        "Save and copy a redacted report of this pane",
        "",
        ("Live", "Log", "Bench", "Probe"),
    ),
    Action("!", "alerts.show_all", "alerts", "List the alerts of the last week"),
    Action("f", "app.freeze", "freeze", "Freeze the screen, to select text"),
    Action("t", "app.switch_theme", "theme", "Switch between dark and light"),
    Action(":", "app.show_palette", "commands", "Search all commands", "", PANES),
    Action("?", "app.show_help", "help", "Show the keys"),
    Action("q", "app.leave", "quit", "Quit; servers keep running"),
]


def key_name(key: str) -> str:
    return {"escape": "esc"}.get(key, key)
