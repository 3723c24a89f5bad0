"""Times one customer's requests under another's flood, with and without `--keys-file`."""

import argparse
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.server import Server

_KEYS = ("sk-flood", "sk-quiet")
_ROUNDS = 7


def seconds_of(server: Server, key: str, number: int) -> float:
    body = dict(prompt=f"a red circle {number}", seed=number)
    started = time.perf_counter()
    server.http.post("/v1/images/generations", json=body, headers={"Authorization": f"Bearer {key}"}).raise_for_status()
    return time.perf_counter() - started


def measure(server: Server, clients: int) -> str:
    alone = statistics.median(seconds_of(server, "sk-quiet", number) for number in range(_ROUNDS))
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda number: seconds_of(server, "sk-flood", number), range(3 * clients)))
        rate = 3 * clients / (time.perf_counter() - started)
        stop = threading.Event()

        def flood(number: int) -> None:
            while not stop.is_set():
                seconds_of(server, "sk-flood", number)

        floods = [pool.submit(flood, number) for number in range(clients)]
        time.sleep(2)
        flooded = [seconds_of(server, "sk-quiet", number) for number in range(_ROUNDS)]
        stop.set()
    for each in floods:
        each.result()
    times = f"{alone:.2f} s alone; {statistics.median(flooded):.2f} s under the flood, at worst {max(flooded):.2f}"
    return f"{times}; the flood alone makes {rate:.2f} pictures a second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32, help="of the flood")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "keys.yaml"
        file.write_text("".join(f"{key[3:]}:\n  key: {key}\n" for key in _KEYS))
        for flags in (("--api-key", *_KEYS), ("--keys-file", file)):
            with Server("demo", *flags) as server:
                print(f"{flags[0]}: {measure(server, args.clients)}")


if __name__ == "__main__":
    main()
