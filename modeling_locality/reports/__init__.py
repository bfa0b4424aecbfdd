"""HTML reports, model cards, and the result objects that a notebook displays."""
