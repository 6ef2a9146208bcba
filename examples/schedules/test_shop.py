import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import shop

pytestmark = pytest.mark.explore_schedules(count=30)


def check_expiry(sessions):
    timer = threading.Timer(0.02, sessions.expire)
    timer.start()
    try:
        assert sessions.token_of("ann") in ("token", None)
    finally:
        timer.join()


async def query_with_deadline(pool):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.5):
            await pool.query()


def check_deadline(pool):
    asyncio.run(query_with_deadline(pool))
    assert pool.idle == ["connection"]


def check_first_use(prices):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(prices.of, ["tea", "tea"])) == [3, 3]


def check_locks(till):
    with ThreadPoolExecutor(2) as pool:
        pool.submit(till.sell)
        pool.submit(till.refund)


def test_broken_expiry():
    check_expiry(shop.Sessions())


def test_fixed_expiry():
    check_expiry(shop.FixedSessions())


def test_broken_deadline():
    check_deadline(shop.Pool())


def test_fixed_deadline():
    check_deadline(shop.FixedPool())


def test_broken_first_use():
    check_first_use(shop.Prices)


def test_fixed_first_use():
    check_first_use(shop.FixedPrices)


def test_broken_locks():
    check_locks(shop.Till())


def test_fixed_locks():
    check_locks(shop.FixedTill())
