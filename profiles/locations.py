"""Where the operator's own files live. Asking for a path creates nothing."""

from pathlib import Path

import platformdirs

EXAMPLES = Path(__file__).parent / "examples"


def config_dir() -> Path:
    return platformdirs.user_config_path("servedeck")


def state_dir() -> Path:
    return platformdirs.user_state_path("servedeck")
