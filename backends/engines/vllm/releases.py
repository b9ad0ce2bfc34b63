"""The releases in which vLLM changed how it shares out a GPU's memory."""

EXTENSIBLE_CACHE = (0, 34)
"""From here on the cache takes what graph capture has left, and an unset share is the whole GPU."""
HIGHER_DEFAULT_SHARE = (0, 20)
OLD_DEFAULT_SHARE = 0.9
DEFAULT_SHARE = 0.92
"""Without the extensible cache."""
