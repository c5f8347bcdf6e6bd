"""Postgres and S3 on loopback, behind proxies that delay every round trip."""

import asyncio
import multiprocessing
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized

from tests.support.postgres import Postgres
from tests.support.s3 import S3


@dataclass(frozen=True)
class RemoteServers:
    database_url: str
    s3_properties: dict[str, str]
    round_trip_seconds: Synchronized
    """The delay, which is 0 at first. TCP handshakes aren't delayed."""


@contextmanager
def start_remote_servers():
    """Runs moto and the proxies in a child process, so that they don't hold the client's GIL."""
    processes = multiprocessing.get_context("spawn")
    delay, (connection, child_connection) = processes.Value("d", 0), processes.Pipe()
    with Postgres() as postgres:
        process = processes.Process(
            target=_run_servers, args=(postgres.port, delay, child_connection)
        )
        process.start()
        child_connection.close()
        try:
            proxy_port, s3_properties = connection.recv()
            url = postgres.create_database().replace(f":{postgres.port}/", f":{proxy_port}/")
            yield RemoteServers(url, s3_properties, delay)
        finally:
            # A SIGTERM would leave it waiting for the thread that polls the pipe.
            process.kill()
            process.join()


def _run_servers(postgres_port, delay, connection):
    async def serve_proxies(s3):
        s3_port = await _start_proxy(int(s3.endpoint.rpartition(":")[2]), delay)
        properties = s3.create_warehouse() | {"s3.endpoint": f"http://127.0.0.1:{s3_port}"}
        connection.send((await _start_proxy(postgres_port, delay), properties))
        # The pipe becomes readable when the parent exits.
        await asyncio.to_thread(connection.poll, None)

    with S3() as s3:
        asyncio.run(serve_proxies(s3))


async def _start_proxy(server_port, delay):
    # The event loop holds only weak references to its tasks.
    tasks = set()

    async def handle_client(client_reader, client_writer):
        tasks.add(asyncio.current_task())
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", server_port)
        await asyncio.gather(
            _forward_bytes(client_reader, server_writer, delay),
            _forward_bytes(server_reader, client_writer, delay),
        )

    proxy = await asyncio.start_server(handle_client, "127.0.0.1", 0)
    return proxy.sockets[0].getsockname()[1]


async def _forward_bytes(reader, writer, delay):
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while chunk := await reader.read(1 << 20):
            loop.call_later(delay.value / 2, writer.write, chunk)
    loop.call_later(delay.value / 2, writer.close)
