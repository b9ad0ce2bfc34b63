"""The NCCL settings that a probe can compare, and which of them would change nothing."""

import re

from servedeck.profiles.errors import InputError

VARIANTS = ({"NCCL_P2P_LEVEL": "SYS"}, {"NCCL_P2P_DISABLE": "1"}, {"NCCL_PROTO": "LL"}, {"NCCL_MIN_NCHANNELS": "8"})
_RISKS = {
    ("NCCL_P2P_LEVEL", "SYS"): "NCCL_P2P_LEVEL=SYS hangs some machines, whose GPUs may then need a reset.",
    ("NCCL_P2P_DISABLE", "0"): "P2P is often disabled because it hangs, and the GPUs may then need a reset.",
    ("NCCL_PROTO", "LL128"): "Forcing NCCL_PROTO=LL128 over PCIe can corrupt data.",
}
_P2P_VARIABLES = {"NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE"}
_ASSIGNMENT = re.compile(r"(?:^|[ ,])(?:env\.)?([A-Z_][A-Z0-9_]*)=(\S*?)(?=$|[ ,]+(?:env\.)?[A-Z_][A-Z0-9_]*=)")


def parse_variant(text: str) -> dict[str, str]:
    variables = dict(_ASSIGNMENT.findall(text.strip()))
    if not variables:
        raise InputError(f"{text!r} is not a variant.", "Write NAME=VALUE, or several with spaces between.")
    return variables


def variant_text(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


def risks(variants: tuple[dict[str, str], ...]) -> list[str]:
    return [risk for (name, value), risk in _RISKS.items() if any(env.get(name) == value for env in variants)]


def why_no_effect(
    variant: dict[str, str], before: dict[str, str], after: dict[str, str], has_p2p: bool = True
) -> str | None:
    """`before` and `after` are the ranks' variables, the engine's own included, without the variant and with it."""
    changed = {name for name in after if after[name] != before.get(name)}
    if not changed:
        overridden = [name for name in variant if after[name] != variant[name]]
        return f"the engine sets {overridden[0]} itself" if overridden else "it is set already"
    if changed <= _P2P_VARIABLES and not has_p2p:
        return "the driver reports no P2P between these GPUs"
    if changed == {"NCCL_P2P_LEVEL"} and after.get("NCCL_P2P_DISABLE") == "1":
        return "NCCL_P2P_DISABLE=1 overrides it. Add NCCL_P2P_DISABLE=0 to the variant to try it"
    return None


def variants_to_offer(env: dict[str, str]) -> list[dict[str, str]]:
    """The built-in variants, without those that would change nothing for a server with these variables."""
    return [variant for variant in VARIANTS if not why_no_effect(variant, env, env | variant)]
