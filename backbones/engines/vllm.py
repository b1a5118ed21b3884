"""vLLM as the engine for a causal model's scores, states and text."""

import multiprocessing
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rankstack.backbones.adapters import ADAPTER_CONFIG, read_adapter_config, write_for_causal_model
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines.base import Engine, Output, Reply, Sampling
from rankstack.backbones.memory import place
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.backbones.vllm_limits import lora_rank, model_length
from rankstack.core.errors import UserError
from rankstack.core.files import read_json

MOST_OPTIONS = 64


class VllmEngine(Engine):
    prompts_between_saves = 512  # it gains from a long queue

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, output: Output, runtime: Runtime, trainable: bool
    ) -> None:
        import vllm
        from vllm.config import PoolerConfig
        from vllm.lora.request import LoRARequest

        super().__init__()
        self.tokenizer, config = tokenizer, checkpoint.config
        length = model_length(checkpoint)
        tokenizer.limit = min(tokenizer.limit, length - 1)
        arguments: dict[str, Any] = {
            "model": checkpoint.base[0],
            "revision": checkpoint.base[1],
            "dtype": str(runtime.dtype).removeprefix("torch."),
            "trust_remote_code": config.trust_remote_code,
            "enable_prefix_caching": True,
            "tensor_parallel_size": place(checkpoint, runtime).gpus,
            "max_logprobs": MOST_OPTIONS,
            "logprobs_mode": "processed_logprobs",  # taken after other tokens are ruled out, so no option is missed
            "generation_config": "vllm",  # the model's own would add penalties that transformers isn't given
        }
        if runtime.is_before_ampere:
            arguments["attention_backend"] = "TRITON_ATTN"
        if output == "last_state":
            pooler = PoolerConfig(pooling_type="LAST", use_activation=False)
            arguments |= {"runner": "pooling", "convert": "embed", "pooler_config": pooler}
        self._adapter = None
        if checkpoint.adapter:
            self._folder = tempfile.TemporaryDirectory(prefix="rankstack-")
            write_for_causal_model(checkpoint.adapter, Path(self._folder.name))
            self._adapter = LoRARequest("adapter", 1, self._folder.name)
            arguments |= {
                "enable_lora": True,
                "max_lora_rank": lora_rank(read_json(checkpoint.adapter / ADAPTER_CONFIG)["r"]),
            }
        others = set(multiprocessing.active_children())
        self._llm = vllm.LLM(**arguments | config.vllm | {"max_model_len": length})
        self._workers = set(multiprocessing.active_children()) - others
        self._shut_down = weakref.finalize(self, self._llm.llm_engine.engine_core.shutdown)
        self._device = runtime.torch_device()

    @classmethod
    def check(cls, checkpoint: Checkpoint, output: Output) -> None:
        if output not in ("last_state", "token_logits") or checkpoint.is_bidirectional:
            raise UserError("backbone.engine=vllm serves only a causal model's last token, or its choice of answers.")
        if checkpoint.adapter:
            read_adapter_config(checkpoint.adapter, for_vllm=True)

    def final_states(self, sequences: Sequence[Tokens]) -> Tensor:
        results = self._llm.embed(_prompts(sequences), lora_request=self._adapter, use_tqdm=False)
        return torch.tensor([result.outputs.embedding for result in results], device=self._device)

    def token_logits(self, sequences: Sequence[Tokens], token_ids: list[int]) -> Tensor:
        from vllm import SamplingParams

        params = SamplingParams(
            max_tokens=1, temperature=0, allowed_token_ids=token_ids, logprobs=len(token_ids), detokenize=False
        )
        results = self._llm.generate(_prompts(sequences), params, lora_request=self._adapter, use_tqdm=False)
        tables = [result.outputs[0].logprobs[0] for result in results]
        if any(token not in table for table in tables for token in token_ids):
            raise UserError("vLLM gave no score for one of the options. Use backbone.engine=transformers.")
        return torch.tensor([[table[token].logprob for token in token_ids] for table in tables], device=self._device)

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Reply]:
        from vllm import SamplingParams

        params = [
            SamplingParams(max_tokens=sampling.max_tokens, temperature=sampling.temperature, seed=sampling.seed + nth)
            for nth in range(len(prompts))
        ]
        results = self._llm.generate(_prompts(prompts), params, lora_request=self._adapter, use_tqdm=False)
        outputs = [result.outputs[0] for result in results]
        return [Reply(output.text.strip(), complete=output.finish_reason == "stop") for output in outputs]

    def close(self) -> None:
        self._shut_down()
        for worker in self._workers:  # the GPU's memory goes only with them, and the next stage needs it
            worker.join(timeout=60)


def _prompts(sequences: Sequence[Tokens]) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": each.ids} for each in sequences]
