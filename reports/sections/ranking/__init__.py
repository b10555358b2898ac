"""The tables of ranking results: any result that has "compared" in its provenance."""
