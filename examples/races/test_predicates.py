from predicates import LockedPlugin, Plugin, schedule_all

PODS = [f"pod-{number}" for number in range(8)]


def test_broken_plugin(threadguard):
    plugin = threadguard.watch(Plugin())
    assert schedule_all(plugin, PODS) == [["volumes"]] * len(PODS)


def test_fixed_plugin(threadguard):
    plugin = threadguard.watch(LockedPlugin())
    assert schedule_all(plugin, PODS) == [["volumes"]] * len(PODS)
