"""Flow control: which requests may go on, and when. docs/flow-control.md is the manual.

- `admission` is the way in. It bounds the requests in flight, and owns the queue if there is one.
- `dispatcher` runs the queue, and asks the router for a worker as each request leaves it.
- `fair_queue` puts the waiting requests in order.
- `room` tells whether a worker can take one more request.
- `working_set` tells whether a worker's cache can take one more conversation.
- `quotas` counts each tenant's requests and tokens against its allowance for a minute.
"""
