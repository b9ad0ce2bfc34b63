"""The records of the demo's earlier launches, as their keepers would have written them."""

import os
from dataclasses import dataclass
from pathlib import Path

from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import parts
from servedeck.backends.agent.store.records import Records
from servedeck.backends.demo import sglang_launch
from servedeck.backends.demo.past_night import write_night
from servedeck.backends.demo.simulated_launch import Counters, Launch
from servedeck.backends.demo.simulated_nvml import SimulatedNode
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.operations.alerting import alerting_of
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.protocol import variables
from servedeck.backends.protocol.codec import decode
from servedeck.backends.protocol.facts import CodeFacts, Facts, GpuFacts, HardwareFacts
from servedeck.backends.protocol.records import RunRecord, RunStatus, StoredProfile

SERVED_S = 200


@dataclass(frozen=True)
class PastRuns:
    """Writes SGLang runs into one simulated node's state folder."""

    node: NodeSpec
    hardware: SimulatedNode
    home: Path
    env: dict[str, str]
    code: CodeFacts | None

    def write(
        self, number: int, draft: Draft, edits: list[str], began: float, served_until: float | None = None
    ) -> Launch:
        """With `served_until`, it also has a recorded history."""
        spec = server_specs(draft.profile, None, {})[0]
        argv = [str(word) for word in spec.argv()]
        flags = vars(sglang_launch.parse_flags(argv[3:]))
        now = began
        launch = sglang_launch.SGLangLaunch(flags, {}, self.hardware.gpu_mib / 1024, lambda: now, home=self.home)
        log = ""
        for step in launch.steps():
            now += step.seconds
            log += step.text
        record = RunRecord(
            engine="sglang",
            port=spec.port,
            name=draft.name,
            profile=decode(StoredProfile, draft.profile.document()),
            edits=edits,
            run=number,
            argv=argv,
            env=variables.shown(self.env | {name: str(value) for name, value in draft.profile.env.items()}),
            cwd=str(self.home),
            user="ops",
            started=began,
        )
        if launch.failed:
            status = RunStatus(spec.port, procs.boot_id(), launched=began, ended=now, exit=1)
        else:
            ended = served_until or now + SERVED_S
            status = RunStatus(spec.port, procs.boot_id(), launched=began, ready_at=now, ended=ended, exit=0)
        model = facts.model(flags["model_path"], {}, str(self.home))
        records = Records(self.node.state_dir)
        records.write(number, parts.RUN, record)
        records.write(number, parts.STATUS, status)
        records.write(number, parts.FACTS, Facts(self.code, {"model": model}, self._hardware_facts()))
        if served_until and draft.file:
            for period in write_night(records, record, self.hardware, alerting_of(draft.file).limits):
                now = period.start
                running, queued = round(period.running or 0), round(period.queued or 0)
                counters = Counters(running=running, queued=queued, kv_usage=period.kv_usage)
                log += launch.rate_line(counters, (period.counts.decode_tokens or 0) / period.seconds)
        Path(records.log_path(number)).write_text(log)
        return launch

    def _hardware_facts(self) -> HardwareFacts:
        gpus = [
            GpuFacts(self.hardware.gpu_mib, index, f"GPU-simulated-{self.node.name}-{index}", self.hardware.gpu_name)
            for index in range(self.hardware.gpu_count)
        ]
        return HardwareFacts(gpus, driver="simulated", kernel=os.uname().release, cpus=os.cpu_count())
