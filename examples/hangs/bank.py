import threading


class BrokenLedger:
    def __init__(self):
        self.accounts, self.journal = threading.Lock(), threading.Lock()

    def post(self, meanwhile):
        with self.accounts:
            meanwhile()
            with self.journal:
                pass

    def audit(self, meanwhile):
        with self.journal:
            meanwhile()
            with self.accounts:
                pass


class FixedLedger(BrokenLedger):
    def audit(self, meanwhile):
        with self.accounts:  # the same order as post()
            meanwhile()
            with self.journal:
                pass
