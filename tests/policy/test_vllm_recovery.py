"""What the vLLM engine does while its only server is away. The server is a mock: `make test-vllm` has real ones."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest
from engine_requests import request

from sandgym import ConfigError, RunError
from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.http import ServerClient, ServerError
from sandgym.policy.engines.vllm.engine import VllmEngine
from sandgym.policy.engines.vllm.replica import Replica

REFUSED = ServerError("connection refused", None, retryable=False)


@asynccontextmanager
async def running(process=None, **settings):
    config = VllmConfig(**settings)
    replica = Replica("http://127.0.0.1:9", config, process)
    engine = VllmEngine([replica], AsyncMock(), config, Mock(sleeps=False), Mock())
    try:
        async with asyncio.timeout(20):
            yield engine
    finally:
        await engine.close()
        await replica.close()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    call_once = AsyncMock()
    monkeypatch.setattr(ServerClient, "call_once", call_once)
    return call_once


async def test_a_restart_that_fails_in_any_way_ends_the_run_and_does_not_hang_it(server, tmp_path):
    server.side_effect = REFUSED
    process = AsyncMock(log_path=tmp_path / "log", **{"start.side_effect": OSError("Cannot allocate memory")})
    process.log_path.touch()
    async with running(process) as engine:
        with pytest.raises(RunError, match=r"no vLLM server is left.*Cannot allocate memory"):
            await engine.generate(request([3]))
    assert process.start.await_count == 3


async def test_a_sync_does_not_wait_for_a_lost_server_and_requests_do(server):
    probe = Mock(requests=[], **{"verify.return_value.gap": 0.001})
    async with running() as engine:
        await engine.sync(Mock(), 0, probe)
        server.side_effect = REFUSED
        assert await engine.sync(Mock(), 1, probe) == 0.001
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2):
                await engine.generate(request([3]))


async def test_a_server_that_lists_no_model_is_refused(server):
    server.side_effect = [{"version": "0.33.0"}, {"data": []}]
    replica = Replica("http://127.0.0.1:9", VllmConfig())
    with pytest.raises(ConfigError, match="does not answer as vLLM does"):
        await replica.check(Mock(), Mock())
    await replica.close()


async def test_a_server_that_hides_its_statistics_is_not_taken_for_hung(server, caplog):
    server.side_effect = ServerError("not found", 404, retryable=False)
    async with running(stall_seconds=0.1) as engine:
        while server.await_count < 25:
            await asyncio.sleep(0.05)
        assert engine.replicas[0].state == "live" and caplog.text.count("counts no tokens") == 1
