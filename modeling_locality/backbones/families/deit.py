"""transformers' distilled DeiT: a ViT with a distillation token, which becomes our first register."""

from transformers import PreTrainedModel

from ..spec import ModelSpec
from ..transformers_family import TransformersFamily


class DeiTFamily(TransformersFamily):
    name = "distilled DeiT"
    model_types = ("deit",)
    num_class_tokens = 2
    pools_cls = True
    rules = [("distillation_token", "register_tokens"), ("cls_classifier", "classifier")]
    dropped = {r"^pooler\.": "DeiT's tanh pooler; `pooler_output` is the normalised CLS token"}

    def spec(self, model: PreTrainedModel) -> ModelSpec:
        spec = super().spec(model)
        spec.fields |= {"num_register_tokens": 1, "register_position_embeddings": True}
        if "distillation_classifier.weight" in spec.tensors:
            spec.join_distilled_classifiers("distillation_classifier")
        return spec
