"""Each file describes one family of models or a few close relatives, and `backbones/registry.py` lists them."""
