"""Files of 20 MB, in a process that may have 1 GB."""

import subprocess

import pytest

from ovs_stt.lab import STT_COMMAND

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]

HOSTS = "hosts:\n" + "".join(f"  h{n}: {{address: 192.0.2.{n + 1}}}\n" for n in range(200)) + "networks:\n"


def check(tmp_path, networks, ports_each):
    path = tmp_path / "networks.yaml"
    with path.open("w") as file:
        file.write(HOSTS)
        for n in range(networks):
            ports = ", ".join(f"h{(n + port) % 200}/v{n}-{port}" for port in range(ports_each))
            file.write(f"  n{n}: {{key: {n}, ports: [{ports}]}}\n")
    assert path.stat().st_size > 20_000_000
    command = ["prlimit", f"--as={2**30}", *STT_COMMAND, "controller", "--check", path]
    return subprocess.run(command, capture_output=True, text=True)


def test_one_with_over_a_million_ports_loads(tmp_path):
    result = check(tmp_path, 64_000, 20)
    assert (result.stderr, result.stdout[-19:]) == ("", "The file is valid.\n")


def test_one_with_too_many_values_is_refused_for_that(tmp_path):
    (message,) = check(tmp_path, 450_000, 1).stderr.splitlines()
    assert "over 2,000,000 names and values" in message
