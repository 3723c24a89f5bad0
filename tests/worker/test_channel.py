"""How a worker ends when the engine's messages do."""

import socket
import subprocess
import sys

import pytest

from impasto.messages import HEADER

READER = "import sys; from impasto.worker.channel import Channel; Channel(int(sys.argv[1])).wait_for_end()"
OF_A_MISSING_MODULE = b"cabsent_package\nSettings\n."


def last_words(sent):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            ours.sendall(sent)
        command = [sys.executable, "-c", READER, str(theirs.fileno())]
        worker = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=120)
    assert worker.returncode == 1
    return worker.stderr


@pytest.mark.slow
def test_a_worker_says_why_it_cannot_read_a_message_and_nothing_when_the_engine_has_gone():
    message = HEADER.pack(len(OF_A_MISSING_MODULE)) + OF_A_MISSING_MODULE
    assert "No module named 'absent_package'" in last_words(message)
    for cut in (3, HEADER.size, HEADER.size + 5):
        assert last_words(message[:cut]) == ""
