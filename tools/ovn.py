"""OVN on a lab's hosts: its own programs, unchanged."""

from collections.abc import Sequence
from pathlib import Path

from ovs_stt.lab.host import Host, Tenant
from ovs_stt.lab.lab import Lab
from ovs_stt.lab.namespace import Argument, Namespace
from ovs_stt.lab.service import Service
from ovs_stt.lab.tools import require_tools
from ovs_stt.lab.waiting import wait_until

INTEGRATION_BRIDGE = "br-int"
# Fits a 1500-byte underlay under Geneve too, over IPv4 or IPv6.
TENANT_MTU = 1400

_SCHEMAS = Path("/usr/share/ovn")
_OVN_FOLDER_VARIABLES = ("OVN_RUNDIR", "OVN_DBDIR", "OVN_LOGDIR", "OVN_SYSCONFDIR")


class Program(Service):
    """One of OVN's daemons. It counts as started once it has written its pidfile."""

    def __init__(self, where: Namespace, name: str, argv: Sequence[Argument]) -> None:
        super().__init__(where, name)
        self._argv = argv
        self._folder = where.directory

    def start(self) -> None:
        pidfile = self._folder / f"{self.name}.pid"
        options = (f"--pidfile={pidfile}", "--no-chdir", "-vconsole:info", "-vsyslog:off")
        self._spawn([*self._argv, *options]).wait_for(pidfile.exists, "the start")


class Ovn:
    """The central databases and ovn-northd, in a namespace of their own, and a chassis on chosen hosts."""

    def __init__(self, lab: Lab) -> None:
        require_tools("ovn-northd", "ovn-nbctl", "ovn-controller")
        self.controllers: dict[Host, Program] = {}
        self._central = lab.add_namespace("ovn")
        self._central.environment |= dict.fromkeys(_OVN_FOLDER_VARIABLES, str(self._central.directory))
        self._northbound, self._southbound = self._start_database("nb"), self._start_database("sb")
        databases = (f"--ovnnb-db={self._northbound}", f"--ovnsb-db={self._southbound}")
        self.northd = Program(self._central, "ovn-northd", ["ovn-northd", *databases])
        self.northd.start()

    def nbctl(self, *arguments: Argument) -> str:
        return self._central.run("ovn-nbctl", f"--db={self._northbound}", *arguments).stdout.strip()

    def sbctl(self, *arguments: Argument) -> str:
        return self._central.run("ovn-sbctl", f"--db={self._southbound}", *arguments).stdout.strip()

    def add_chassis(self, host: Host, encapsulation: str, address: str | None = None) -> None:
        """Start ovn-controller on a host whose switch runs. The chassis has the host's name."""
        settings = {
            "system-id": host.name,
            "ovn-remote": self._southbound,
            "ovn-bridge-datapath-type": host.switch.datapath,
            "ovn-encap-type": encapsulation,
            "ovn-encap-ip": address or host.address,
            # An emulated CPU may miss a probe.
            "ovn-openflow-probe-interval": 0,
        }
        self.configure(host, settings)
        host.environment |= dict.fromkeys(_OVN_FOLDER_VARIABLES, str(host.rundir))
        argv = ["ovn-controller", f"unix:{host.switch.database.socket_path}"]
        self.controllers[host] = Program(host, "ovn-controller", argv)
        self.controllers[host].start()
        host.switch.vsctl("wait-until", "bridge", INTEGRATION_BRIDGE)

    def configure(self, host: Host, settings: dict[str, object]) -> None:
        """Set a chassis's `external_ids`, such as "ovn-encap-type"."""
        columns = [f'external_ids:{name}="{value}"' for name, value in settings.items()]
        host.switch.vsctl("set", "open_vswitch", ".", *columns)

    def add_tenant(
        self, host: Host, switch: str, name: str, mac: str, *addresses: str, mtu: int = TENANT_MTU
    ) -> Tenant:
        """Add a logical port to a logical switch, which is made if need be, and a tenant behind it."""
        tenant = host.add_tenant(name, *addresses, bridge=INTEGRATION_BRIDGE, mac=mac, mtu=mtu)
        self.nbctl(
            *("--may-exist", "ls-add", switch),
            *("--", "lsp-add", switch, name),
            *("--", "lsp-set-addresses", name, " ".join([mac, *tenant.addresses])),
        )
        self.bind(tenant, name)
        return tenant

    def bind(self, tenant: Tenant, logical_port: str) -> None:
        tenant.host.switch.vsctl("set", "interface", tenant.port, f"external_ids:iface-id={logical_port}")

    def tunnels(self, host: Host) -> dict[str, str]:
        """The type of each tunnel port that works on a chassis, by the peer's address."""
        columns = ("--columns=type,options", "--format=csv", "--data=bare", "--no-headings")
        rows = host.switch.vsctl(*columns, "find", "interface", "options:key=flow", "ofport>0").splitlines()
        return {row.partition("remote_ip=")[2].split()[0]: row.partition(",")[0] for row in rows}

    def sync(self) -> None:
        """Wait until every chassis has a tunnel to every other, and the flows for all that was asked."""
        for host in self.controllers:
            wait_until(
                lambda: len(self.tunnels(host)) >= len(self.controllers) - 1,  # noqa: B023
                f"OVN's tunnels on {host.name}",
            )
        self.nbctl("--wait=hv", "sync")

    def _start_database(self, kind: str) -> str:
        file, path = (self._central.directory / f"{kind}.{suffix}" for suffix in ("db", "sock"))
        self._central.run("ovsdb-tool", "create", file, _SCHEMAS / f"ovn-{kind}.ovsschema")
        argv: list[Argument] = ["ovsdb-server", file, f"--remote=punix:{path}", "--unixctl=none"]
        server = Program(self._central, f"ovsdb-server-{kind}", argv)
        server.start()
        server.process.wait_for(path.exists, "the socket")
        return f"unix:{path}"
