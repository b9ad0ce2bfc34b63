"""Phrases that several warnings share."""


def first_few(texts: list[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    named = ", ".join(texts[:most])
    return f"{named} and {len(texts) - most} more" if len(texts) > most else named
