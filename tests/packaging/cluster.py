"""Kubernetes in a lab: its last host runs the control plane, and the others a kubelet and containerd each."""

import json
import secrets
import shutil

import yaml

from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from tests.packaging.debian import CHECKOUT
from tests.packaging.overlay import MTU
from tests.support import wait_until
from tools.image.oci import write_image

PATIENCE = 300
# scripts/test-platforms puts them there.
_PROGRAMS = CHECKOUT / ".cache/kubernetes/bin"
_IDLE_IMAGE = "localhost/idle:1"
_CRI = f"""
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{_IDLE_IMAGE}"
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/run/cni.d"}}
"""
# A kubelet would set these for the whole machine, so it is shown files that have its values already.
_GLOBAL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


class Cluster:
    def __init__(self, control, nodes, image):
        self._control = control
        self._folder = control.directory
        self._kubeconfig = self._folder / "kubeconfig"
        self._start_control_plane()
        images = [image, self._make_idle_image()]
        for node in nodes:
            self._start_node(node, images)
        self.wait_for(lambda: len(self.get("nodes")) == len(nodes), "the nodes")
        self.kubectl("wait", "--for=condition=Ready", "nodes", "--all", f"--timeout={PATIENCE}s")

    def kubectl(self, *arguments, **settings):
        options = [f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self._folder}/cache"]
        return self._control.run(_PROGRAMS / "kubectl", *options, *arguments, timeout=PATIENCE, **settings)

    def get(self, kind, *options):
        return json.loads(self.kubectl("get", kind, "--output=json", *options).stdout)["items"]

    def wait_for(self, condition, what):
        return wait_until(condition, what, PATIENCE)

    def add_pod(self, lab, node):
        """Gives the pod's network namespace as one of the lab's, and its address."""
        name = f"pod-{node.host.name}"
        container = {"name": "idle", "image": _IDLE_IMAGE, "args": [name]}
        pod = {"nodeName": node.host.name, "automountServiceAccountToken": False, "containers": [container]}
        document = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod})
        # Until the namespace has its service account, a pod is refused.
        self.wait_for(lambda: not self.kubectl("apply", "-f-", input=document, check=False).returncode, name)
        self.kubectl("wait", "--for=condition=Ready", f"pod/{name}", f"--timeout={PATIENCE}s")
        namespace = lab.add_namespace(name)
        run_command([find_tool("ip"), "netns", "delete", namespace.netns])
        run_command([find_tool("ip"), "netns", "attach", namespace.netns, str(node.find_process(name))])
        return namespace, self.kubectl("get", "pod", name, "--output=jsonpath={.status.podIP}").stdout

    def _start_control_plane(self):
        control, folder, token = self._control, self._folder, secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        control.run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        server = {"server": f"https://{control.address}:6443", "insecure-skip-tls-verify": True}
        kubeconfig = {
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "current-context": "lab",
        }
        self._kubeconfig.write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "Config", **kubeconfig}))
        control.spawn(_PROGRAMS / "etcd", f"--data-dir={folder}/etcd")
        api_server = control.spawn(
            *(_PROGRAMS / "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={folder}"),
            *(f"--advertise-address={control.address}", "--service-cluster-ip-range=10.96.0.0/16"),
            *(f"--token-auth-file={folder}/tokens", "--kubelet-preferred-address-types=InternalIP"),
            *(f"--service-account-{use}-file={folder}/accounts.key" for use in ("key", "signing-key")),
            "--service-account-issuer=https://example.org",
        )
        api_server.wait_for(
            lambda: not self.kubectl("get", "--raw=/readyz", check=False).returncode, "the start", PATIENCE
        )
        client = [f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        control.spawn(_PROGRAMS / "kube-scheduler", *client)
        control.spawn(
            _PROGRAMS / "kube-controller-manager", *client, f"--flex-volume-plugin-dir={folder}/flex"
        )

    def _make_idle_image(self):
        """For the pods' sandboxes and for the tenants."""
        root, archive = self._folder / "idle", self._folder / "idle.tar"
        root.mkdir()
        shutil.copy(find_tool("busybox"), root)
        command = ["/busybox", "sh", "-c", "/busybox sleep 86400; exit"]
        write_image(root, _IDLE_IMAGE, "amd64", {"Entrypoint": command}, archive)
        return archive

    def _start_node(self, node, images):
        host = node.host
        addresses = {"type": "host-local", "subnet": f"10.244.{host.number}.0/24"}
        bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "mtu": MTU, "ipam": addresses}
        network = json.dumps({"cniVersion": "0.3.1", "name": "cbr0", "plugins": [bridge]})
        node.run("sh", "-ec", "mkdir /run/cni.d; cat >/run/cni.d/10-lab.conflist", input=network)
        for name, value in _GLOBAL_SETTINGS.items():
            node.run(
                "sh", "-ec", f"file=$(mktemp -p /run); echo {value} >$file; mount -B $file /proc/sys/{name}"
            )
        node.start_containerd(_CRI)
        for image in images:
            node.run("ctr", "--namespace=k8s.io", "image", "import", image)
        _make_cgroup(node)
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupRoot": node.cgroup,
            "evictionHard": {"memory.available": "1Mi"},
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "volumePluginDir": "/run/volume-plugins",
        }
        (host.directory / "kubelet.json").write_text(json.dumps(config))
        options = [f"--config={host.directory}/kubelet.json", f"--kubeconfig={self._kubeconfig}"]
        kubelet = node.spawn("kubelet", _PROGRAMS / "kubelet", *options, f"--node-ip={host.address}")
        kubelet.wait_for_output("Successfully registered node", PATIENCE)


def _make_cgroup(node):
    for folder in node.cgroup_folders():
        folder.mkdir()
        # Version 1 starts a group with no CPUs and no memory.
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (folder.parent / name).exists():
                (folder / name).write_text((folder.parent / name).read_text())
