"""Other devices, imitated on the CPU."""

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def take_the_gpu_path(monkeypatch):
    monkeypatch.setattr("modeling_locality.extensions.attention._on_cpu", lambda tensor: False)


class LikeMps(TorchFunctionMode):
    """Refuses what MPS refuses. Whatever comes from a weight counts as on the device, until `.cpu()`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if func is F.scaled_dot_product_attention and torch.is_grad_enabled():
            needs = [tensor.requires_grad for tensor in given]
            assert any(needs[:3]) or not any(needs), "MPS has no backward pass for the mask alone"
        result = func(*args, **kwargs)
        if func is torch.Tensor.cpu:
            return result.clone()
        if any(isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "on_mps") for tensor in given):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    assert tensor.dtype != torch.float64, f"MPS has no float64, which {func.__name__} asks for"
                    tensor.on_mps = True
        return result


def replicate(model):
    """What `nn.DataParallel` makes for each GPU at each step: shallow copies that share the original's hook tables."""
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in copies.items():
        replica._modules = {name: copies.get(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.clone())
    return copies[model]
