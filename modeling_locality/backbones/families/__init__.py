"""Each file describes one family of models, and `backbones/registry.py` lists them."""
