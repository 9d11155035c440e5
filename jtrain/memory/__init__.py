"""What a step keeps in memory, and what its compiled program needs and does."""
