"""transformers' BEiT, which can be analysed but not converted."""

from ..family import Family
from ..transformers_family import TransformersFamily


class BeitFamily(TransformersFamily):
    name = "BEiT"
    model_types = ("beit",)
    forward_flags = {}
    spec = Family.spec  # Our ViT has no relative position bias.
