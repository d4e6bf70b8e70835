"""The benchmark behind `python -m anyattn bench`."""
