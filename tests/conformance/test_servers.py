"""The Java REST server accepts connections from this host only."""

import psutil


def test_the_rest_server_listens_only_on_loopback(java_rest_server, java_rest_properties):
    connections = psutil.Process(java_rest_server.process.pid).net_connections()
    addresses = {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}
    assert addresses == {("127.0.0.1", int(java_rest_properties["uri"].rpartition(":")[2]))}
