"""Text in, vectors or token scores out: loading, adapters, batching, packing and engines."""
