"""Observing any ViT; test-time registers; probes; plots and the report."""
