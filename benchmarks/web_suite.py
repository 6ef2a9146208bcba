"""The "web" workload of instructions.py: 300 tests of a small async application, through a blocking test client.

As in the suites of web frameworks, each test has a portal thread with its own loop, and each request is a few tasks.
"""

import asyncio
import json
import threading
from concurrent.futures import Future
from email.message import Message
from email.parser import Parser
from urllib.parse import parse_qs, urlsplit

import pytest


class Shop:
    def __init__(self):
        self.items = {}

    async def handle(self, method, url, headers, body):
        parts = urlsplit(url)
        name = parts.path.rpartition("/")[2]
        if method == "PUT":
            self.items[name] = json.loads(body)
        user, item = await asyncio.gather(self.user(headers), self.item(name, parse_qs(parts.query)))
        return 200 if item else 404, json.dumps({"user": user, "item": item})

    async def user(self, headers):
        await asyncio.sleep(0)
        return Parser().parsestr(headers)["Authorization"]

    async def item(self, name, query):
        await asyncio.sleep(0)
        return {key: value for key, value in self.items.get(name, {}).items() if key in query.get("field", [key])}


class Client:
    def __init__(self, app):
        self.app = app
        self.portal = threading.Thread(target=lambda: asyncio.run(self.serve()))
        self.ready = Future()

    async def serve(self):
        stopping = asyncio.Event()
        self.ready.set_result((asyncio.get_running_loop(), stopping))
        await stopping.wait()

    def __enter__(self):
        self.portal.start()
        self.loop, self.stopping = self.ready.result()
        return self

    def __exit__(self, *error):
        self.loop.call_soon_threadsafe(self.stopping.set)
        self.portal.join()

    def request(self, method, url, data=None):
        headers = Message()
        headers["Host"], headers["Authorization"], headers["Accept"] = "shop.test", "ann", "application/json"
        call = self.app.handle(method, url, headers.as_string(), json.dumps(data))
        status, body = asyncio.run_coroutine_threadsafe(call, self.loop).result()
        return status, json.loads(body)


@pytest.fixture
def app():
    return Shop()


@pytest.fixture
def client(app):
    with Client(app) as client:
        yield client


@pytest.mark.parametrize("price", range(300))
def test_item(client, price):
    assert client.request("PUT", "/items/tea", {"price": price, "unit": "kg"})[0] == 200
    assert client.request("GET", "/items/tea?field=price") == (200, {"user": "ann", "item": {"price": price}})
