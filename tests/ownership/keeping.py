"""The ways in which a module keeps what `make()` starts: lazy singletons, and the real leaks that look like them."""

from typing import NamedTuple

SINGLETON, LEAK, GROWS, HELD_BY_OLDER = "singleton", "leak", "grows with each test", "held by an older object"


class Way(NamedTuple):
    verdict: str
    module: str
    test: str
    """`it` is the module, and `key` differs between tests."""
    leaks_in: str
    """The keys of the tests that must be blamed for a leak."""


WAYS_TO_KEEP = {}


def way(name, verdict, *lines, test="it.use()", leaks_in="ab"):
    WAYS_TO_KEEP[name] = Way(verdict, "\n".join(lines), test, leaks_in)


def service(name, *lines):
    """The same class is a singleton or a leak, by where its instance comes from."""
    cls = "\n".join(lines)
    getter = "one = None\ndef get():\n    global one\n    if one is None: one = Service()\n    return one"
    way(f"older_{name}", SINGLETON, cls, "ONE = Service()", test="it.ONE.send()")
    way(f"getters_{name}", SINGLETON, cls, getter, test="it.get().send()")
    way(f"new_{name}", LEAK, cls, test="it.Service().send()")
    way(f"new_kept_{name}", LEAK, cls, "ALL = []", test="it.ALL.append(it.Service()); it.ALL[-1].send()")


# fmt: off
way("getter_made_by_a_decorator", SINGLETON, "ALL = {}", "class Runner:", "    it = None", "    def run(self):",
    "        if self.it is None: self.it = make()", "def decorate(name):", "    def inner():",
    "        if name not in ALL: ALL[name] = Runner()", "        ALL[name].run()", "    return inner",
    "use = decorate('main')")
way("is_none", SINGLETON, "_it = None", "def use():", "    global _it", "    if _it is None: _it = make()")
way("falsy", SINGLETON, "_it = None", "def use():", "    global _it", "    if not _it: _it = make()")
way("early_return", SINGLETON, "_it = None", "def use():", "    global _it", "    with LOCK:",
    "        if _it is not None: return _it", "        _it = make()")
way("double_check", SINGLETON, "_it = None", "def use():", "    global _it", "    if _it is None:",
    "        with LOCK:", "            if _it is None: _it = make()")
way("either", SINGLETON, "_it = None", "def use():", "    global _it", "    _it = _it or make()")
way("conditional", SINGLETON, "_it = None", "def use():", "    global _it", "    _it = make() if _it is None else _it")
way("alias", SINGLETON, "_it = None", "def use():", "    global _it", "    known = _it",
    "    if known is None: _it = known = make()")
way("named_condition", SINGLETON, "_it = None", "def use():", "    global _it", "    is_first = _it is None",
    "    if is_first: _it = make()")
way("walrus", SINGLETON, "_it = None", "def use():", "    global _it", "    if (known := _it) is None: _it = make()")
way("sentinel", SINGLETON, "_it = UNSET = object()", "def use():", "    global _it",
    "    if _it is UNSET: _it = make()")
way("name_error", SINGLETON, "def use():", "    global _it", "    try: return _it",
    "    except NameError: _it = make()")
way("matched", SINGLETON, "_it = None", "def use():", "    global _it", "    match _it:",
    "        case None: _it = make()")
way("in_globals", SINGLETON, "def use():", "    if 'it' not in globals(): globals()['it'] = make()")
way("setter", SINGLETON, "_it = None", "def keep(it):", "    global _it", "    _it = it", "def use():",
    "    if _it is None: keep(make())")
way("predicate", SINGLETON, "_it = None", "def is_ready(): return _it is not None", "def use():", "    global _it",
    "    if not is_ready(): _it = make()")
way("health_check", SINGLETON, "_it = None", "def is_broken(it):", "    for _ in (): return True", "    return False",
    "def use():", "    global _it", "    if _it is None or is_broken(_it): _it = make()")
way("unforced", SINGLETON, "_it = None", "def use(force=False):", "    global _it",
    "    if force or _it is None: _it = make()")
