"""LoRA (arXiv 2106.09685) through peft. The adapters live inside the model, and every saved model has them merged."""

import copy

from torch import nn
from transformers import PreTrainedModel

_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "fc1", "fc2"]


def add_lora(model: PreTrainedModel, rank: int) -> None:
    """Add adapters to the blocks' linear layers, and freeze the rest of the backbone."""
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=_TARGETS), model.base_model)
    del model.base_model.peft_config  # with it, transformers would save only the adapters
    model.has_lora = True


def has_lora(model: nn.Module) -> bool:
    return getattr(model, "has_lora", False)


def merged(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the model with the adapters merged into its weights."""
    from peft.tuners.lora import Linear

    plain = type(model)(copy.deepcopy(model.config))
    state = {name.replace(".base_layer", ""): tensor for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            state[f"{name}.weight"] = state[f"{name}.weight"] + module.get_delta_weight("default").detach()
    plain.load_state_dict({name: tensor for name, tensor in state.items() if ".lora_" not in name})
    return plain
