"""The DaemonSet in a real cluster of two nodes, whose overlay imitates Flannel's."""

import http.client
import json
import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.packaging import built
from tests.packaging.cluster import PATIENCE, Cluster
from tests.packaging.containers import CGROUPS, CONTAINER, DAEMON_SET, Node, arguments_on, assert_confined
from tests.packaging.overlay import attachments, await_stt, imitate_flannel, share_of_stt
from tests.support import Capture, wait_until
from tests.support.overlay import BulkFlow
from tests.support.steady_ping import SteadyPing
from tools.image.__main__ import NAME

pytestmark = [pytest.mark.optin, pytest.mark.platform, pytest.mark.timeout(1800)]

# The lab's hosts are in the network that the file names, so this is the only edit.
EDITED = DAEMON_SET.replace(CONTAINER["image"], NAME)
SYSTEM = "--namespace=kube-system"
REQUESTED_MEMORY = int(CONTAINER["resources"]["requests"]["memory"].removesuffix("Mi")) << 20


@pytest.fixture(scope="module")
def site(make_module_lab):
    image, lab = built.image("amd64"), make_module_lab(hosts=3)
    a, b, control = lab.hosts
    imitate_flannel(a, b)
    with ExitStack() as stack:
        nodes = [stack.enter_context(Node(host)) for host in (a, b)]
        cluster = Cluster(control, nodes, image)
        (near, _), (far, address) = (cluster.add_pod(lab, node) for node in nodes)
        yield SimpleNamespace(cluster=cluster, nodes=nodes, control=control, route=(a, near, far, address))


def pod_on(cluster, node):
    pods = cluster.get("pods", SYSTEM, f"--field-selector=spec.nodeName={node.host.name}")
    return pods[0] if pods else {}


def container_on(cluster, node):
    return pod_on(cluster, node).get("status", {}).get("containerStatuses", [{}])[0]


def await_rollout(cluster):
    cluster.kubectl("rollout", "status", SYSTEM, "daemonset/ovs-stt", f"--timeout={PATIENCE}s")


def delete(cluster):
    cluster.kubectl("delete", "-f-", input=EDITED)
    cluster.wait_for(lambda: not cluster.get("pods", SYSTEM), "the pods' end")


def scrape(source, pod):
    """As Prometheus would, by the pod's annotation."""
    address, port = pod["status"]["podIP"], pod["metadata"]["annotations"]["prometheus.io/port"]
    with source.entered():
        connection = http.client.HTTPConnection(address, int(port), timeout=PATIENCE)
        connection.request("GET", "/metrics")
    return connection.getresponse().read().decode()


def memory_of(pid):
    """What the process's control group is charged, the kernel's tables included."""
    groups = dict(line.split(":")[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    file = (
        f"memory{groups['memory']}/memory.usage_in_bytes"
        if "memory" in groups
        else f".{groups['']}/memory.current"
    )
    used = int((CGROUPS / file).read_text())
    print(f"The pod holds {used >> 20} MiB.")
    return used


@contextmanager
def losing_nothing(host, near, far, address):
    """Pings and bulk TCP go on throughout. Gives a function that waits until that TCP goes as STT."""

    def is_stt():
        with Capture(host, host.underlay, "tcp dst port 7471", direction="out") as capture:
            flow.await_progress()
        return sum(map(len, capture.frames())) > 400_000

    with SteadyPing(near, address) as pings, BulkFlow(near, far, address) as flow:
        yield lambda: wait_until(is_stt, "STT on the wire")
    assert (pings.lost, flow.lost) == (0, 0)


def test_apply_update_kill_and_delete_lose_nothing(site):
    cluster, (node, _), route = site.cluster, site.nodes, site.route
    before = [attachments(each.host) for each in site.nodes]
    with losing_nothing(*route) as await_flow_as_stt:
        cluster.kubectl("apply", "-f-", input=EDITED)
        await_rollout(cluster)
        await_flow_as_stt()
    await_stt(*route)
    assert_confined(node.find_process("run"))
    pod = pod_on(cluster, node)
    assert "\novs_stt_healthy 1.0\n" in scrape(site.control, pod)
    command = ("exec", SYSTEM, pod["metadata"]["name"], "--", "ovs-stt")
    assert "192.0.2.2" in cluster.kubectl(*command, "show").stdout
    assert json.loads(cluster.kubectl(*command, "doctor", "--json").stdout)["healthy"]
    assert memory_of(node.find_process("run")) < REQUESTED_MEMORY

    with losing_nothing(*route) as await_flow_as_stt:
        cluster.kubectl("rollout", "restart", SYSTEM, "daemonset/ovs-stt")
        await_rollout(cluster)
        assert pod_on(cluster, node)["metadata"]["uid"] != pod["metadata"]["uid"]
        await_flow_as_stt()

    with losing_nothing(*route) as await_flow_as_stt:
        os.kill(node.find_process("run"), signal.SIGKILL)
        cluster.wait_for(lambda: (now := container_on(cluster, node))["restartCount"] and now["ready"], "it")
        await_flow_as_stt()

    with losing_nothing(*route):
        delete(cluster)
    assert [attachments(each.host) for each in site.nodes] == before
    assert share_of_stt(*route) == 0


def test_on_a_node_with_a_daemon_of_its_own_the_pod_says_so(site):
    cluster, (node, _) = site.cluster, site.nodes
    node.host.daemon.start(*arguments_on(node.host)[1:-1])
    with losing_nothing(*site.route) as await_flow_as_stt:
        cluster.kubectl("apply", "-f-", input=EDITED)
        ended = cluster.wait_for(lambda: container_on(cluster, node).get("lastState"), "the pod's refusal")
        assert "another ovs-stt daemon" in ended["terminated"]["message"]
        await_flow_as_stt()
        delete(cluster)
    node.host.daemon.stop()
