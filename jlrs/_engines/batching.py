"""How many fits to run at once on a device."""

import jax

from jlrs._jax.memory import total_memory
from jlrs._jax.tracing import platform
from jlrs._measurements import Measurements

_CPU_BYTES = 5 * 2**20  # a batch should stay in the cache
_CPU_FEWEST, _CPU_MOST = 8, 32  # a smaller batch saves less than `vmap` costs
_COPIES = 6  # working memory of a fit, in multiples of its data and Jacobian


def numbers_held(X: Measurements, parameters: int, shared: bool) -> int:
    """About how many numbers a fit to these measurements holds. `shared` ones are held once for the batch."""
    data = 0 if shared else sum(leaf.size for leaf in jax.tree.leaves(X))
    jacobian = 0 if X.cellwise or platform() == "cpu" else parameters  # a CPU holds one at a time
    return data + len(X) * (8 + jacobian) + 8 * parameters * min(parameters, 1500)


def budget(device: jax.Device) -> int:
    """The bytes that one call may hold. Two may be under way, beside the user's own arrays."""
    return total_memory(device) // 3


def batch_size(count: int, numbers: int, itemsize: int, device: jax.Device | None = None) -> int:
    """The batch for `count` fits that each hold about `numbers` numbers, evened out over the batches."""
    device = device or jax.local_devices(backend=platform())[0]
    if device.platform == "cpu":
        most = min(_CPU_BYTES // (numbers * itemsize), _CPU_MOST)
        most = most if most >= _CPU_FEWEST else 1
    else:
        most = min(budget(device) // (_COPIES * numbers * itemsize), 2**14)
    batches = -(-count // max(most, 1))
    return -(-count // batches)
