"""From a whole config to what is trained: a language model, a user's Flax model, or a tabular regression."""
