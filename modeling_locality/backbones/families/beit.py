"""transformers' BEiT."""

from ..transformers_family import TransformersFamily


class BeitFamily(TransformersFamily):
    name = "BEiT"
    model_types = ("beit",)
