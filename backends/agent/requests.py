"""What the agent can be asked. The heavier modules are compiled only when they are first needed."""

from __future__ import annotations

import contextlib
import json
import re
import threading
import time
from typing import Any, Callable, Iterator

from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.boot import Bundle
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.common import CHANGING, WITHHELD, Json
from servedeck.backends.agent.context import Context
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.handlers import table
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.logs import files as logs
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.servers.watching import Watch
from servedeck.backends.agent.store import activity, history, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.codec import decode, encode
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import Mask


class Requests:
    def __init__(self, sources: Bundle, settings: Json, send: Callable[[Json], None]) -> None:
        self.sources = sources
        self.settings = settings
        self.send = send
        self.records = Records(settings["state_dir"])
        self.gpus = Gpus()
        self.servers = Servers(settings["engines"], self.records, self.gpus, settings["readonly"])
        self.watches: dict[str, Watch] = {}
        self.wake = threading.Event()
        self._with_children: list[object] = []

    def dispatch(self, op: str, call: Call[Json], arguments: Json) -> Any:
        if op[0].isupper():
            handler = table.find(op)
            if self.settings["readonly"] and handler.operation.changes:
                raise AgentError("This console is read-only.", "refused")
            context = Context(self.records, self.gpus, self.sources, self.settings["user"], self)
            typed_call: Call[Any] = Call(lambda progress: call.progress(encode(progress)))
            typed_call.cancelled = call.cancelled
            return encode(handler.function(context, decode(handler.operation, arguments), typed_call))
        if self.settings["readonly"] and op in CHANGING:
            raise AgentError("This console is read-only.", "refused")
        return getattr(self, f"op_{op}")(call, **arguments)

    def forget_watches(self, servers: Json) -> None:
        for key in [key for key in list(self.watches) if key not in servers and key != "url"]:
            self.watches.pop(key).stop()

    @contextlib.contextmanager
    def _children(self) -> Iterator[None]:
        """Work that the agent must see through before it exits."""
        self._with_children.append(None)
        try:
            yield
        finally:
            self._with_children.pop()

    def wait_for_children(self) -> None:
        deadline = time.monotonic() + 10
        while self._with_children and time.monotonic() < deadline:
            time.sleep(0.05)

    def _endpoint(self, target: Json) -> api.Endpoint:
        if "url" in target:
            return api.Endpoint(**target["url"])
        server = self.servers.get(target["server"])
        reach = self.servers.reach(server)
        if reach.unproved:
            raise AgentError(
                f"No request is sent to port {server['port']}, which cannot be proved to be this server's: "
                f"{reach.unproved}. To measure it, give its URL in place of the node.",
                "refused",
            )
        if reach.endpoint is None:
            raise AgentError(f"The server is not listening on port {server['port']}.")
        return reach.endpoint

    def _secrets(self, target: Json) -> list[Mask]:
        if "url" in target:
            return [target["url"]["key"]]
        return self.servers.secrets(self.servers.get(target["server"])).masks

    def op_refresh(self, call: Call[Json]) -> None:
        return None

    def op_recall(self, call: Call[Json], name: str | None, port: int | None) -> None:
        with self.servers.lock:
            self.servers.listing.recall(name, port)

    def op_watch(self, call: Call[Json], **request: Any) -> None:
        previous = self.watches.pop(request["server"], None)
        if previous:
            previous.stop()
        watch = self.watches[request["server"]] = Watch(self.servers, request, self.send, self.wake)
        watch.start()

    def op_http(self, call: Call[Json], target: Json, path: str, timeout: float) -> Json:
        status, content = api.request(self._endpoint(target), path, timeout=timeout)
        text, secrets = content.decode(errors="replace"), self._secrets(target)
        try:
            text = json.dumps(masking.mask_json(json.loads(text), secrets))
        except (ValueError, RecursionError):
            text = masking.mask_text(text, secrets)
        return {"status": status, "text": text}

    def op_verify(self, call: Call[Json], target: Json, check: Json, timeout: float) -> str | None:
        """Says so if the server is only slow; any other failure is an error."""
        try:
            api.verify(self._endpoint(target), check, timeout)
        except api.NoAnswerError as error:
            return str(error)
        return None

    def op_poll(self, call: Call[Json], target: Json, routes: list[Json]) -> Json | None:
        from servedeck.backends.agent.server_api.polling import Poller

        return Poller(routes).poll(self._endpoint(target))

    def _log(self, server: str | None, run: int | None) -> tuple[str | None, list[Mask], bool]:
        if run is not None and run_secrets.is_withheld(self.records, run):
            raise AgentError(f"Run {run} is another user's: {WITHHELD}.", "refused")
        if server is None and run is not None:
            history.require_run(self.records, run)
            return history.log_path(self.records, run), run_secrets.load(self.records, run).masks, True
        found, watch = self.servers.get(server or ""), self.watches.get(server or "")
        return found["log"] or (watch.log if watch else None), self.servers.secrets(found).masks, not found["alive"]

    def op_log_range(
        self, call: Call[Json], server: str | None, run: int | None, start: int, end: int | None, backwards: bool
    ) -> Json:
        path, masks, finished = self._log(server, run)
        return history.masked([logs.read_range(path, start, end, backwards, finished)], masks)[0]

    def op_log_search(
        self, call: Call[Json], server: str | None, run: int | None, text: str, start: int, end: int
    ) -> Any:
        path, masks, _ = self._log(server, run)
        found = history.masked(logs.search(path, text, start, end), masks)
        return [piece for piece in found if text.lower() in piece["text"].lower()]

    def op_log_digest(self, call: Call[Json], run: int) -> list[Json]:
        return history.digest(self.records, self.settings["engines"], run)

    def op_stacks(self, call: Call[Json], server: str, python: str) -> list[Json]:
        found = self.servers.get(server)
        spy = facts.find_py_spy([python])
        if not spy:
            raise AgentError("py-spy is not on this node. Install it beside the server's Python: pip install py-spy.")
        pattern = self.settings["engines"][found["record"]["engine"]]["worker"]
        ranks = [m for m in found["members"] if pattern and re.match(pattern, m["title"])] or found["members"][:1]
        dumps = [run_command([spy, "dump", "--nonblocking", "--pid", str(rank["pid"])], 15)[1] for rank in ranks]
        secrets = self.servers.secrets(found).masks
        return [{**rank, "stack": masking.mask_text(dump, secrets)} for rank, dump in zip(ranks, dumps)]

    def op_runs(self, call: Call[Json], salt: str, limit: int, before: int | None, where: Json) -> Json:
        return history.find(self.records, salt, limit, before, where)

    def op_skipped_files(self, call: Call[Json]) -> dict[str, str]:
        return dict(self.records.skipped)

    def op_mark_imported(self, call: Call[Json], run: int, name: str) -> None:
        history.mark_imported(self.records, run, name)

    def op_forget_inherited(self, call: Call[Json], run: int) -> None:
        from servedeck.backends.agent.launchers import snapshots

        run_secrets.forget_inherited(self.records, run)
        snapshots.discard(self.records, run)

    def op_run(self, call: Call[Json], run: int, salt: str) -> Json:
        server = self.servers.current.get(f"run-{run}")
        facts = self.servers.facts(server) if server else None
        described = history.describe(self.records, run, salt)
        return {**described, "facts": described["facts"] or facts}

    def op_annotate(self, call: Call[Json], run: int, part: str, fields: Json) -> None:
        history.annotate(self.records, run, part, fields)

    def op_set_baseline(self, call: Call[Json], run: int | None) -> None:
        self.records.save(self.records.path("baseline.json"), {"run": run})

    def op_disk_use(self, call: Call[Json]) -> int:
        return history.disk_use(self.records)

    def op_prune(self, call: Call[Json], keep: int, confirmed: list[int] | None) -> list[int]:
        old = history.prune(self.records, keep, confirmed)
        if old and confirmed:
            activity.log(self.records, self.settings["user"], f"pruned {len(old)} of the runs {old[0]} to {old[-1]}")
        return old

    def op_inspect(self, call: Call[Json], launch: Json) -> Json:
        from servedeck.backends.agent.launchers import launching

        return launching.inspect(self.records, self.settings["engines"], launch)

    def op_read_config(self, call: Call[Json], path: str, cwd: str) -> Json:
        from servedeck.backends.agent.launchers import launching

        return launching.read_config(path, cwd)

    def op_catalog(self, call: Call[Json], **request: Any) -> Json:
        from servedeck.backends.agent.launchers import launching

        return launching.catalog_output(self.records, request)

    def op_port_holder(self, call: Call[Json], port: int) -> Json | None:
        from servedeck.backends.agent.launchers import launching

        return launching.port_holder(port)

    def op_survey(self, call: Call[Json], pythons: list[str], engines: Json) -> Json:
        from servedeck.backends.agent.launchers import launching

        return launching.survey(self.records, pythons, engines)

    def op_address(self, call: Call[Json]) -> str:
        from servedeck.backends.agent.launchers import launching

        return launching.own_address()

    def op_change(self, call: Call[Json], **request: Any) -> Json:
        with self._children():
            from servedeck.backends.agent.launchers import launching

            keeper, run = launching.hand_over(self.servers, self.sources, self.settings, request)
        return launching.follow(call, keeper, run)
