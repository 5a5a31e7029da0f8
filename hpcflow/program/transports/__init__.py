"""The ways that a gang's members reach each other. All give the same results."""

from collections.abc import Mapping
from pkgutil import resolve_name

from distributed import Worker

from hpcflow.errors import InputError
from hpcflow.kernel import Device
from hpcflow.program.transports import connections as _connections
from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.interface import Network, Transport
from hpcflow.program.transports.packing import Packing
from hpcflow.program.transports.posted import Posted
from hpcflow.program.transports.sockets import Sockets
from hpcflow.program.transports.stream_pool import StreamPool

BETWEEN_HOSTS = ("mpi", "connections")
_WITHIN_HOST = {
    ("cpu", "shared-memory"): "shared_memory:SharedMemory",
    ("gpu", "shared-memory"): "cuda:Staged",
    ("gpu", "cuda-ipc"): "cuda:DeviceToDevice",
}
_POOL = "hpcflow-streams"


def listen(worker: Worker) -> None:
    """Let a worker receive the messages of gangs."""
    if _POOL not in worker.extensions:
        worker.extensions[_POOL] = StreamPool(worker)
        _connections.listen(worker)


def make_transport(
    name: str, device: Device, worker: Worker, connections: Connections, mpi_ranks: Mapping[int, int]
) -> Transport:
    """The transport of this name. `mpi_ranks` has the MPI rank of each member in this worker's MPI world."""
    if name == "mpi":
        return _over_mpi(device, connections, mpi_ranks)
    if name == "connections":
        if all(address.startswith(("tcp:", "tls:")) for address in connections.addresses):
            return _over(Sockets(connections, worker.extensions[_POOL]), device, device_buffers=False)
        return Posted(device, connections)
    if (device.kind, name) not in _WITHIN_HOST:
        known = [known for kind, known in _WITHIN_HOST if kind == device.kind]
        raise InputError(
            f"a {device.kind.upper()} has no transport {name!r}: use {', '.join(known)}, mpi or connections"
        )
    transport: Transport = resolve_name(f"{__name__}.{_WITHIN_HOST[device.kind, name]}")(connections)
    return transport


def _over_mpi(device: Device, connections: Connections, ranks: Mapping[int, int]) -> Transport:
    from hpcflow.program.transports.mpi import Mpi, takes_device_buffers

    network = Mpi(connections, ranks)
    if device_buffers := device.kind == "gpu" and takes_device_buffers():
        from hpcflow.program.transports.cuda import make_context_current

        network.progress.prepare_thread = make_context_current
    return _over(network, device, device_buffers)


def _over(network: Network, device: Device, device_buffers: bool) -> Transport:
    if device.kind == "gpu":
        from hpcflow.program.transports.cuda_links import CudaLinks

        network = CudaLinks(network, device_buffers)
    return Packing(device, network)
