import shutil

import pytest


@pytest.fixture
def root(tmp_path):
    """The file tree of a host with Debian's own Open vSwitch units."""
    packaged = tmp_path / "root/usr/lib/systemd/system"
    packaged.mkdir(parents=True)
    (tmp_path / "root/etc/systemd/system").mkdir(parents=True)
    for name in ("ovs-vswitchd", "ovsdb-server", "openvswitch-switch"):
        shutil.copy(f"/lib/systemd/system/{name}.service", packaged)
    return tmp_path / "root"
