"""The one table of keys. The bindings, the footer, the help and the command palette all come from it."""

from dataclasses import dataclass
from typing import Literal, get_args

from textual.binding import Binding, BindingType

PaneName = Literal["Servers", "Live", "Profile", "Log", "Runs", "Bench", "Probe", "History"]
PANES: tuple[PaneName, ...] = get_args(PaneName)
"""In the order of their number keys."""
_NAMES = {
    "escape": "esc",
    "left": "←",
    "right": "→",
    "slash": "/",
    "minus": "-",
    "plus": "+",
    "colon": ":",
    "question_mark": "?",
    "exclamation_mark": "!",
    "left_square_bracket": "[",
    "right_square_bracket": "]",
}


@dataclass(frozen=True)
class Key:
    key: str
    """As Textual names it."""
    action: str
    """A method `action_...` of its pane, or of the main screen."""
    label: str
    help: str
    changes: bool = False
    """Refused in a read-only console."""
    needs_shell: bool = False
    """Refused for a URL, which can only be watched, asked and benchmarked."""
    priority: bool = False
    """It wins over a pane's own key."""

    @property
    def name(self) -> str:
        return key_name(self.key)


def key_name(key: str) -> str:
    return _NAMES.get(key, key)


def _change(key: str, action: str, label: str, help: str) -> Key:
    """A key that changes a server or a profile."""
    return Key(key, action, label, help, changes=True, needs_shell=True)


