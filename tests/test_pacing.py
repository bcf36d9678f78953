import pytest

from plugbox import pacing


async def test_unasked_work_runs_free_for_a_burst_then_gets_a_tenth_of_the_time_and_recovers(monkeypatch):
    clock, slept = [1000.0], []

    async def sleep(seconds):
        slept.append(max(seconds, 0))
        clock[0] += slept[-1]

    async def work(times):
        slept.clear()
        for _ in range(times):
            clock[0] += 0.001
            await ration.charge(0.001)
        return sum(slept)

    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(pacing, "asyncio", type("Loop", (), {"sleep": sleep}))
    ration = pacing.Ration()
    assert await work(10) == 0
    assert await work(1000) == pytest.approx(9, abs=0.1)
    clock[0] += 1
    assert await work(10) == 0
