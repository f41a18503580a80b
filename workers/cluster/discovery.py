"""The hosts and devices that a Session could use: a shared cluster's, or else this machine's."""

from __future__ import annotations

from workers.cluster import connection
from workers.devices.hosts import Host
from workers.devices.selection import DeviceInfo, describe, this_host, warn_of_faulty_hosts


def list_devices(address: str | None = None) -> list[DeviceInfo]:
    """For each host: the GPUs, then the CPU once for each driver that works, the default first."""
    hosts = find_hosts(address)
    warn_of_faulty_hosts(hosts)
    return [device for host in hosts for device in describe(host)]


def find_hosts(address: str | None, **how: bool) -> list[Host]:
    """`how` holds the arguments of each host's `survey`."""
    if not connection.join_if_shared(address):
        return [this_host(**how)]
    from workers.cluster import fleet

    return fleet.discover({}, **how)
