"""The routing policies. Each gives every candidate a cost, and the lowest cost wins.

`POLICIES` is the only list of policies. docs/routing.md compares them, and docs/extending.md shows
how to add one.
"""

from kvatlas.routing.policies import published
from kvatlas.routing.policies.candidates import Policy
from kvatlas.routing.policies.least_delay import least_delay

DEFAULT_POLICY = "kvatlas"
POLICIES: dict[str, Policy] = {
    DEFAULT_POLICY: least_delay,
    "round-robin": published.round_robin,
    "least-load": published.least_load,
    "lmetric": published.lmetric,
    "dynamo": published.dynamo,
    "llm-d": published.llm_d,
    "trtllm": published.trtllm,
}
