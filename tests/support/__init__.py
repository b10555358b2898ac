"""Builders, stubs and reference implementations for the tests."""
