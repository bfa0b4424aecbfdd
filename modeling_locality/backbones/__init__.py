"""Loading, observing and converting the families of vision transformers."""
