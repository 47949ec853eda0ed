"""Comparing TCP packets whose boundaries GRO has moved."""

import struct

from ovs_stt.protocol import Offload, Reassembler, checksum, encode
from tests.support.packet_socket import ethertype_and_offset
from tests.support.packets import CWR, FIN, PSH, TCP, TUNNEL4, deliver, patched


def finished_frames(arrival):
    """What a NIC would make of a frame from a device, having checked all that it would rely on."""
    if not arrival.mss:
        assert arrival.offload is None
        return [arrival.frame]
    offsets = _tcp_offsets(arrival.frame)
    assert offsets, "a GSO frame must be TCP, with true lengths and a good IPv4 checksum"
    ip, tcp, payload = offsets
    assert len(arrival.frame) - payload > arrival.mss, "the kernel refuses to cut one packet into one"
    offload = Offload(checksum_start=tcp, checksum_offset=16, mss=arrival.mss)
    assert arrival.offload == offload or (arrival.offload is None and arrival.vouched_for)
    seed = checksum(_pseudo_header(arrival.frame, ip, tcp)) ^ 0xFFFF
    assert arrival.frame[tcp + 16 : tcp + 18] == seed.to_bytes(2)
    return deliver(Reassembler(), encode(arrival.frame, TUNNEL4, frame_id=0, offload=offload))


def streams(frames):
    """Each run of good TCP packets that could have been one packet, as one item. Others stay as they are."""
    items, expected_next = [], None
    for frame in frames:
        offsets = _tcp_offsets(frame)
        if offsets is None or checksum(_pseudo_header(frame, *offsets[:2]) + frame[offsets[1] :]):
            items.append(frame)
            expected_next = None
            continue
        ip, tcp, payload = offsets
        headers = _lasting_headers(frame[:payload], ip, tcp)
        sequence, flags, data = int.from_bytes(frame[tcp + 4 : tcp + 8]), frame[tcp + 13], frame[payload:]
        after = (sequence + len(data)) % 2**32
        if expected_next == (headers, sequence) and not flags & CWR:
            _, sequence, earlier_flags, earlier_data = items.pop()
            flags, data = flags | earlier_flags, earlier_data + data
        items.append((headers, sequence, flags, data))
        expected_next = None if flags & (PSH | FIN) else (headers, after)
    return items


def by_sequence(frames):
    """The packets of one TCP frame, in the order of their bytes."""

    def sequence(frame):
        offsets = _tcp_offsets(frame)
        return int.from_bytes(frame[offsets[1] + 4 : offsets[1] + 8]) if offsets else 0

    return sorted(frames, key=lambda frame: (sequence(frame) - sequence(frames[0]) + 2**31) % 2**32)


def _tcp_offsets(frame):
    ethertype, ip = ethertype_and_offset(frame)
    if len(frame) < ip + 40:
        return None
    if ethertype == 0x0800:
        tcp, length, protocol = (
            ip + (frame[ip] & 15) * 4,
            int.from_bytes(frame[ip + 2 : ip + 4]),
            frame[ip + 9],
        )
        protocol = None if checksum(frame[ip:tcp]) else protocol
    elif ethertype == 0x86DD:
        tcp, length, protocol = ip + 40, 40 + int.from_bytes(frame[ip + 4 : ip + 6]), frame[ip + 6]
    else:
        return None
    if protocol != TCP or ip + length != len(frame) or tcp + 20 > len(frame):
        return None
    return ip, tcp, tcp + (frame[tcp + 12] >> 4) * 4


def _pseudo_header(frame, ip, tcp):
    addresses = frame[ip + 12 : ip + 20] if frame[ip] >> 4 == 4 else frame[ip + 8 : ip + 40]
    return addresses + struct.pack("!HH", TCP, len(frame) - tcp)


def _lasting_headers(headers, ip, tcp):
    """Without the lengths, IDs, checksums, sequence number and flags that depend on the cutting."""
    varying = [(ip + 2, 4), (ip + 10, 2)] if headers[ip] >> 4 == 4 else [(ip + 4, 2)]
    for at, length in [*varying, (tcp + 4, 4), (tcp + 16, 2)]:
        headers = patched(headers, at, bytes(length))
    return patched(headers, tcp + 13, bytes([headers[tcp + 13] & ~(PSH | FIN | CWR)]))
