"""Tells a GPU's generation from its name, where that decides which kernels SGLang uses."""

import re

_HOPPER = re.compile(r"\bG?H\d{2,3}\b")


def is_hopper(gpu_name: str) -> bool:
    """Such as an H100, H20 or GH200. These are the GPUs that the fa3 attention backend is made for."""
    return bool(_HOPPER.search(gpu_name))
