"""The experiments of the five papers, each on its own form of the model."""
