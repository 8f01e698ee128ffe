"""What differs between torch's releases. scripts/test-oldest takes the other branches."""

import threading
import warnings
from datetime import timedelta

import pytest
import torch
from torch.distributed import FileStore, HashStore, PrefixStore, TCPStore

from asynclog import AsyncLogWarning
from asynclog.device.torch_private import connect_again

STORES = {
    "tcp": lambda: TCPStore("127.0.0.1", 0, is_master=True),
    "file": lambda: FileStore("store"),
    "hash": HashStore,
}
TIMEOUT = timedelta(seconds=20)


@pytest.mark.slow
def test_it_says_when_logging_rules_out_cuda_graphs(logger, history):
    torch.compiler.reset()
    train = torch.compile(lambda x: logger.log(x + 1), mode="reduce-overhead", fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(5):
            train(torch.tensor(float(step)))
    said = [str(each.message) for each in caught if each.category is AsyncLogWarning]
    assert bool(said) == (torch.__version__ < "2.8")
    assert all("cannot use CUDA graphs" in each and "torch 2.9" in each for each in said)
    assert history()["loss"] == [(step, step + 1) for step in range(5)]


@pytest.mark.parametrize("kind", STORES)
def test_connections_meet_only_those_of_the_same_prefix(kind):
    store = STORES[kind]()
    one, same, other = (
        connect_again(PrefixStore("group", PrefixStore(job, store)), TIMEOUT) for job in "aab"
    )
    one.set("key", "value")
    assert same.get("key") == b"value"
    assert not other.check(["key"])


def test_a_connection_is_not_held_up_by_the_programs_own():
    store = PrefixStore("group", server := STORES["tcp"]())
    ours, timeout = connect_again(store, TIMEOUT), server.timeout
    waiting = threading.Thread(target=store.wait, args=(["go"], TIMEOUT))
    waiting.start()
    waiting.join(0.1)
    ours.set("key", "value")
    assert ours.get("key") == b"value" and waiting.is_alive()
    TCPStore(server.host, server.port).set("group/go", "now")
    waiting.join()
    assert server.timeout == timeout != TIMEOUT
