"""One file per family. `backbones/registry.py` lists them."""
