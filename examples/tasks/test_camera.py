"""A camera records in a task and refreshes its token on a timer. The runner would hide both leaks."""

import asyncio


class Camera:
    def arm(self):
        self.recording = asyncio.create_task(self._record())
        self.refresh = asyncio.get_running_loop().call_later(3600, self.arm)

    async def _record(self):
        while True:
            await asyncio.sleep(60)

    async def stop_recording(self):
        self.recording.cancel()
        await asyncio.wait([self.recording])


async def use_camera(*, stop_recording, cancel_refresh):
    camera = Camera()
    camera.arm()
    await asyncio.sleep(0)
    was_recording = not camera.recording.done()
    if stop_recording:
        await camera.stop_recording()
    if cancel_refresh:
        camera.refresh.cancel()
    return was_recording


def test_broken_task():
    assert asyncio.run(use_camera(stop_recording=False, cancel_refresh=True))


def test_broken_loop_timer():
    assert asyncio.run(use_camera(stop_recording=True, cancel_refresh=False))


def test_fixed():
    assert asyncio.run(use_camera(stop_recording=True, cancel_refresh=True))
