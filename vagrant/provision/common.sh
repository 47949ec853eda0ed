# shellcheck shell=bash
# Sourced by the scripts that provision a machine. Every step can be repeated.
set -euo pipefail

provision=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
checkout=$(dirname "$(dirname "$provision")")
# The controller's machine builds the wheel, and serves this folder to the hosts.
# shellcheck disable=SC2034
wheels=/var/lib/ovs-stt-lab wheels_port=8000

# Machine 0 is the controller.
underlay_address() {
    echo "192.0.2.$((10 + $1))"
}

# The name is not left to Vagrant, which restarts every interface to set it.
set_hostname() {
    grep -qw "$1" /etc/hosts || echo "127.0.1.1 $1" >>/etc/hosts
    echo "$1" >/etc/hostname
    hostname "$1"
}

# Takes the name of a list in this folder.
install_packages() {
    local package missing=()
    while read -r package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done <"$provision/$1"
    if [ ${#missing[@]} != 0 ]; then
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
    fi
}

prepare_environment() {
    install_packages packages.txt
    [ -x /opt/ovs-stt/bin/pip ] || python3 -m venv /opt/ovs-stt
}

pip() {
    /opt/ovs-stt/bin/pip --quiet --disable-pip-version-check "$@"
}

# Names the wheel's folder, so that a host never takes the build of an earlier checkout.
source_digest() {
    (cd "$checkout" && find ovs_stt controller setup.* pyproject.toml -type f ! -name '*.pyc' -print0 |
        LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c 1-16)
}

# Takes the wheel's folder. The second install is for a changed checkout, which keeps its version.
install_wheel() {
    pip install "$1"/*.whl
    pip install --force-reinstall --no-deps "$1"/*.whl
    ln -sf /opt/ovs-stt/bin/ovs-stt /usr/local/bin/ovs-stt
}
