"""Other devices, imitated on the CPU."""


def replicate(model):
    """What `nn.DataParallel` makes for each GPU at each step: shallow copies that share the original's hook tables."""
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in copies.items():
        replica._modules = {name: copies.get(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.clone())
    return copies[model]