way("flag_up", SINGLETON, "_it = False", "def use():", "    global _it", "    if not _it:", "        _it = True",
    "        make()")
way("flag_down", SINGLETON, "_it = True", "def use():", "    global _it", "    if _it:", "        make()",
    "        _it = False")
way("counter", SINGLETON, "_it = 0", "def use():", "    global _it", "    if _it == 0: make()", "    _it += 1")
way("state", SINGLETON, "_it = State.NEW", "def use():", "    global _it", "    if _it == State.NEW:",
    "        _it = State.RUNNING", "        make()")
way("state_word", SINGLETON, "_it = 'new'", "def use():", "    global _it", "    if _it in ('new', 'stopped'):",
    "        _it = 'running'", "        make()")
way("pid", SINGLETON, "_it = None", "def use():", "    global _it", "    if _it != os.getpid():",
    "        _it = os.getpid()", "        make()")
way("only_its_queue", SINGLETON, "_it = None", "def use():", "    global _it", "    if _it is None:",
    "        _it = collections.deque()", "        make()")
way("event", SINGLETON, "ON = threading.Event()", "def use():", "    if ON.is_set(): return", "    ON.set()",
    "    make()")
way("flag_in_dict", SINGLETON, "STATE = {'on': False}", "def use():", "    if not STATE['on']:",
    "        STATE['on'] = True", "        make()")
way("name_in_set", SINGLETON, "SEEN = set()", "def use(name):", "    if name not in SEEN:", "        SEEN.add(name)",
    "        make()", test="it.use(str(1))")
way("empty_list", SINGLETON, "ALL = []", "def use():", "    if not ALL: ALL.append(make())")
way("filled_up", SINGLETON, "ALL = []", "def use():", "    while len(ALL) < 2: ALL.append(make())")
way("key_in", SINGLETON, "ALL = {}", "def use(name):", "    if name not in ALL: ALL[name] = make()",
    test="it.use(str(1))")
way("key_get", SINGLETON, "ALL = {}", "def use(name):", "    known = ALL.get(name)",
    "    if known is None: ALL[name] = make()", test="it.use(str(1))")
way("key_error", SINGLETON, "ALL = {}", "def use(name):", "    try: return ALL[name]",
    "    except KeyError: ALL[name] = make()", test="it.use('db')")
way("key_error_passed", SINGLETON, "ALL = {}", "def use():", "    try: return ALL['db']", "    except KeyError: pass",
    "    ALL['db'] = make()")
way("suppressed", SINGLETON, "ALL = {}", "def use():", "    with contextlib.suppress(KeyError): return ALL['db']",
    "    ALL['db'] = make()")
way("default_dict", SINGLETON, "ALL = collections.defaultdict(make)", "def use():", "    return ALL['db']")
way("weak_keys", SINGLETON, "ALL = weakref.WeakKeyDictionary()", "def use():",
    "    if ALL.get(State) is None: ALL[State] = make()")
way("default_argument", SINGLETON, "def use(known=[]):", "    if not known: known.append(make())")
way("function_attribute", SINGLETON, "def use():", "    if not hasattr(use, 'it'): use.it = make()")
way("namespace", SINGLETON, "NS = types.SimpleNamespace(it=None)", "def use():",
    "    if NS.it is None: NS.it = make()")
way("thread_local", SINGLETON, "LOCAL = threading.local()", "def use():",
    "    if getattr(LOCAL, 'it', None) is None: LOCAL.it = make()")
way("context_variable", SINGLETON, "VAR = contextvars.ContextVar('it', default=None)", "def use():",
    "    if VAR.get() is None: VAR.set(make())")
way("argument", SINGLETON, "APP = types.SimpleNamespace(it=None)", "def ensure(app):",
    "    if app.it is None: app.it = make()", "def use():", "    ensure(APP)")
way("cache", SINGLETON, "@functools.cache", "def use(): return make()")
way("closure", SINGLETON, "def once(function):", "    result = None", "    def wrapper():", "        nonlocal result",
    "        if result is None: result = function()", "    return wrapper", "use = once(make)")
