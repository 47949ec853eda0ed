from ipaddress import ip_network

import pytest

from ovs_stt.daemon.setting import parse_networks
from ovs_stt.errors import SttError

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("text", "networks"),
    [
        ("", []),
        ("192.0.2.0/24", ["192.0.2.0/24"]),
        (" 192.0.2.0/24, 2001:DB8::/32,\n", ["192.0.2.0/24", "2001:db8::/32"]),
        ("192.0.2.7 192.0.2.7/32", ["192.0.2.7/32"]),
        ("192.0.2.0/255.255.255.0", ["192.0.2.0/24"]),
    ],
)
def test_values_as_people_type_them(text, networks):
    assert parse_networks(text) == [ip_network(network) for network in networks]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("true", "'true' is not an address or a network"),
        ("192.0.2.0/24,192.0.2.0/33", "'192.0.2.0/33' is not an address"),
        ("192.0.2.1/24", "write 192.0.2.0/24 for the network, or 192.0.2.1 for the one host"),
        ("::ffff:192.0.2.1", "write it as IPv4"),
        (",".join(f"2001:db8::{n:x}" for n in range(4097)), "more than 4096"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_value_names_its_remedy(text, complaint):
    with pytest.raises(SttError, match=complaint):
        parse_networks(text)
