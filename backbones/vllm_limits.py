"""What vLLM sets aside when it starts. Its engine and the memory estimate both go by this."""

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.core.errors import UserError

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the only values that it takes
DEFAULT_LENGTH = 8192  # a model's own limit can reserve more cache than a GPU has
# Its own defaults on a GPU of under 70 GiB. Larger ones get larger batches, which are small beside their memory.
DEFAULTS = {"gpu_memory_utilization": 0.9, "max_num_batched_tokens": 8192, "max_num_seqs": 256}


def lora_rank(rank: int) -> int:
    if rank > LORA_RANKS[-1]:
        raise UserError(f"vLLM serves adapters up to rank {LORA_RANKS[-1]}, and this one has {rank}.")
    return next(size for size in LORA_RANKS if size >= rank)


def model_length(checkpoint: Checkpoint) -> int:
    """Its `max_model_len`. It won't start without room to cache that many tokens."""
    config = checkpoint.config
    length: int = (config.vllm.get("max_model_len") or config.max_tokens or DEFAULT_LENGTH) + 1  # for the answer
    return min(length, checkpoint.position_limit or length)
