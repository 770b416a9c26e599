"""Which card each rank takes, and whether the ranks can train on theirs together."""

from typing import NamedTuple

from xpnn.backend.arrays import card_number
from xpnn.backend.cuda import cards
from xpnn.distributed.job import place


def own_card() -> str:
    """The ranks on a machine take its cards in turn."""
    return f"cuda:{place().rank_on_machine % max(cards.count(), 1)}"


def opened(device: str) -> str:
    """The device, with this rank's card for "cuda". A rank works on no other."""
    device = own_card() if device == "cuda" else device
    is_card = isinstance(device, str) and device.startswith("cuda:") and device[5:].isdecimal()
    if is_card and card_number(device) < cards.count():
        cards.make_default(card_number(device))
    return device


class Offer(NamedTuple):
    """What a rank has to train on."""

    card: str | None
    has_nccl: bool = False


def offer(device: str) -> Offer:
    if device == "cpu" or not cards.count():
        return Offer(None)
    from cupy.cuda import nccl

    return Offer(cards.identity(card_number(device)), nccl.available)


def obstacle(offers: list[Offer]) -> str | None:
    """Why ranks that all have a card cannot add up their gradients on them."""
    names = [one.card for one in offers]
    for rank, (card, has_nccl) in enumerate(offers):
        if (first := names.index(card)) != rank:
            return (
                f"ranks {first} and {rank} would share a card, which NCCL refuses; start no more "
                "ranks on a machine than it has cards, or use device='cpu'"
            )
        if not has_nccl:
            return (
                f"rank {rank} has no NCCL; pip install nvidia-nccl-cu13 (or -cu12 where nvidia-smi "
                "shows CUDA 12), or use device='cpu'"
            )
    return None
