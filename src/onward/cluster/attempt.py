"""Keys of their own for the processes that torchrun starts anew.

torchrun keeps one store through all restarts, so a process that comes early would read the addresses of dead ones.
Its count of restarts cannot tell the attempts apart, as each node counts only its own failures.
"""

import secrets
import time

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]


def fresh_keys(store: Store, rank: int, size: int, timeout: float) -> Store:
    """A part of `store` that no earlier attempt has used. Each process asks the leader for it under a new name."""
    own = secrets.token_hex(8)
    if rank:
        store.set(f"onward/asks/{rank}", own)
        attempt = store.get(f"onward/answer/{own}").decode()
        store.set(f"onward/{attempt}/heard/{rank}", "")
        return PrefixStore(f"onward/{attempt}", store)

    deadline, awaited = time.monotonic() + timeout, list(range(1, size))
    while awaited := [other for other in awaited if not store.check([f"onward/{own}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"process {awaited[0]} did not come within {timeout:g} seconds.")
        for other in awaited:  # the question may be a dead process's, so keep looking until the answer is heard
            if store.check([f"onward/asks/{other}"]):
                store.set(f"onward/answer/{store.get(f'onward/asks/{other}').decode()}", own)
        time.sleep(0.02)
    return PrefixStore(f"onward/{own}", store)
