"""The ways that a gang's members reach each other. All give the same results."""

from pkgutil import resolve_name

from hpcflow.errors import InputError
from hpcflow.kernel import Device
from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.interface import Transport

_WITHIN_HOST = {
    ("cpu", "shared-memory"): "shared_memory:SharedMemory",
    ("gpu", "shared-memory"): "cuda:Staged",
    ("gpu", "cuda-ipc"): "cuda:DeviceToDevice",
}


def within_host(name: str, device: Device, connections: Connections) -> Transport:
    """The transport of this name, for members on one host. Between hosts there are only `connections`."""
    if name == "connections":
        return connections
    if (device.kind, name) not in _WITHIN_HOST:
        known = [known for kind, known in _WITHIN_HOST if kind == device.kind]
        raise InputError(f"a {device.kind.upper()} has no transport {name!r}: use {', '.join(known)} or connections")
    transport: Transport = resolve_name(f"{__name__}.{_WITHIN_HOST[device.kind, name]}")(connections)
    return transport
