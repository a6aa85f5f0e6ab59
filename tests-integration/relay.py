"""`relay.py A B SECONDS` copies Ethernet frames between two interfaces, each after a delay."""

import asyncio
import socket
import sys

ALL_PROTOCOLS, SOL_PACKET, PACKET_VNET_HDR = 3, 263, 15


def opened(interface):
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    # This header passes on the checksum and the segmenting that the sender left to its card.
    end.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
    end.bind((interface, ALL_PROTOCOLS))
    return end


def forward(source, target):
    loop.call_later(float(sys.argv[3]), target.send, source.recv(1 << 17))


if __name__ == "__main__":
    loop, ends = asyncio.new_event_loop(), [opened(name) for name in sys.argv[1:3]]
    for one, other in (ends, ends[::-1]):
        loop.add_reader(one, forward, one, other)
    loop.run_forever()
