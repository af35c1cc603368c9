"""Our own worker, in this process."""

from kvatlas.worker.app import running
from kvatlas.worker.served import load
from kvatlas.worker.settings import WorkerSettings


async def own_worker(stack, model="tiny", **settings):
    """Its URL. It serves as `m` until the stack is closed."""
    served = load(WorkerSettings(model=str(model), **{"names": ["m"], **settings}))
    return await stack.enter_async_context(running(served))
