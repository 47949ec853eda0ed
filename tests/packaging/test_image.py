"""The image, under real container runtimes and with no more privilege than the DaemonSet's pod."""

import json
import platform
from contextlib import ExitStack
from pathlib import Path

import pytest

from ovs_stt import __version__
from ovs_stt.lab import STT_COMMAND
from tests.packaging import built
from tests.packaging.containers import CAPABILITIES, POD, Node, arguments_on, assert_confined
from tests.packaging.licences import missing_licences
from tests.packaging.overlay import attachments, await_stt, imitate_flannel, share_of_stt
from tests.support import PATIENCE, emulated_nics, ping
from tests.support.steady_ping import SteadyPing
from tools.image.__main__ import NAME

pytestmark = pytest.mark.timeout(1800)  # The first test builds the image.
on_platforms = [pytest.mark.optin, pytest.mark.platform]

_SWITCH = """
export OVS_RUNDIR=/run OVS_DBDIR=/run OVS_LOGDIR=/run
ovsdb-tool create
ovsdb-server --remote=punix:/run/db.sock --pidfile --detach
ovs-vsctl --no-wait init
ovs-vswitchd --pidfile --detach
ovs-vsctl add-br br0 -- add-port br0 red -- add-port br0 g0 -- \
    set interface g0 type=geneve options:remote_ip=$0 options:key=7
echo ready
exec sleep infinity
"""


@pytest.fixture
def make_node():
    with ExitStack() as stack:
        yield lambda host: stack.enter_context(Node(host))


def test_it_is_small_and_has_the_licences_and_no_compiler():
    assert built.image("amd64").stat().st_size < 100e6
    root = built.image_files("amd64") / "root"
    assert missing_licences(root / "usr/share/doc/ovs-stt") == []
    programs = {path.name.partition("-")[0] for path in root.glob("usr/*bin/*")}
    assert "python3" in programs
    assert not programs & {"cc", "gcc", "clang", "as", "ld", "pip", "pip3"}


def test_the_pod_asks_for_nothing_more_than_these_tests_give():
    assert POD["hostNetwork"] and POD["automountServiceAccountToken"] is False
    assert not POD.keys() & {"hostPID", "hostIPC", "initContainers", "securityContext"}
    assert all("emptyDir" in volume for volume in POD["volumes"])
    assert POD["containers"][0]["securityContext"] == {
        "runAsUser": 0,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], "add": ["BPF", "NET_ADMIN", "NET_RAW", "PERFMON"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def test_under_containerd_it_accelerates_survives_a_kill_and_leaves_nothing(make_lab, make_node):
    archive, lab = built.image("amd64"), make_lab()
    a, b = lab.hosts
    route = (a, a, b, "10.244.2.0")
    imitate_flannel(a, b)
    before = attachments(a)
    node, peer = map(make_node, lab.hosts)
    for each in (node, peer):
        each.start_containerd()
        each.run("ctr", "image", "import", archive)

    refused = node.run_like_the_pod(capabilities=[name for name in CAPABILITIES if name != "PERFMON"])
    assert refused.wait() == 1
    assert "lacks CAP_PERFMON" in refused.output()

    with SteadyPing(a, "10.244.2.0") as pings:
        container = node.run_like_the_pod()
        for each in (container, peer.run_like_the_pod()):
            each.wait_for_output("is ready")
        await_stt(*route)
        assert_confined(node.find_process("run"))
        assert json.loads(node.stt("show", "--json").stdout)["faults"] == []

        node.signal("SIGKILL")
        container.wait()
        container = node.run_like_the_pod()
        container.wait_for_output("is ready")
        await_stt(*route)

        node.signal("SIGTERM")
        assert container.wait() == 0
        assert attachments(a) == before
        assert share_of_stt(*route) < 0.01
    assert pings.lost == 0


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param("amd64", marks=[*on_platforms, pytest.mark.guest("12-containers")]),
        pytest.param("arm64", marks=[*on_platforms, pytest.mark.guest("13-arm64")]),
    ],
)
def test_it_accelerates_an_open_vswitch_in_another_container(make_lab, make_node, architecture):
    assert platform.machine() == {"amd64": "x86_64", "arm64": "aarch64"}[architecture]
    Path("/etc/resolv.conf").touch()  # The guest has none, and `ctr` lends it to each container.
    lab = make_lab(nics=emulated_nics("virtio-net"))
    a, b = lab.hosts
    node = make_node(a)
    near = a.add_tenant("red", "10.0.0.1/24", bridge=None, mtu=1400)
    node.start_containerd()
    node.run("sh", "-ec", "mkdir /run/switch; mount --bind / /run/switch")
    options = ["--privileged", "--env=PATH=/usr/sbin:/usr/bin", "--rootfs", "/run/switch", "switch"]
    switch = node.run_container("switch", *options, "sh", "-ec", _SWITCH, b.address)
    # Containers are slow to start in a guest, so the peer has none.
    b.switch.start("system", relay=False)
    b.switch.add_bridge()
    b.switch.add_port("br0", "g0", "type=geneve", f"options:remote_ip={a.address}", "options:key=7")
    far = b.add_tenant("red", "10.0.0.2/24", mtu=1400)
    switch.wait_for_output("ready", 5 * PATIENCE)
    ping(near, far.address)
    before = attachments(a)

    container = node.run_like_the_pod(built.image_files(architecture))
    peer = b.spawn(*STT_COMMAND, *arguments_on(b))
    for daemon in (container, peer):
        daemon.wait_for_output("is ready", 5 * PATIENCE)
    await_stt(a, near, far, far.address)
    await_stt(b, near, far, far.address)
    assert_confined(node.find_process("run"))

    node.signal("SIGTERM")
    assert container.wait(PATIENCE) == 0
    assert attachments(a) == before
    assert share_of_stt(a, near, far, far.address) < 0.01


