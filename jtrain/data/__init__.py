"""From users' files to batches: sources > readers > record_forms > preprocess > corpus > packing > batches."""
