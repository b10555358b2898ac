"""The relevance table, which training, probes and reports read. `factlab.relevance` builds it."""
