"""Networks that turn a batch of windows into embeddings, each beside its frozen config."""
