"""A slow link between test hosts, for kernels without netem. It runs in the switch's network, until its input closes.

Its arguments are the delay in seconds, the bandwidth in bytes a second, and the hosts' ports. A frame from one port
goes to the one where its receiver was last seen, or else to all the others.
"""

import select
import socket
import sys
import time
from collections import deque

ETH_P_ALL, SOL_PACKET, SO_RCVBUFFORCE = 3, 263, 33
PACKET_VNET_HDR, VNET_BYTES = 15, 10  # With this header, a frame of 64 KiB passes whole, and needs no checksum.


def open_port(name):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 27)
    port.bind((name, ETH_P_ALL))
    return port


def relay(delay, bandwidth, ports):
    queues, sent_by, seen_at = {port: deque() for port in ports}, dict.fromkeys(ports, 0.0), {}
    while True:
        due = min((queue[0][0] for queue in queues.values() if queue), default=None)
        for port in select.select([*ports, sys.stdin], [], [], due and max(due - time.monotonic(), 0))[0]:
            if port is sys.stdin:
                return
            frame, (_, _, kind, *_) = port.recvfrom(1 << 17)
            if kind != socket.PACKET_OUTGOING:
                seen_at[frame[VNET_BYTES + 6 : VNET_BYTES + 12]] = port
                sent_by[port] = max(sent_by[port], time.monotonic()) + len(frame) / bandwidth
                queues[port].append((sent_by[port] + delay, frame))
        for port, queue in queues.items():
            while queue and queue[0][0] <= time.monotonic():
                frame = queue.popleft()[1]
                known = seen_at.get(frame[VNET_BYTES : VNET_BYTES + 6])
                for other in [known] if known else [other for other in ports if other is not port]:
                    other.send(frame)


if __name__ == "__main__":
    delay, bandwidth, *names = sys.argv[1:]
    ports = list(map(open_port, names))
    print("up", flush=True)
    relay(float(delay), float(bandwidth), ports)
