"""Four kinds of bug that published libraries have shipped, each with its fix."""

import asyncio
import threading


class Sessions:
    def __init__(self):
        self.tokens = {"ann": "token"}

    def expire(self):
        self.tokens.clear()

    def token_of(self, name):
        if name in self.tokens:
            return self.tokens[name]
        return None


class FixedSessions(Sessions):
    def token_of(self, name):
        return self.tokens.get(name)


class Pool:
    def __init__(self):
        self.idle = ["connection"]

    async def query(self):
        connection = self.idle.pop()
        await asyncio.sleep(0.001)  # the greeting
        try:
            await asyncio.sleep(0.001)
        finally:
            self.idle.append(connection)


class FixedPool(Pool):
    async def query(self):
        connection = self.idle.pop()
        try:
            await asyncio.sleep(0.001)
            await asyncio.sleep(0.001)
        finally:
            self.idle.append(connection)


class Prices:
    table = None

    @classmethod
    def of(cls, item):
        if cls.table is None:
            cls.table = {}
            cls.table["tea"] = 3
        return cls.table[item]


class FixedPrices:
    table = None

    @classmethod
    def of(cls, item):
        if cls.table is None:
            cls.table = {"tea": 3}
        return cls.table[item]


class Till:
    def __init__(self):
        self.stock, self.cash = threading.Lock(), threading.Lock()

    def sell(self):
        with self.stock, self.cash:
            pass

    def refund(self):
        with self.cash, self.stock:
            pass


class FixedTill(Till):
    def refund(self):
        with self.stock, self.cash:
            pass
