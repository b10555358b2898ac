"""Shared code of the fact probes: templates, ranks, aggregation and display."""
