"""A login renews its token on a timer of the event loop."""

import asyncio


class BrokenLogin:
    def renew(self):
        self.token = "token"
        self._renewal = asyncio.get_running_loop().call_later(3600, self.renew)

    def log_out(self):
        self.token = None


class FixedLogin(BrokenLogin):
    def log_out(self):
        self._renewal.cancel()
        self.token = None


async def log_in_and_out(login):
    login.renew()
    login.log_out()
    assert login.token is None


def test_broken():
    asyncio.run(log_in_and_out(BrokenLogin()))


def test_fixed():
    asyncio.run(log_in_and_out(FixedLogin()))
