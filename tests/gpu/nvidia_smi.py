"""The GPUs as NVIDIA's own tool sees them."""

import csv
import shutil
import subprocess
from dataclasses import dataclass

QUERY = "--query-gpu=uuid,name,driver_version,memory.used,memory.total"


@dataclass(frozen=True)
class Gpu:
    """One row of nvidia-smi."""

    uuid: str
    name: str
    driver: str
    used_mib: int
    total_mib: int


def read_gpus():
    """Empty where there is no driver."""
    if not shutil.which("nvidia-smi"):
        return []
    result = subprocess.run(
        ["nvidia-smi", QUERY, "--format=csv,noheader,nounits"], capture_output=True, text=True, timeout=60
    )
    if result.returncode != 0:
        return []
    gpus = []
    for uuid, name, driver, used, total in csv.reader(result.stdout.splitlines(), skipinitialspace=True):
        # A GPU that shares the host's memory says [N/A], and has nothing for these checks to compare.
        if used.isdigit() and total.isdigit():
            gpus.append(Gpu(uuid, name, driver, int(used), int(total)))
    return gpus
