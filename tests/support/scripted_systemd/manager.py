"""Holds the units of both scopes, and answers on the socket `bus` in its working folder until its input ends."""

import asyncio
import contextlib
import fnmatch
import json
import os
import pwd
import sys
from pathlib import Path

import journal
import processes
import properties
import unit as units
from service import Service

REASONS = {
    "resources": "of unavailable resources or another system error",
    "start-limit-hit": "start of the service was attempted too often",
}


class Refusal(Exception):
    """The message, and the client's exit status."""


class Manager:
    def __init__(self, scope, folder, environment):
        self.scope, self.folder, self.environment, self.services = scope, folder, environment, {}

    def service(self, name):
        found = self.services.get(name)
        if not found or (found.unit.is_transient and found.state[0] == "inactive"):
            found = self.services[name] = Service(name, self.scope, units.Unit("not-found"), self.environment)
        return found

    def matching(self, patterns):
        """A pattern finds only the units in memory, which an inactive one is not."""
        in_memory = sorted(name for name, service in self.services.items() if service.state[0] != "inactive")
        names = [fnmatch.filter(in_memory, each) if set(each) & set("*?[") else [each] for each in patterns]
        return [self.service(name) for found in names for name in found]

    def needs_reload(self, service):
        return not service.unit.is_transient and units.read_files(self.folder, service.name) != service.unit.files

    def startable(self, verb, name):
        service = self.service(name)
        if service.unit.load_state == "not-found":
            raise Refusal(f"Failed to {verb} {name}: Unit {name} not found.", 5)
        if service.unit.load_state == "bad-setting":
            raise Refusal(f"Failed to {verb} {name}: Unit {name} has a bad unit file setting.", 1)
        return service

    async def daemon_reload(self):
        for name in {*self.services, *(path.name for path in Path(self.folder).glob("*.service"))}:
            if not self.service(name).unit.is_transient:
                self.service(name).unit = units.load(self.folder, name, self.environment)

    async def start(self, name):
        service = self.startable("start", name)
        if not await service.start():
            reason = REASONS.get(service.result, "the control process exited with error code")
            raise Refusal(f"Job for {name} failed because {reason}.", 1)

    async def stop(self, name):
        service = self.service(name)
        if service.unit.load_state == "not-found" and not service.is_alive:
            raise Refusal(f"Failed to stop {name}: Unit {name} not loaded.", 5)
        await service.stop()

    async def restart(self, name):
        service = self.startable("restart", name)
        starts = service.starts
        await service.stop()
        service.starts = starts
        if service.unit.is_transient:
            await service.start()
        else:
            await self.start(name)

    async def reset_failed(self, name):
        if self.service(name).state[0] == "inactive" and "*" not in name:
            raise Refusal(f"Failed to reset failed state of unit {name}: Unit {name} not loaded.", 1)
        for service in self.matching([name]):
            service.starts, service.restarts, service.result = [], 0, "success"
            if not service.is_alive:
                service.forget()

    async def run(self, name, argv, environment, is_collected):
        service = self.service(name)
        if service.unit.load_state != "not-found":
            reason = f"Unit {name} was already loaded or has a fragment file."
            raise Refusal(f"Failed to start transient service unit: {reason}", 1)
        files = {f"{self.environment['XDG_RUNTIME_DIR']}/systemd/transient/{name}": ""}
        service.unit = units.Unit(
            "loaded", files, [units.Command(argv)], environment, is_transient=True, is_collected=is_collected
        )
        await service.start()

    async def show(self, *patterns):
        return [properties.of(service, self.needs_reload(service)) for service in self.matching(patterns)]

    async def show_environment(self):
        return self.environment


async def main(folders, environment):
    user = pwd.getpwuid(os.getuid()).pw_name
    environment = {**environment, "LOGNAME": user, "USER": user, "PATH": processes.PATH}
    managers = {scope: Manager(scope, folder, environment) for scope, folder in folders.items()}

    async def answer(reader, writer):
        scope, verb, arguments = json.loads(await reader.readline())
        try:
            reply = {"value": await getattr(managers[scope], verb.replace("-", "_"))(*arguments)}
        except Refusal as refusal:
            reply = {"refusal": refusal.args}
        with contextlib.closing(writer):
            writer.write(json.dumps(reply).encode() + b"\n")

    Path(journal.FILE).touch()
    Path("/proc/self/comm").write_text("systemd")
    await asyncio.start_unix_server(answer, "bus", limit=2**22)
    input_ended = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, input_ended.set)
    print("ready", flush=True)
    await input_ended.wait()
    for manager in managers.values():
        for service in manager.services.values():
            service.kill()
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
