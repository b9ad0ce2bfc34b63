"""SGLang's graph settings, which its log and its API give in the same shape. This file is sent to the node."""

from __future__ import annotations

from servedeck.backends.protocol.engines import Settings


def graph_settings(flags: Settings) -> Settings:
    """From 0.5.23 the resolved graph settings are nested, and the flat ones are only inputs."""
    config = flags.get("cuda_graph_config")
    if not isinstance(config, dict):
        return {}
    derived = {}
    for phase, settings in config.items():
        for key in ("backend", "max_bs"):
            if isinstance(settings, dict) and key in settings:
                derived[f"cuda_graph_{key}_{phase}"] = settings[key]
    return derived
