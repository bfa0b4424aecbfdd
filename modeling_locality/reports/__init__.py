"""HTML pages, plots, overlays and model cards."""
