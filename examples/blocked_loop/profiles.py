"""An asynchronous service in front of a synchronous database driver."""

import asyncio
import time


def query(user):
    time.sleep(0.4)  # stands for the driver's round trip
    return {"user": user}


class BrokenProfiles:
    """Every other request waits while one query runs."""

    async def fetch(self, user):
        return query(user)


class FixedProfiles:
    async def fetch(self, user):
        return await asyncio.to_thread(query, user)
