"""Nodes in memory, with the real fleets that reach them. Only the operator's profiles are files."""

import tomlkit

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.spec import NodeSpec
from tests.support.memory.node import COMMAND, MODEL, PORT, MemoryNode


class Cluster:
    """The nodes `local`, `a` and `b`. `fleet` is the operator's, and `open_fleet` gives another console's."""

    def __init__(self, config_dir):
        self.config_dir = config_dir
        self.nodes = {name: MemoryNode(name) for name in ("local", "a", "b")}
        self.local = self.nodes["local"]
        self._fleets = []
        self.fleet = self.open_fleet()

    def open_fleet(self, readonly=False, user=None):
        specs = {name: NodeSpec(name) for name in self.nodes}
        self._fleets.append(Fleet(self.config_dir, readonly=readonly, specs=specs, open_pipe=self._open_pipe))
        if user:
            self._fleets[-1].user = user
        return self._fleets[-1]

    async def _open_pipe(self, spec):
        return self.nodes[spec.name].open_pipe()

    def profile(self, name="llm", flags=None, **keys):
        flags = {"model-path": MODEL, "port": PORT, **(flags or {})}
        folder = self.config_dir / "profiles"
        folder.mkdir(exist_ok=True)
        document = {"engine": "sglang", "command": COMMAND, **keys, "flags": flags}
        (folder / f"{name}.toml").write_text(tomlkit.dumps(document))

    async def drop_link(self, name="local"):
        """Returns once `fleet` has noticed."""
        self.nodes[name].drop_link()
        await self.fleet.node(name).until(lambda state: state.error)

    def restore_link(self, name="local"):
        self.nodes[name].is_reachable = True
        self.fleet.node(name).reconnect()

    async def close(self):
        for fleet in self._fleets:
            await fleet.close()
        for node in self.nodes.values():
            node.kill_keepers()
        faults = [fault for node in self.nodes.values() for fault in node.faults]
        if faults:
            raise faults[0]
