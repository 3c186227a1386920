import functools
import threading
import time

from canonjax import parallel


def test_a_worker_takes_over_the_cores_that_others_have_left(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    both_busy = threading.Barrier(2)

    def is_alone():
        return parallel.parallel_map(lambda _: threading.get_ident(), "ab") == [threading.get_ident()] * 2

    def work(lingers):
        both_busy.wait(60)
        seen = [is_alone()]
        both_busy.wait(60)
        for _ in range(6000 * lingers):
            if not is_alone():
                return [*seen, False]
            time.sleep(0.01)
        return seen

    assert parallel.parallel_map(work, [False, True]) == [[True], [True, False]]


def test_a_lone_thread_launches_one_job_ahead_and_keeps_the_order(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 1)
    events = []

    def launch(name):
        events.append(name)
        return lambda: events.append(name.upper()) or name

    assert parallel.overlapped([functools.partial(launch, name) for name in "abc"]) == ["a", "b", "c"]
    assert "".join(events) == "abAcBC"
