"""The options that the stand-in remembers, as Docker's `inspect` shows them."""

import csv


def port_bindings(published):
    bindings = {}
    for text in published:
        ports, _, protocol = text.partition("/")
        address, outer, inner = ["", "", *ports.rsplit(":", 2)][-3:]
        bindings.setdefault(f"{inner}/{protocol or 'tcp'}", []).append(
            {"HostIp": address.strip("[]"), "HostPort": outer}
        )
    return bindings


def live_ports(bindings):
    """A port with no address is listed for both families."""
    return {
        inner: [
            {**binding, "HostIp": address}
            for binding in outer
            for address in ([binding["HostIp"]] if binding["HostIp"] else ["0.0.0.0", "::"])
        ]
        for inner, outer in bindings.items()
    }


def device_request(text):
    """The value is a row of CSV, so a list of devices needs quotes of its own: '"device=0,1"'."""
    fields = {}
    for field in next(csv.reader([text])):
        key, value = field.split("=", 1) if "=" in field else ("count", field)
        if key not in ("count", "device", "driver", "capabilities"):
            raise ValueError(f"unexpected key '{key}' in '{field}'")
        fields[key] = value
    count = fields.get("count", "0" if "device" in fields else "1")
    return {
        "Driver": fields.get("driver", ""),
        "Count": -1 if count == "all" else int(count),
        "DeviceIDs": fields["device"].split(",") if "device" in fields else None,
        "Capabilities": [[*filter(None, fields.get("capabilities", "").split(",")), "gpu"]],
        "Options": {},
    }


def add_to_inspect(container, asked):
    host = container["HostConfig"]
    if asked["gpus"]:
        host["DeviceRequests"] = asked["gpus"]
    if asked["ipc"]:
        host["IpcMode"] = asked["ipc"]
    if asked["bridge"]:
        host["PortBindings"], host["NetworkMode"] = asked["ports"], asked["bridge"]
        container["NetworkSettings"]["Ports"] = live_ports(asked["ports"]) if container["State"]["Running"] else {}
        container["NetworkSettings"]["Networks"] = {asked["bridge"]: {"Aliases": None, "IPAddress": ""}}
