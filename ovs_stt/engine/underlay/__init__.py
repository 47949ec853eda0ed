"""The network between the hosts: who may send STT, where it is heard, and the path to each peer."""
