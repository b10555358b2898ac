"""Code that every command shares: models, backends, training, corpora, I/O, records and errors."""
