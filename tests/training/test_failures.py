"""One failing process stops all of them, with its error."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from relation_rcnn import InputError, Interrupted
from relation_rcnn.training import failures
from relation_rcnn.training.failures import FirstFailure
from relation_rcnn.training.launch import launch


def fail_while_the_first_process_is_stuck():
    failures.GRACE_SECONDS = 0.5
    if dist.get_rank() == 1:
        raise InputError("b.jpg is damaged.")
    time.sleep(600)  # as in one of NCCL's collectives, which nothing interrupts


def test_a_failure_stops_a_process_that_is_stuck():
    start = time.monotonic()
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="^b.jpg is damaged.$"):
        pool.submit(launch, fail_while_the_first_process_is_stuck, 2).result()
    assert time.monotonic() - start < 300


def test_a_second_launch_under_torchrun_finds_nothing_of_the_first(monkeypatch):
    """Its store outlives each call, and a process that read an old address there would hang."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    environment = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": store.port}
    environment |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("detectron2.utils.comm._LOCAL_PROCESS_GROUP", None)
    counts = []
    for _ in range(2):
        launch(lambda: counts.append(dist.group.WORLD.get_group_store().add("calls", 1)))
    assert counts == [1, 1]


@pytest.mark.parametrize(
    "error, kind, text",
    [
        (InputError("No such split."), InputError, "No such split."),
        (Interrupted("Saved it.", 15), Interrupted, "Saved it."),
        (FileNotFoundError(2, "No such file", "a.jpg"), FileNotFoundError, "a.jpg"),
        (OSError(28, "No space left on device", "run/log.txt"), OSError, "run/log.txt"),
        (ZeroDivisionError("in a mapper"), RuntimeError, "Process 2 failed"),
    ],
)
def test_every_process_reports_the_first_error_and_not_its_consequence(
    monkeypatch, error, kind, text
):
    monkeypatch.setattr(failures, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(failures, "GRACE_SECONDS", 0.01)
    store, abandoned, reported = dist.HashStore(), threading.Event(), []

    def abandon(first):
        reported.append(first)
        abandoned.set()

    with FirstFailure(store, 0, abandon):
        for rank, own in ((2, error), (1, RuntimeError("Connection closed by peer"))):
            with pytest.raises(kind) as raised, FirstFailure(store, rank, print):
                raise own
            reported.append(raised.value)
        assert abandoned.wait(60)
    assert len(reported) == 3
    assert all(text in str(each) and str(error) in str(each) for each in reported)
