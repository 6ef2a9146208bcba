"""A watched container acts as the plain one does, each change to it can race, and what is not watched is said."""

import re

SOURCE = """
import _thread, collections, contextlib, queue

def early(condition=threading.Condition()):
    return condition  # Unlike a global's, its methods are not bound afresh for a watch.


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def quietly(source, box):
    function = eval(f"lambda it: {source}")
    def call():
        with contextlib.suppress(KeyError, RuntimeError):
            function(box.it)
    return call


CHANGES = [
    ("[1, 2, 3]", "it.pop(0)", "it[1]"),
    ("[[1], [2]]", "it[0].append(1)", "[list(each) for each in it]"),
    ("{1, 2}", "it.discard(1)", "list(x for x in it)"),
    ("{1, 2}", "it.remove(1)", "list(x for x in it)"),
    ("{1: 2}", "it.__delitem__(1)", "it[1]"),
    ("{1: 2}", "it.pop(1)", "list(reversed(it.items()))"),
    ("{1: 2}", "it.clear()", "it.get(1)"),
    ("{1: 2}", "it.__ior__({1: 3})", "(it[1], len(it.keys().mapping))"),
]

@pytest.mark.parametrize(("value", "change", "read"), CHANGES)
def test_racy(threadguard, value, change, read):
    box = threadguard.watch(Box(it=eval(value)))
    together(quietly(change, box), quietly(read, box))

@pytest.mark.parametrize(("value", "change", "read"), CHANGES)
def test_safe(threadguard, value, change, read):
    box, plain = threadguard.watch(Box(it=eval(value))), eval(value)
    for source in read, change:
        assert eval(source, {"it": box.it}) == eval(source, {"it": plain})
    assert box.it == plain

def test_racy_list_that_is_added_later(threadguard):
    box = threadguard.watch(Box(it=[]))
    box.it.extend([[1], [2]])
    together(quietly("it[0].append(1)", box), quietly("[[x for x in each] for each in it]", box))

def test_racy_deletion(threadguard):
    box = threadguard.watch(Box(it=1))
    together(lambda: delattr(box, "it"), lambda: getattr(box, "it", None))

def test_racy_in_a_thread_with_no_code_of_its_own(threadguard):
    box = threadguard.watch(Box(it=1))
    _thread.start_new_thread(setattr, (box, "it", (2,)))
    while object.__getattribute__(box, "it") == 1:
        time.sleep(0.001)
    box.it = 3

def test_racy_in_several_pairs(threadguard):
    box = threadguard.watch(Box(it=1))
    together(
        lambda: setattr(box, "it", 2),
        lambda: setattr(box, "it", 3),
        lambda: setattr(box, "it", 4),
    )

def test_safe_when_watched_twice(threadguard):
    table = threadguard.watch({})
    assert threadguard.watch(table) is table

def test_safe_beside_a_holder_that_came_before_the_watch(threadguard):
    box, lock, inside, go = Box(it=1), threading.Lock(), threading.Event(), threading.Event()
    def work():
        for _ in range(2):
            with lock:
                inside.set()
                go.wait()
                box.it += 1
    (thread := threading.Thread(target=work)).start()
    inside.wait()
    threadguard.watch(box)
    go.set()
    with lock:
        box.it += 1
    thread.join()

def test_safe_once_a_lock_is_seen_to_be_free(threadguard):
    box, lock = threadguard.watch(Box(it=1)), threading.Lock()
    def work():
        box.it = 2
        lock.release()
    def poll():
        while lock.locked():
            time.sleep(0.001)
        box.it = 3
    lock.acquire()
    together(poll, work)

def test_safe_with_an_alias_that_outlives_the_watch(threadguard):
    box = threadguard.watch(Box(kept=[], dropped=[]))
    cycle = [box.dropped]
    cycle.append(cycle)
    KEPT[:] = box, box.kept

def test_safe_after_that_watch():
    box, alias = KEPT
    together(lambda: alias.append(1), lambda: alias.clear())
    assert box.kept is alias and type(box.dropped) is list

def test_safe_when_off(threadguard):
    box = threadguard.watch(Box(it=1), severity="off")
    together(lambda: setattr(box, "it", 2), lambda: box.it)

def test_safe_through_a_raw_thread_and_an_early_condition(threadguard):
    box, done = threadguard.watch(Box(it=1)), queue.SimpleQueue()
    box.it = 2
    def bump():
        with early():
            box.it += 1
    def bump_by_hand():
        early().acquire()
        box.it += 1
        early().release()
    together(bump, bump_by_hand)
    _thread.start_new_thread(lambda: done.put_nowait(box.it), ())
    assert done.get() == 4

def test_safe_beside_a_queue_that_refuses(threadguard):
    box, pending = threadguard.watch(Box(it=1)), queue.Queue(1)
    with pytest.raises(queue.Empty):
        pending.get_nowait()
    pending.put(box)
    with pytest.raises(queue.Full):
        pending.put_nowait(box)
    together(lambda: setattr(pending.get(), "it", 2))
    assert box.it == 2

def test_unwatchable(threadguard):
    class Registry(dict): pass
    threadguard.watch(Box(pair=([], 1), custom=Registry()))
    threadguard.watch(Registry())
    threadguard.watch(threading.local())
    chain = None
    for _ in range(3000):
        chain = Box(rest=chain)
    threadguard.watch(chain)
    threadguard.watch(Box(**{f"pair{number}": ([], 1) for number in range(20)}))
"""


def test_changes_to_containers(suite):
    outcome = suite(SOURCE, grace="30")
    names = {case.get("name") for case in outcome.junit}
    assert outcome.failed == {name for name in names if name.startswith("test_racy")}
    assert {(each["kind"], each["test"].split("::")[1]) for each in outcome.errors} == {
        ("race", name) for name in outcome.failed
    }
    assert {each["test"] for each in outcome.report["unchecked"]} == {"test_it.py::test_unwatchable"}
    (several,) = (each for each in outcome.errors if each["test"].endswith("several_pairs"))
    assert several["notes"][-1]["label"] == "likewise"
    reasons = "\n".join(each["reason"] for each in outcome.report["unchecked"])
    said = [
        "in a tuple",
        "it is a Registry",
        "only the attributes of Registry",
        "threading.local",
        r"only the first \d+ objects",
        r"\d+ more containers",
    ]
    assert [each for each in said if not re.search(each, reasons)] == []
