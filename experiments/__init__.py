"""The lectures' claims, measured. Each module has `measure`, and a `main` that prints and draws."""
