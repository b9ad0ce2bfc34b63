"""Each command with the module that holds it."""

COMMANDS = {
    "console": "console",
    "demo": "console",
    "status": "status",
    "doctor": "status",
    "up": "up",
    "check": "servers",
    "down": "servers",
    "wait": "servers",
    "logs": "servers",
    "explain": "explain",
    "runs": "runs",
    "diff": "runs",
    "prune": "runs",
    "profile": "profiles",
    "bench": "bench_command",
    "ab": "bench_command",
    "probe": "probe_command",
}
