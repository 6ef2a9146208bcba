"""Whose is a resource, and what holds it?"""
