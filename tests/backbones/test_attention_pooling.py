import torch

from rankstack.backbones.attention_pooling import AttentionPooling
from tests.support.building import disturb


def test_an_lstm_saves_though_its_weights_are_views_of_one_buffer(tmp_path):
    pooling = disturb(AttentionPooling(8, "lstm_attention"))
    weights = list(pooling.lstm.parameters())
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(weights).detach(), weights)  # as cuDNN does
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    pooling.save(str(tmp_path))
    torch.testing.assert_close(AttentionPooling.load(str(tmp_path)).state_dict(), pooling.state_dict())
