import copy

import pytest
import torch

from rankstack.backbones.fastpaths import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3)])
def test_results_and_gradients_equal_torchs_own(shape, frozen):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.Linear(24, 4, bias=False))
    plain[0].requires_grad_(not frozen)
    swapped, rows = copy.deepcopy(plain), torch.randn(*shape, 8, requires_grad=True)
    onednn.use_in(swapped)
    assert type(swapped[0]) is onednn.Linear

    def step(model):
        result = model(rows)
        wanted = [rows, *(weight for weight in model.parameters() if weight.requires_grad)]
        return result, torch.autograd.grad(result.sin().sum(), wanted)

    torch.testing.assert_close(step(swapped), step(plain))
