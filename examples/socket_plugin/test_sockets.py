import socket

LISTENERS = []


def test_broken():
    LISTENERS.append(socket.create_server(("127.0.0.1", 0)))
    assert LISTENERS[-1].getsockname()[1] > 0


def test_fixed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert listener.getsockname()[1] > 0
