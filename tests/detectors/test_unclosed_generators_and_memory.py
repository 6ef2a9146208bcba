"""Under `unclosed`: async generators whose cleanup is left undone, and shared memory that is not unlinked."""

import os

import pytest
from harness import ASYNCIO, HAS_LOOP_SCOPE, needs

ENABLE = "--threadguard-enable=unclosed"
GENERATORS = """
    import contextlib

    async def pages():
        try:
            while True:
                yield 1
        finally:
            await asyncio.sleep(0.01)

    async def plain():
        while True:
            yield 1

    async def quick():
        with contextlib.nullcontext():
            yield 1

    async def outer():
        async with contextlib.AsyncExitStack():
            async for page in pages():
                yield page

    async def first_of(generator):
        async for page in generator:  # origin
            return page
"""


def test_async_generators(suite):
    source = """
    async def test_breaks():
        await first_of(pages())

    async def test_breaks_after_many_that_ended():
        ended = [quick() for _ in range(300)]
        for generator in ended:
            await first_of(generator)
            await generator.aclose()
        ended.clear()
        await first_of(pages())

    def test_breaks_under_asyncio_run():
        asyncio.run(first_of(pages()))

    async def test_nested_is_one_finding():
        await first_of(outer())

    def test_loop_closed_under_it():
        loop = asyncio.new_event_loop()
        KEPT.append(pages())
        loop.run_until_complete(first_of(KEPT[-1]))
        loop.close()

    @pytest.mark.asyncio(loop_scope="module")
    async def test_kept_on_a_shared_loop():
        KEPT.append(pages())
        await first_of(KEPT[-1])

    async def test_nothing_to_clean_up():
        await first_of(plain())

    async def test_cleanup_without_await():
        await first_of(quick())

    async def test_never_begun():
        KEPT.append(pages())

    async def test_closed():
        async with contextlib.aclosing(pages()) as stream:
            await first_of(stream)

    async def test_waits_for_asyncio_to_close_it():
        await first_of(pages())
        await asyncio.sleep(0)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    @pytest.fixture
    async def stream():
        async with contextlib.aclosing(pages()) as stream:
            yield stream

    async def test_closed_by_a_fixture(stream):
        await first_of(stream)
    """
    guilty = ("breaks", "breaks_under_asyncio_run", "nested_is_one_finding", "loop_closed_under_it")
    guilty += ("breaks_after_many_that_ended",)
    outcome = suite(GENERATORS + source, ENABLE, *ASYNCIO)
    if not HAS_LOOP_SCOPE:  # An old pytest-asyncio closes its loop before any cleanup has run.
        guilty = (*guilty, "cleanup_without_await")
    outcome.assert_blames(*(("unclosed", f"test_{name}") for name in (*guilty, "kept_on_a_shared_loop")))


def test_an_async_generator_on_uvloop(suite):
    needs("uvloop")
    source = """
    import uvloop

    def test_breaks():
        uvloop.run(first_of(pages()))
    """
    suite(GENERATORS + source, ENABLE).assert_blames(("unclosed", "test_breaks"))


@pytest.mark.skipif(os.name == "nt", reason="Windows frees a block with its last handle")
def test_shared_memory(suite):
    source = """
    import atexit
    from multiprocessing.managers import SharedMemoryManager
    from multiprocessing.shared_memory import ShareableList, SharedMemory

    def unlink_at_exit(block):
        atexit.register(lambda name=block.name: SharedMemory(name).unlink())
        return block

    def test_dropped():
        unlink_at_exit(SharedMemory(None, True, 8))  # origin

    def test_list():
        unlink_at_exit(ShareableList([1]).shm).close()  # origin

    @pytest.fixture
    def forgetful():
        return unlink_at_exit(SharedMemory(create=True, size=8))  # origin

    def test_fixture(forgetful):
        pass

    @pytest.fixture(scope="module")
    def block():
        block = SharedMemory(create=True, size=8)
        yield block
        block.unlink()

    def test_reader(block):
        SharedMemory(block.name).close()

    def test_unlinked_through_another_handle():
        SharedMemory(SharedMemory(create=True, size=8).name).unlink()

    def test_unlinked_by_another_process():
        with SharedMemoryManager() as manager:
            manager.SharedMemory(8)
    """
    blamed = ("test_dropped", "test_list", "forgetful")
    suite(source, ENABLE).assert_blames(*(("unclosed", name) for name in blamed))
