import threading


class Till:
    def __init__(self):
        self.stock, self.cash = threading.Lock(), threading.Lock()

    def sell(self):
        with self.stock:
            self.pay()

    def pay(self):
        with self.cash:
            pass

    def refund(self):
        with self.cash:
            self.restock()

    def restock(self):
        with self.stock:
            pass


class FixedTill(Till):
    def refund(self):
        with self.stock:
            self.pay()


def serve(till):
    for name in ("sell", "refund"):
        clerk = threading.Thread(target=getattr(till, name), name=name)
        clerk.start()
        clerk.join()


def test_broken_till():
    serve(Till())


def test_fixed_till():
    serve(FixedTill())
