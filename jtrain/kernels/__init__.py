"""One folder per operation: a reference, a file per backend, and the dispatch between them."""
