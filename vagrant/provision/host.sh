#!/bin/bash
# Usage: host.sh NUMBER_OF_THIS_HOST
# shellcheck source=vagrant/provision/common.sh
. "$(dirname "$0")/common.sh"

number=$1

# The machines may be provisioned side by side, so the controller's can be behind.
await_controller() {
    until "$@" >"$log" 2>&1; do
        if [ "$SECONDS" -gt 3600 ]; then
            cat "$log" >&2
            echo "The machine 'controller' is not ready; run: vagrant rsync && vagrant provision" >&2
            exit 1
        fi
        sleep 5
    done
    cat "$log"
}

log=$(mktemp)
trap 'rm -f "$log"' EXIT

set_hostname "host$number"
prepare_environment

digest=$(source_digest)
if [ ! -d "$wheels/$digest" ]; then
    rm -rf "$wheels"
    await_controller pip download --no-deps --no-index --dest "$wheels/unfinished" \
        --trusted-host "$(underlay_address 0)" \
        --find-links "http://$(underlay_address 0):$wheels_port/$digest/" ovs-stt
    mv "$wheels/unfinished" "$wheels/$digest"
fi
install_wheel "$wheels/$digest"

systemctl start openvswitch-switch.service
ovs-stt install --allow 192.0.2.0/24
ovs-stt join "$(underlay_address 0)" --bridge br0 --no-wait
await_controller ovs-stt join "$(underlay_address 0)" --bridge br0

echo "HOST_NUMBER=$number" >/etc/default/lab-tenant
install -m 755 "$provision/lab-tenant" /usr/local/sbin/
install -m 644 "$provision/lab-tenant@.service" /etc/systemd/system/
systemctl daemon-reload
systemctl enable --now lab-tenant@red.service lab-tenant@blue.service
