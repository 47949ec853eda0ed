import os

UNIT = "etc/systemd/system/ovs-stt.service"
CONTROLLER_UNIT = "etc/systemd/system/ovs-stt-controller.service"
DROP_IN = "etc/systemd/system/ovs-vswitchd.service.d/stt-relay.conf"
SCRIPT = "usr/local/libexec/ovs-stt/switch-socket"


def snapshot(root):
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if not path.is_dir()
    }


def put(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)


def settings(root, name, key):
    lines = (root / name).read_text().splitlines()
    return [line.removeprefix(f"{key}=") for line in lines if line.startswith(f"{key}=")]