def start_docker(node):
    """Debian 12's Docker does not know CAP_BPF."""
    folder = built.debian_13_files("docker.io", "docker-cli")
    socket, config = "--host=unix:///run/docker.sock", node.host.directory / "docker.json"
    settings = {"bridge": "none", "iptables": False, "userland-proxy": False}
    config.write_text(json.dumps(settings | {"exec-opts": ["native.cgroupdriver=cgroupfs"]}))
    engine = node.spawn("dockerd", folder / "usr/sbin/dockerd", socket, f"--config-file={config}")
    engine.wait_for_output("API listen on", 5 * PATIENCE)
    return [folder / "usr/bin/docker", socket], []


def start_podman(_):
    """Debian 12's seccomp profile for it allows bpf() only with CAP_SYS_ADMIN."""
    profile = built.debian_13_files("golang-github-containers-common") / "usr/share/containers/seccomp.json"
    program = ["podman", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    return program, [f"--security-opt=seccomp={profile}"]


@pytest.mark.parametrize(
    "start", [pytest.param(each, marks=on_platforms) for each in (start_docker, start_podman)]
)
def test_the_manuals_command_works(make_lab, make_node, start):
    archive, lab = built.image("amd64"), make_lab()
    a, b = lab.hosts
    imitate_flannel(a, b)
    before = attachments(a)
    node = make_node(a)
    program, options = start(node)
    node.run(*program, "load", "--input", archive)
    options += ["--name=ovs-stt", "--network=host", "--read-only", "--tmpfs=/run", "--cap-drop=ALL"]
    options += [*(f"--cap-add={name}" for name in CAPABILITIES), "--security-opt=no-new-privileges"]
    container = node.spawn(
        "ovs-stt", *program, "run", *options, f"--cgroup-parent={node.cgroup}", NAME, *arguments_on(a)
    )
    b.daemon.start(*arguments_on(b)[1:])
    container.wait_for_output("is ready")
    await_stt(a, a, b, "10.244.2.0")
    assert_confined(node.find_process("run", "/usr/bin/ovs-stt"))
    assert __version__ in node.run(*program, "exec", "ovs-stt", "ovs-stt", "show", "--json").stdout
    node.run(*program, "stop", "ovs-stt")
    assert container.wait() == 0
    assert attachments(a) == before
