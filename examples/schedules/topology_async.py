"""The same lost update in asyncio: an await sits between get and update."""

import asyncio


async def validate(value):
    await asyncio.sleep(0)  # stands for a remote call
    return value


class Manager:
    def __init__(self):
        self.options = {}

    async def set_option(self, node, name, value):
        options = dict(self.options.get(node, {}))
        options[name] = await validate(value)
        self.options[node] = options


class FixedManager(Manager):
    async def set_option(self, node, name, value):
        value = await validate(value)
        self.options[node] = {**self.options.get(node, {}), name: value}


async def deliver(manager, node, **events):
    """Each event arrives a few loop turns after the one before, which hides the bug."""

    async def arrive(turns, name, value):
        for _ in range(turns):
            await asyncio.sleep(0)
        await manager.set_option(node, name, value)

    await asyncio.gather(*(arrive(3 * number, *event) for number, event in enumerate(events.items())))
