"""Probes: ways to measure what a model knows."""
