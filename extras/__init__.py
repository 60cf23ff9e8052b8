"""The lectures' other algorithms, one self-contained script each."""
