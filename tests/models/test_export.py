import pytest
import torch

from tests.support.models import LOCAT, tiny


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny(**LOCAT, num_register_tokens=2)

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiling_the_whole_graph_keeps_the_loss_and_the_gradients(backend):
    model = tiny(**LOCAT, num_register_tokens=2, num_hidden_layers=1).train()
    batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 2])}
    losses = [each(**batch).loss for each in (model, torch.compile(model, fullgraph=True, backend=backend))]
    results = [(loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_export_with_any_batch_size():
    model, pixels = Logits().eval(), torch.randn(5, 3, 12, 20)
    exported = torch.export.export(model, (pixels[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(exported.module()(pixels), model(pixels))
