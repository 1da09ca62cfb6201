"""Sells a book, then works under a lock.

pip install ./clients/python && python3 examples/python/example.py [STEPS]
"""

import sys

import lockusher

step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 3

with lockusher.Client() as client:
    sale = client.decr_stock("book", 1)
    print(f"sold a book, {sale.remaining} left", flush=True)

    with client.lock("report") as lease:
        for step in range(1, step_count + 1):
            lease.check()
            print(f"step {step} with token {lease.fencing_token}", flush=True)
            lease.lost.wait(0.1)  # Your work. Send the token with each write.