way("module_getattr", SINGLETON, "def __getattr__(name):", "    if name != 'client': raise AttributeError(name)",
    "    return globals().setdefault(name, make())", test="it.client")
way("class_method", SINGLETON, "class Service:", "    it = None", "    @classmethod", "    def get(cls):",
    "        if cls.it is None: cls.it = make()", "use = Service.get")
way("class_from_instance", SINGLETON, "class Service:", "    __it = None", "    def __init__(self):",
    "        if self.__it is None: type(self).__it = make()", "use = Service")
way("class_flag", SINGLETON, "class Service:", "    on = False", "    def __init__(self):", "        if not self.on:",
    "            Service.on = True", "            make()", "use = Service")
way("class_dict", SINGLETON, "class Service:", "    all = {}", "    def __init__(self):",
    "        if 'db' not in self.all: self.all['db'] = make()", "use = Service")
way("metaclass", SINGLETON, "class Once(type):", "    all = {}", "    def __call__(cls):",
    "        if cls not in cls.all: cls.all[cls] = super().__call__()", "class use(metaclass=Once):",
    "    def __init__(self): self.it = make()")
way("dunder_new", SINGLETON, "class use:", "    one = None", "    def __new__(cls):",
    "        if cls.one is None: cls.one = super().__new__(cls)", "        return cls.one", "    def __init__(self):",
    "        if not hasattr(self, 'it'): self.it = make()")
way("starts_something_else", SINGLETON, "_it = None", "def _ensure():", "    global _it",
    "    if _it is None: _it = make()", "def start_span(): _ensure()", test="it.start_span()")
way("own_local", SINGLETON, "class Local:", "    def __init__(self): vars(self)['all'] = {}",
    "    def __setattr__(self, name, value): self.all[name] = value", "    def __getattr__(self, name):",
    "        if name not in self.all: raise AttributeError(name)", "        return self.all[name]", "LOCAL = Local()",
    "def use():", "    try: return getattr(LOCAL, 'it')", "    except AttributeError: LOCAL.it = make()")
way("shared_by_what_is_started", SINGLETON, "class Server:", "    shared = None", "    def start(self):",
    "        if Server.shared is None: Server.shared = make()", test="it.Server().start()")
way("getter_used_by_start", SINGLETON, "ALL = []", "def metrics():", "    if not ALL: ALL.append(make())",
    "def start(): metrics()", test="it.start()")
way("started_from_within", SINGLETON, "class Service:", "    it = None", "    def start(self):",
    "        if self.it is None: self.it = make()", "    def send(self): self.start()", "use = Service().send")
way("long_chain", SINGLETON, "class Query:", "    def more(self): return self.more() if ALL is None else self",
    "ALL, Q = [], Query()", "def use():", "    if Q" + ".more()" * 40 + " and not ALL: ALL.append(make())")

way("option_default", LEAK, "class use:", "    beats = False", "    def __init__(self):", "        self.beats = True",
    "        if self.beats: self.it = make()")
way("unguarded", LEAK, "_it = None", "def use():", "    global _it", "    _it = make()")
way("restarted", LEAK, "_it = None", "def use():", "    global _it", "    if _it is not None: str(_it)",
    "    _it = make()")
way("forced", LEAK, "_it = None", "def use(force=False):", "    global _it",
    "    if force or _it is None: _it = make()", test="it.use(force=True)")
way("reset", LEAK, "_it = None", "def use():", "    global _it", "    if _it is None: _it = make()",
    test="it.use(); it._it = None")
way("patched_away", LEAK, "_it = None", "def use():", "    global _it", "    if _it is None: _it = make()",
    test="key == 'a' and it.use(); monkeypatch.setattr(it, '_it', None); it.use()")
way("flag_patched", LEAK, "_it = False", "def use():", "    global _it", "    if not _it:", "        _it = True",
    "        make()", test="monkeypatch.setattr(it, '_it', False); it.use()")
