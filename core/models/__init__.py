"""Locating, validating and loading models."""
