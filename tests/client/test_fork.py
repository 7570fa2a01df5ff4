"""A client in a forked process, as in the workers of a `DataLoader`."""

import subprocess
import sys
import textwrap

import pytest

from omni import Engine

START = "import asyncio, multiprocessing, sys, omni\nfork = multiprocessing.get_context('fork')\n"


@pytest.fixture(scope="module")
def server():
    with Engine(backend="fake", stream_window_mb=0.01) as engine:
        yield engine


def printed_by(code, server):
    """In a process of its own, since pytest's has threads that a fork could catch holding a lock."""
    command = [sys.executable, "-c", START + textwrap.dedent(code), server.address]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout.splitlines()


def test_workers_use_their_parents_client_and_leave_it_working(server):
    code = """
        client, waiting = omni.Client(sys.argv[1]), omni.AsyncClient(sys.argv[1])
        running = client.stream("parent", capture=omni.Capture("all"))
        first = next(running)

        def work(prompt):
            with client:
                return client.generate(prompt).token_ids, asyncio.run(waiting.generate(prompt)).token_ids

        with fork.Pool(2, maxtasksperchild=1) as pool:
            print(*pool.map(work, "abc", 1), sep="\\n")
        print(first.token_ids + [token for chunk in running for token in chunk.token_ids])
        print(client.generate("after").token_ids)
    """
    *in_workers, running, after = (server.generate(each).token_ids for each in (*"abc", "parent", "after"))
    assert printed_by(code, server) == [*(str((each, each)) for each in in_workers), str(running), str(after)]


def test_a_request_from_before_the_fork_raises_at_once(server):
    code = """
        client = omni.Client(sys.argv[1])
        stream, results = client.stream("a"), client.map(["a", "b", "c"], max_tokens=2000)
        next(results)

        def read():
            for each in stream, results:
                try:
                    next(each)
                except omni.RequestError as error:
                    print(error, flush=True)

        (worker := fork.Process(target=read)).start()
        worker.join()
        print(len(list(results)), list(stream)[-1].finish_reason)
    """
    *errors, parents = printed_by(code, server)
    assert [("before a fork" in each) for each in errors] == [True, True]
    assert parents == "2 length"
