#!/bin/sh
# @STAMP@
#
# ovs-vswitchd finds its database through the link stt-switch.sock. This script points the link at the
# relay, stt.sock, or at db.sock when the daemon cannot start. It is shell, so that it still works
# when the Python environment is what broke.
set -eu

rundir=${OVS_RUNDIR:-/run/openvswitch}
link=$rundir/stt-switch.sock
# Exists from the moment the daemon is ready until it ends. A link, because writing a file would
# follow one planted by the unprivileged user that owns this directory on some systems.
ready=$rundir/stt-switch.ready

# Fedora's ovsdb-server.service hands a directory that is there already to its user.
make_rundir() {
    [ ! -d "$rundir" ] || return 0
    install -d -m 755 "$rundir"
    restorecon "$rundir" 2>/dev/null || true
}

# The switch follows the link only when it connects, and has no command to connect again.
move_switch() {
    [ ! -e "$rundir/ovs-vswitchd.pid" ] ||
        ovs-appctl --timeout=10 --target=ovsdb-server ovsdb-server/reconnect ||
        echo "could not move ovs-vswitchd to $(readlink "$link"); run: systemctl reload ovs-vswitchd" >&2
}

fall_back() {
    [ "$(readlink "$link")" != db.sock ] || return 0
    echo "ovs-stt is not running: an ovs-vswitchd that connects now gets db.sock, and no STT ports" >&2
    ln -sfT db.sock "$link"
}

use_relay() {
    before=$(readlink "$link") || true
    ln -sfT stt.sock "$link"
    [ "$before" != db.sock ] || move_switch
}

# The daemon's unit and the switch's may both call at once.
exec 9<"$0"
flock 9

case ${1-} in
daemon-starting)
    make_rundir
    ;;
daemon-ready)
    ln -sfT stt.sock "$ready"
    use_relay
    ;;
daemon-ended)
    # The result is "success" too when a start was merely called off.
    if [ -L "$ready" ]; then
        rm "$ready"
        # The daemon or its keeper makes this link, unless both were killed.
        ln -sfT db.sock "$rundir/stt.sock"
    elif [ "${SERVICE_RESULT-}" != success ]; then
        fall_back
        flock --unlock 9
        # Spaces out the attempts to start, which RestartSec= cannot do without delaying the first.
        sleep "${OVS_STT_RETRY_SECONDS:-5}"
    fi
    ;;
switch-starting)
    if [ -L "$ready" ]; then ln -sfT stt.sock "$link"; else fall_back; fi
    ;;
*)
    echo "usage: $0 daemon-starting | daemon-ready | daemon-ended | switch-starting" >&2
    exit 2
    ;;
esac
