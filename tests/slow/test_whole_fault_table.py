"""The cells of the table of faults that CI has no time for."""

import pytest

from tests.support.fault_node import FaultNode
from tests.support.faults import IN_CI, TABLE, strike


@pytest.mark.parametrize(("fault", "step"), [cell for cell in TABLE if cell not in IN_CI])
def test_a_failing_restart_that_meets_a_fault(box, fault, step):
    strike(FaultNode(box, small_disk=fault.startswith("disk")), fault, step, "crash")
