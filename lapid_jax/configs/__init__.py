"""One file for each named config. `defaults.py` lists every key, and `presets.py` the methods."""
