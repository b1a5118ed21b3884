import pytest
import torch

from rankstack.backbones import devices


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"cpu_name": "AMD EPYC"}, True),
        ({"cpu_name": "Intel Xeon"}, False),
        ({"cpu_name": "Intel", "amx_bf16": 1}, True),
    ],
)
def test_avx512_bf16_alone_is_no_gain_on_intel(monkeypatch, capabilities, expected):
    monkeypatch.setattr(devices, "cpu_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert devices.cpu_gains_from_bf16.__wrapped__() is expected
