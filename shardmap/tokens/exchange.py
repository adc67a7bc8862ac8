"""One hop on the way to the experts: an exchange on fixed buffers, and its way back."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..comm.peers import Peers
from ..kernels.varying import vary, varying_axes
from ..schedule.transports import Hop
from .routing import take


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """Sends each token once to every peer that it has an expert behind, while there is room.

    Attributes:
        peers: who exchanges.
        source: for each row that is sent, its token. Past the end for padding. None if every
            token goes to every peer.
        places: for each token, the rows that it is sent in. The others are past the end.
        overflows: whether a token found no room.
    """

    peers: Peers = dataclasses.field(metadata={"static": True})
    source: Array | None = None
    places: Array | None = None
    overflows: Array | bool = False

    @classmethod
    def of(cls, hop: Hop, targets: Array) -> "Exchange":
        """`targets` is `[T, k]`: each choice's peer, or a number past the last for none."""
        (tokens, k), (peers, room) = targets.shape, hop
        if room is None:
            return cls(peers)
        numbers, length = jnp.arange(peers.count, dtype=jnp.int32), peers.count * room
        wanted = (targets[:, :, None] == numbers[None, None]).any(1)
        rank = jnp.cumsum(wanted, 0, jnp.int32) - 1
        places = jnp.where(wanted & (rank < room), numbers[None] * room + rank, length)
        if k < peers.count:
            places = jnp.sort(places, 1)[:, :k]
        source = vary(jnp.full(length, tokens, jnp.int32), varying_axes(targets))
        each = lax.broadcasted_iota(jnp.int32, places.shape, 0)
        return cls(
            peers, source.at[places].set(each, mode="drop"), places, (rank[-1] >= room).any()
        )

    def there(self, name: str, x: Array) -> Array:
        """From a row for each token here, to one for each that arrives, or zeros."""
        if self.source is None:
            return self.peers.all_gather(name, x)
        return self.peers.all_to_all(name, take(x, self.source))

    def back(self, name: str, x: Array) -> Array:
        """The reverse. It sums what each token's peers return, and floats in f32."""
        if self.places is None:
            return self.peers.reduce_scatter(name, x)
        returned = self.peers.all_to_all(name, x)
        wide = jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        terms = (take(returned, place).astype(wide) for place in self.places.T)
        return functools.reduce(operator.add, terms).astype(x.dtype)
