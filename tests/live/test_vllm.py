"""The gateway before real vLLM servers. docs/development.md says how to start them."""

import pytest

from tests.live.conversations import check_conversations
from tests.live.servers import running_gateway


def test_predictions_equal_cached_tokens_and_follow_ups_stay_warm(request):
    workers = request.config.getoption("--worker")
    if len(workers) < 2:
        pytest.skip("needs two real vLLM servers: --worker=URL --worker=URL")
    with running_gateway(request, workers) as gateway:
        check_conversations(gateway)
