"""The one table of what each model architecture needs, and of which fast paths are meant for it.

An architecture that isn't listed runs as transformers runs it. A listed one still has each fast path checked.
"""

from typing import Any, Literal, NamedTuple

from torch import nn

Unpadding = Literal["bert", "modernbert", "mpnet", "deberta"]


class Family(NamedTuple):
    packs: bool = False
    """It takes positions from `position_ids` and honours a 4D mask. ALiBi and recurrent models do neither."""
    unpads: Unpadding | None = None
    """The architecture whose layers its own are laid out as, if they can run without padding."""
    reserved_positions: int = 0
    """Positions are counted from the padding id, so this many of `max_position_embeddings` are never used."""
    body: str = "AutoModel"
    """The transformers class that gives its token states."""


FAMILIES = {
    **dict.fromkeys(("bert", "electra"), Family(unpads="bert")),
    **dict.fromkeys(("camembert", "roberta", "xlm-roberta"), Family(unpads="bert", reserved_positions=2)),
    **dict.fromkeys(("data2vec-text", "longformer", "xlm-roberta-xl"), Family(reserved_positions=2)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "llama", "mistral", "phi3"), Family(packs=True)),
    **dict.fromkeys(("qwen2", "qwen3", "smollm3"), Family(packs=True)),
    "mpnet": Family(unpads="mpnet", reserved_positions=2),
    "modernbert": Family(unpads="modernbert"),
    "deberta-v2": Family(unpads="deberta"),
    "t5": Family(body="T5EncoderModel"),
    "mt5": Family(body="MT5EncoderModel"),
    "umt5": Family(body="UMT5EncoderModel"),
    "longt5": Family(body="LongT5EncoderModel"),
    **dict.fromkeys(("bart", "mbart"), Family()),  # the only other encoder-decoders that need no decoder input
}


def family_of(architecture: Any) -> Family:
    return FAMILIES.get(architecture.model_type, Family())


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Its transformer layers, which are its largest list of modules."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))
