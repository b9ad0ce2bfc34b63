"""The edits that correct a flag which the installed engine would refuse."""

from servedeck.backends.engines.catalog import Catalog
from servedeck.backends.operations.server_specs import ServerSpec
from servedeck.backends.protocol.masking import is_secret_flag, mask_text
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.edits import Edit


def flag_fix(spec: ServerSpec, catalog: Catalog, name: str) -> Fix | None:
    """None if only the value is wrong, or if the flag is in the engine's config file, which no edit can change."""
    flag = catalog.find(name)
    if (flag and not flag.removed) or name not in spec.flags:
        return None
    title = spec.engine.title
    if successor := spec.engine.flags.successor(name, catalog):
        why = f"This version of {title} has that in place of {name}."
        not_yet_set = [other for other in successor.split() if other not in spec.flags]
        return _replacement(spec, catalog, name, not_yet_set, why)
    if flag:
        return Fix((f"{name}=",), f"This version of {title} no longer has it.")
    meant = [candidate.name for candidate in catalog.candidates(name)] or catalog.closest(name)[:1]
    if len(meant) == 1:
        return _replacement(spec, catalog, name, meant, f"It is the closest flag that this {title} has.")
    return None if meant else Fix((f"{name}=",), f"This {title} has no such flag.")


def _replacement(spec: ServerSpec, catalog: Catalog, name: str, others: list[str], why: str) -> Fix | None:
    """Replaces a flag with `others`. Each gets the old value, unless it comes with its own."""
    edits = [f"{name}="]
    for other in others:
        if "=" in other:
            edits.append(other)
        else:
            edit = str(Edit("flags", other, spec.flags[name]))
            if is_secret_flag(name) or is_secret_flag(other) or mask_text(edit) != edit:
                return None
            flag = catalog.find(other)
            if flag is None or flag.removed or flag.objection(spec.flags[name]):
                return None
            edits.append(edit)
    return Fix(tuple(edits), why)
