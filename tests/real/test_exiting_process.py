"""A process that exits while it is examined gets no record, since its owner may have been missed."""

import pytest

from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.servers import adopting
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store.records import Records
from servedeck.backends.engines.registry import ENGINES


@pytest.mark.parametrize(("is_exiting", "runs"), [(False, [1]), (True, [])])
def test_only_a_process_that_still_has_its_command_line_is_adopted(box, tmp_path, monkeypatch, is_exiting, runs):
    monkeypatch.setenv(procs.SCOPE_VARIABLE, box.env[procs.SCOPE_VARIABLE])
    box.by_hand()
    examine = adopting.examine

    def examine_and_then_exit(*arguments):
        found = examine(*arguments)
        if is_exiting:  # the kernel has freed its memory, and it is not yet a zombie
            monkeypatch.setattr(procs, "argv", lambda pid: [])
        return found

    monkeypatch.setattr(adopting, "examine", examine_and_then_exit)
    records = Records(str(tmp_path / "records"))
    Servers({"sglang": ENGINES["sglang"].traits}, records, Gpus(), readonly=False).refresh()
    assert records.numbers() == runs
