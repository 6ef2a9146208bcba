"""Twisted. Its ports and connections are sockets, which unclosed/ knows."""
