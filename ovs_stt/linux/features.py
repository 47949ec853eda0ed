"""What this kernel offers and this process may do. Distributions backport, so a version number cannot say."""

from __future__ import annotations

import gzip
import os
import re
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError

_BTF: Final = Path("/sys/kernel/btf/vmlinux")
_BOOT: Final = Path("/boot")
_BUILT_IN_CONFIG: Final = Path("/proc/config.gz")

# A name that the kernel's BTF holds if it has the feature, and the feature.
_FEATURES: Final = {
    "BPF_FUNC_probe_read_kernel": "the helper bpf_probe_read_kernel",
    "BPF_MAP_TYPE_RINGBUF": "eBPF ring buffers",
    "BPF_FUNC_csum_level": "the helper bpf_csum_level",
    "BPF_FUNC_redirect_neigh": "the helper bpf_redirect_neigh",
    "BPF_FUNC_redirect_peer": "the helper bpf_redirect_peer",
    "BPF_FUNC_ktime_get_coarse_ns": "the helper bpf_ktime_get_coarse_ns",
    "BPF_FUNC_loop": "the helper bpf_loop",
    # Without these two the programs load, and fail only on packets.
    "local_ipv4": "the local address in a tunnel's key (bpf_tunnel_key.local_ipv4)",
    "BPF_F_TUNINFO_FLAGS": "the flags of a tunnel's key (BPF_F_TUNINFO_FLAGS)",
}
# From linux/capability.h.
_CAPABILITIES: Final = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13, "CAP_PERFMON": 38, "CAP_BPF": 39}
_SYS_ADMIN: Final = 21

# A type that only kernel/softirq.c of a PREEMPT_RT kernel has.
_REAL_TIME_TYPE: Final = "softirq_ctrl"
_LOCK_OPTION: Final = "CONFIG_PREEMPT_RT_NEEDS_BH_LOCK"
_LOCK_OPTIONAL_UPSTREAM: Final = (6, 18)


def check_capabilities() -> None:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    held = int(status["CapEff"], 16)
    if held >> _SYS_ADMIN & 1:
        held |= 1 << _CAPABILITIES["CAP_PERFMON"] | 1 << _CAPABILITIES["CAP_BPF"]
    if missing := [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        raise SttError(f"this process lacks {', '.join(missing)}: add that to its container or its service")


def check_kernel() -> None:
    try:
        btf = _BTF.read_bytes()
    except FileNotFoundError:
        raise SttError(
            f"this kernel does not describe itself in {_BTF}: "
            "boot one built with CONFIG_DEBUG_INFO_BTF, as distributions' kernels are, and mount /sys"
        ) from None

    def has(name: str) -> bool:
        return f"\0{name}\0".encode() in btf

    release = os.uname().release
    if missing := [feature for name, feature in _FEATURES.items() if not has(name)]:
        raise SttError(
            f"this kernel, {release}, lacks {', '.join(missing)}: "
            "boot Linux 6.1 or later, or a kernel into which that was backported"
        )
    if has(_REAL_TIME_TYPE):
        _check_real_time(release)


def _check_real_time(release: str) -> None:
    """The programs keep a packet in a per-CPU area, so one must never preempt another.

    On PREEMPT_RT only a per-CPU lock around softirqs prevents that. Linux 6.18 made the lock an option,
    and a distribution may backport that, so the configuration has to say.
    """
    config = _configuration(release)
    if config is None:
        raise SttError(
            f"this real-time kernel, {release}, may let one packet overwrite another, and its configuration "
            f"is not there to say: provide {_BOOT}/config-{release}, or boot a kernel that is not real-time"
        )
    version = tuple(map(int, re.findall(r"\d+", release)[:2]))
    predates_option = _LOCK_OPTION not in config and version < _LOCK_OPTIONAL_UPSTREAM
    if not predates_option and f"{_LOCK_OPTION}=y" not in config:
        raise SttError(
            f"this real-time kernel, {release}, lets one packet's program preempt another's, which could mix "
            f"two tenants' frames: boot one built with {_LOCK_OPTION}=y, or one that is not real-time"
        )


def _configuration(release: str) -> str | None:
    if _BUILT_IN_CONFIG.exists():
        return gzip.decompress(_BUILT_IN_CONFIG.read_bytes()).decode()
    installed = _BOOT / f"config-{release}"
    return installed.read_text() if installed.exists() else None
