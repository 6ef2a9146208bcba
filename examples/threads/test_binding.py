from binding import BrokenScheduler, FixedScheduler


def test_broken():
    scheduler = BrokenScheduler()
    scheduler.schedule("pod-1")
    scheduler.stop()
    assert scheduler.bound == []


def test_fixed():
    scheduler = FixedScheduler()
    scheduler.schedule("pod-1")
    scheduler.stop()
    assert scheduler.bound == []
