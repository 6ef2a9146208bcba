"""A camera records in a task. asyncio.run would hide the leak, by cancelling the task on its way out."""

import asyncio


class BrokenCamera:
    def start(self):
        self.frames = asyncio.Queue()
        self._recording = asyncio.create_task(self._record(), name="recording")

    async def _record(self):
        while True:
            await self.frames.get()
            self.frames.task_done()

    async def stop(self):
        await self.frames.join()


class FixedCamera(BrokenCamera):
    async def stop(self):
        await self.frames.join()
        self._recording.cancel()
        await asyncio.wait([self._recording])


async def record_one_frame(camera):
    camera.start()
    await camera.frames.put("frame")
    await camera.stop()
    assert camera.frames.empty()


def test_broken():
    asyncio.run(record_one_frame(BrokenCamera()))


def test_fixed():
    asyncio.run(record_one_frame(FixedCamera()))
