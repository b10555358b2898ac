"""Self-checks, which compare an optimized backend with the reference before its first use."""
