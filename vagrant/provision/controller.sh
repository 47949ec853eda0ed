#!/bin/bash
# Usage: controller.sh NUMBER_OF_HOSTS
# shellcheck source=vagrant/provision/common.sh
. "$(dirname "$0")/common.sh"

hosts=$1
file=/etc/ovs-stt/networks.yaml

describe_networks() {
    echo "listen: $(underlay_address 0):6653"
    echo "hosts:"
    for number in $(seq "$hosts"); do
        echo "  host$number: {address: $(underlay_address "$number")}"
    done
    echo "networks:"
    echo '  red:  {key: 100, ports: ["*/red*"]}'
    echo '  blue: {key: 0x1122334455667788, ports: ["*/blue*"]}'
}

set_hostname controller
prepare_environment
install_packages build-packages.txt

build=$wheels/$(source_digest)
if [ ! -d "$build" ]; then
    # An earlier build's files would end up in the wheel, even those deleted from the checkout since.
    rm -rf "$wheels" "$checkout/build" "$checkout"/*.egg-info
    pip wheel --no-deps --wheel-dir "$wheels/unfinished" "$checkout"
    mv "$wheels/unfinished" "$build"
fi
install_wheel "$build"

mkdir -p "$(dirname "$file")"
describe_networks >"$file"

# An older lab may have a unit that `install` did not write, and so would not replace.
unit=/etc/systemd/system/ovs-stt-controller.service
grep -qs '^# Written by' "$unit" || rm -f "$unit"
ovs-stt install --controller "$file"
systemctl reload ovs-stt-controller

systemctl is-active --quiet lab-wheels ||
    systemd-run --quiet --collect --unit lab-wheels --property DynamicUser=yes \
        python3 -m http.server --bind "$(underlay_address 0)" --directory "$wheels" "$wheels_port"
