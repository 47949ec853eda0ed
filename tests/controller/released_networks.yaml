# Written for version 0.1.0. It must go on meaning what released_networks.json says that it meant then.
listen: 192.0.2.1:6653
status: 9653
unlisted_ports: ignore
mac_age: 120
x-small: &small {mac_limit: 64, port_mac_limit: 8}
hosts:
  a: {dpid: 1, address: 192.0.2.1}
  b: {dpid: "0000000000000002", address: 192.0.2.2, stt_port: tunnel}
  rack10: {address: 192.0.2.10, ovsdb: "tcp:192.0.2.10"}
  rack11: {dpid: 0xb, address: 192.0.2.11, ovsdb: "unix:/run/rack11.sock"}
networks:
  red:
    key: 100
    port_security: true
    ports:
      - {port: a/red0, mac: "52:54:00:00:00:01", ips: [10.0.0.1, 10.1.0.0/24, "2001:db8:1::1"]}
      - {port: b/red0, mac: "00:00:5e:00:01:07"}
      - {port: a/trunk, vlan: 10}
  blue: {key: 0x1122334455667788, ports: ["*/blue*", {port: a/trunk, vlan: 20}], <<: *small}
  green: {key: 300, join: true, ports: ["rack[10-11]/tap[10-20]", "a/vm{01..12}"]}
  grey: {key: 400, ports: ["rack[21-30]/tap0"]}
