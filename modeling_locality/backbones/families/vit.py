"""transformers' ViT."""

from ..transformers_family import TransformersFamily


class ViTFamily(TransformersFamily):
    name = "ViT"
    model_types = ("vit",)
    gains_from_readout = True
    pools_cls = True
    dropped = {r"^pooler\.": "ViT's tanh pooler; `pooler_output` is the normalised CLS token"}
