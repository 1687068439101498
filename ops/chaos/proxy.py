"""A proxy in front of Redis that, when told to, loses replies or delivers requests late."""

import asyncio
import threading

import uvloop


class Proxy:
    def __init__(self, server_port):
        self.replies_to_lose = self.requests_to_delay = 0
        self._server_port, self._loop = server_port, uvloop.new_event_loop()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._loop.run_until_complete(listening).sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, requests, client):
        try:
            replies, server = await asyncio.open_connection("127.0.0.1", self._server_port)
        except OSError:
            return client.close()
        return await asyncio.gather(
            self._forward(requests, server, client),
            self._answer(replies, client),
            return_exceptions=True,
        )

    async def _forward(self, requests, server, client):
        try:
            while data := await requests.read(1 << 20):
                if self.requests_to_delay and b"FCALL" in data:
                    # The client gives up and sends it again. Then the first one arrives after all.
                    self.requests_to_delay -= 1
                    client.close()
                    await asyncio.sleep(0.3)
                    server.write(data)
                    await asyncio.sleep(0.3)
                    return
                server.write(data)
        finally:
            server.close()

    async def _answer(self, replies, client):
        try:
            while data := await replies.read(1 << 20):
                if self.replies_to_lose:
                    self.replies_to_lose -= 1
                    return
                client.write(data)
        finally:
            client.close()