way("counted", LEAK, "_it = 0", "def use():", "    global _it", "    if _it < 100:", "        _it += 1",
    "        make()")
way("setting", LEAK, "ON, ALL = True, []", "def use():", "    if ON: ALL.append(make())")
way("setting_patched", LEAK, "ON, ALL = False, []", "def use():", "    if ON and len(ALL) < 100: ALL.append(make())",
    test="monkeypatch.setattr(it, 'ON', True); it.use()")
way("setting_beside_it", LEAK, "APP = {'on': False}", "def use():", "    if APP['on']: APP['last'] = make()",
    test="monkeypatch.setitem(it.APP, 'on', True); it.use()")
way("setting_set_by_test", LEAK, "ON = False", "def use():", "    if ON: make()",
    test="it.ON = True; it.use(); it.ON = False")
way("bounded_list", LEAK, "ALL = []", "def use():", "    if len(ALL) >= 100: return", "    ALL.append(make())")
way("unknown_bound", LEAK, "ALL = {}", "def use(key):", "    if len(ALL) < int('100'): ALL[key] = make()",
    test="it.use(key)")
way("subscribers", LEAK, "ALL = {'news': []}", "def use(topic):", "    if topic in ALL: ALL[topic].append(make())",
    test="it.use(str('news'))")
way("checked", LEAK, "ALL = {}", "def use(key):", "    if key in ALL: raise KeyError(key)", "    ALL[key] = make()",
    test="it.use(key)")
way("set_default", LEAK, "ALL = {}", "def use():", "    ALL.setdefault('db', make())")
way("own_argument", LEAK, "def use(app):", "    if app.it is None: app.it = make()",
    test="it.use(it.types.SimpleNamespace(it=None))")
way("asked_for", LEAK, "class Service:", "    it = None", "    def _ensure(self):",
    "        if self.it is None: self.it = make()", "    def start(self): self._ensure()", "ONE = Service()",
    test="it.ONE.start()", leaks_in="a")
way("asked_of_module", LEAK, "_it = None", "def _ensure():", "    global _it", "    if _it is None: _it = make()",
    "def start_server(): _ensure()", "def stop_server(): ...", test="it.start_server()", leaks_in="a")

way("manager", HELD_BY_OLDER, "class Feeds:", "    def __init__(self): self.on, self.all = True, []",
    "    def follow(self):", "        if self.on: self.all.append(make())", "use = Feeds().follow")

way("key_for_each_test", GROWS, "ALL = {}", "def use(key):", "    if key not in ALL: ALL[key] = make()",
    test="it.use(key)")
way("cache_for_each_test", GROWS, "@functools.cache", "def use(key): return make()", test="it.use(key)")
way("replaced_for_each_test", GROWS, "_it = _key = None", "def use(key):", "    global _it", "    global _key",
    "    if _it is None or _key != key: _it, _key = make(), key", test="it.use(key)")

service("lazy", "class Service:", "    def __init__(self): self.it = None", "    def send(self):",
    "        if self.it is None: self.it = make()")
service("slotted", "class Service:", "    __slots__ = ('it',)", "    def send(self):",
    "        if not hasattr(self, 'it'): self.it = make()")
service("cached_property", "class Service:", "    @functools.cached_property", "    def it(self): return make()",
    "    def send(self): return self.it")
service("property", "class Service:", "    it = None", "    @property",
    "    def is_running(self): return self.it is not None", "    def send(self):",
    "        if not self.is_running: self.it = make()")
service("private_start", "class Service:", "    it = None", "    def _start_worker(self):",
    "        if self.it is None: self.it = make()", "    def send(self): self._start_worker()")
service("enum_default", "@dataclasses.dataclass", "class Service:", "    state: State = State.NEW",
    "    def send(self):", "        if self.state is State.NEW: self.state, self.it = State.RUNNING, make()")
service("flag_default", "class Service:", "    closed = True", "    def send(self):",
    "        if self.closed: self.closed, self.it = False, make()")