EVERYWHERE = (
    _change("R", "restart", "restart", "Start, restart or switch to the profile in view; shows a plan first"),
    _change("X", "stop", "stop", "Stop the server (shows a plan first) or dismiss a failed one"),
    _change("G", "go_back", "go back", "Restart a failed server with the settings of its last good run"),
    _change("H", "hold", "hold", "Hold the server, so that others cannot change it; release a hold"),
    Key("C", "connect", "connect", "Show how to connect, forward the port, and try a prompt"),
    _change("e", "edit_profile", "edit", "Edit the profile's flags"),
    _change("w", "save_profile", "save", "Save the staged edits: write them to the profile"),
    _change("W", "save_profile_as", "save as", "Save the profile under a new name"),
    _change("U", "undo", "undo", "Undo the last staged edit"),
    _change("u", "stage_last_good", "last good", "Stage the settings of the last good run"),
    _change(
        "o",
        "open_profile",
        "open profile",
        "Open a profile, or make one from a model, an example, a command or the server",
    ),
    _change("E", "open_editor", "$EDITOR", "Edit the profile in $EDITOR"),
    Key("d", "diff_last_good", "diff", "Compare with the last good run", needs_shell=True),
    Key("D", "diff_other", "diff other", "Compare with another server, a run or a log file", needs_shell=True),
    Key("b", "benchmark", "bench", "Run the benchmark", changes=True),
    _change("B", "quick_comparison", "A/B", "Quick A/B of the staged edits; run the queued trials"),
    _change("Q", "queue_trial", "queue", "Queue the staged edits as one trial"),
    _change("V", "check_answers", "check answers", "Compare the server's answers with the baseline run's"),
    _change("p", "probe", "probe", "Run the allreduce probe"),
    Key("escape", "cancel_job", "cancel", "Cancel the benchmark, comparison or probe, on its own pane", priority=True),
    Key("right_square_bracket", "next_node", "next node", "Go to the next node"),
    Key("left_square_bracket", "previous_node", "previous node", "Go to the previous node"),
    Key("s", "next_server", "next server", "Go to the node's next server"),
    Key("r", "reconnect", "reconnect", "Reconnect to the node now"),
    Key("c", "save_report", "copy", "Save and copy a redacted report of this pane"),
    Key("exclamation_mark", "show_alerts", "alerts", "List the alerts of the last week"),
    Key("f", "freeze", "freeze", "Freeze the screen until the next key"),
    Key("t", "switch_theme", "theme", "Switch between dark and light"),
    Key("colon", "show_palette", "commands", "Search all commands"),
    Key("question_mark", "show_help", "help", "Show the keys"),
    Key("q", "leave", "quit", "Quit; servers keep running"),
)
OF_PANE: dict[PaneName, tuple[Key, ...]] = {
    "Servers": (
        Key("enter", "open_server", "open", "Open the highlighted server or profile"),
        Key("slash", "filter_servers", "filter", "Filter the table"),
        Key("S", "sort_servers", "sort", "Sort by the next column"),
        Key("escape", "leave_servers", "back", "Clear the filter, or go back to Live"),
    ),
    "Live": (
        _change("enter", "stage_fix", "stage fix", "Stage the highlighted fix, or the edit that eases a bottleneck"),
        Key("l", "show_error", "log here", "Show the failure's first line in the log"),
        Key("z", "zoom", "zoom GPUs", "Give the GPUs the whole pane"),
        Key("S", "show_stacks", "stacks", "Show each rank's Python stack (needs py-spy)", needs_shell=True),
        Key("escape", "leave_live", "close", "Close the zoom or a rolled-back failure; else show all servers"),
    ),
    "Profile": (
        _change("e", "edit_value", "edit", "Edit the value"),
        _change("enter", "edit_value", "edit", "Edit the value"),
        _change("space", "toggle_switch", "toggle", "Toggle a switch"),
        _change("a", "add_flag", "add", "Add a flag or a variable"),
        _change("x", "unset_flag", "unset", "Unset the flag"),
        Key("v", "show_defaults", "defaults", "Show or hide the engine's defaults"),
        Key("slash", "filter_flags", "filter", "Filter the flags"),
        Key("escape", "clear_filter", "clear filter", "Clear the filter"),
    ),
    "Log": (
        Key("slash", "search_log", "search", "Search the log"),
        Key("n", "next_match", "next", "Go to the next match"),
        Key("N", "previous_match", "previous", "Go to the previous match"),
        Key("l", "first_error", "first error", "Go to the first error"),
        Key("T", "go_to_time", "time", "Go to a time"),
        Key("v", "show_all_lines", "all lines", "Show each rank's lines, and polling and rate lines"),
        Key("end", "follow", "follow", "Follow the end of the log"),
        Key("enter", "open_line", "open", "Show the whole line, or load a part that was left out"),
        Key("escape", "leave_log", "back", "Clear the search, or leave a past run's log"),
    ),
    "Runs": (
        Key("enter", "open_run", "open", "Open the run"),
        Key("d", "diff_run", "diff", "Compare with the baseline, else with the run before"),
        _change("u", "stage_run", "stage", "Stage this run's settings on its profile"),
        _change("m", "mark_baseline", "baseline", "Mark or unmark the baseline"),
        _change("n", "add_note", "note", "Add a note"),
        Key("a", "show_whole_node", "whole node", "Show the runs of the whole node, or of this server"),
        _change("P", "prune", "prune", "Remove old runs"),
        _change("L", "cap_log", "cap log", "Cap the run's log, keeping the launch and the latest part"),
    ),
    "Bench": (
        Key("enter", "choose_preset", "presets", "Choose a preset and run it", changes=True),
        Key("e", "choose_concurrency", "concurrency", "Choose the concurrency and run", changes=True),
        Key("i", "choose_workload", "workload", "Choose what to send: lengths, a file, or like this run's traffic"),
        Key("L", "set_limits", "limits", "Set the latency limits, and check the last benchmark against them"),
        Key("O", "choose_rates", "open loop", "Benchmark at given request rates, with random arrivals", changes=True),
        Key("m", "find_capacity", "capacity", "Find the highest load that meets the latency limits", changes=True),
        _change("T", "tune", "tune", "Tune: try set-ups that servedeck chooses, and confirm the best"),
        _change("u", "stage_row", "stage", "Stage the highlighted set-up"),
        _change("K", "keep_row", "keep", "Keep the highlighted set-up: write it to the profile"),
        _change("F", "full_comparison", "confirm", "Full A/B of the set-up or the staged edits: four launches a side"),
        Key("d", "diff_row", "diff", "Compare the set-up's last run with the profile's", needs_shell=True),
        Key("c", "copy_row", "copy command", "Copy the command that launches the set-up"),
        Key(
            "a",
            "show_answers",
            "answers",
            "Show where the set-up's answers differ, and offer to accept them",
            needs_shell=True,
        ),
        _change("x", "hide_row", "hide", "Hide or unhide the set-up; take a trial off the queue"),
        Key("v", "show_hidden", "show hidden", "Show the hidden rows too"),
        Key("n", "next_workload", "next workload", "Show the table for the next workload"),
        Key("M", "export_table", "Markdown", "Save and copy the table as Markdown, with the last result"),
        Key("z", "zoom_result", "zoom", "Give the last result the whole pane"),
        _change("A", "back_to_profile", "run as saved", "Restart with the profile as it is saved"),
    ),
    "Probe": (
        _change("enter", "stage_winner", "stage winner", "Stage the winning NCCL setting"),
        _change("v", "compare_settings", "variants", "Compare NCCL settings"),
        _change("P", "probe_pairs", "pairs", "Probe every pair of GPUs"),
    ),
    "History": (
        Key("left", "earlier", "earlier", "Move the cursor back in time"),
        Key("right", "later", "later", "Move the cursor forward in time"),
        Key("minus", "longer_span", "longer", "Show a longer span, up to 30 days"),
        Key("plus", "shorter_span", "shorter", "Show a shorter span, down to 15 minutes"),
        Key("N", "previous_event", "previous event", "Go to the previous launch, alert or benchmark"),
        Key("n", "next_event", "next event", "Go to the next launch, alert or benchmark"),
        Key("enter", "open_log", "log", "Open the log at the cursor's time"),
        Key("v", "other_charts", "other charts", "Show the other two charts, on a small screen"),
        Key("end", "go_to_now", "now", "Go to the present"),
    ),
}
FOOTER: dict[PaneName, str] = {
    "Servers": "enter R X / S H W o",
    "Live": "enter G l esc R e X C b d u H s ] p z c V",
    "Profile": "esc e space a x R w B Q / v U W o",
    "Log": "/ n l v end T enter esc c",
    "Runs": "enter d u a m n R P",
    "Bench": "B K F u A b m T i L O c a d M n x v z enter e V",
    "Probe": "enter p v P c",
    "History": "← → - + enter N n v end",
}
"""The keys that each pane's footer offers, as far as there is room."""
BY_ACTION = {key.action: key for keys in (EVERYWHERE, *OF_PANE.values()) for key in keys}


def bindings(keys: tuple[Key, ...]) -> list[BindingType]:
    return [Binding(key.key, key.action, key.label, tooltip=key.help, priority=key.priority) for key in keys]


def keys_on(pane: PaneName) -> list[Key]:
    """A pane's own keys, then the general ones that they do not override."""
    own = OF_PANE[pane]
    taken = {key.key for key in own}
    return [*own, *(key for key in EVERYWHERE if key.priority or key.key not in taken)]
