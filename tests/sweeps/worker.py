"""A user's script, which the tests run in processes of its own."""

import argparse
import os
import signal

import jax
import numpy as np

import mjls_jax as mj

SIZE = 203


def nominal(seed):
    found = mj.solve(mj.random_problem(jax.random.key(seed), horizon=3))
    return found.cost, found.policy.gain, found.success


def main():
    parser = argparse.ArgumentParser()
    for name in ("output", "--directory", "--coordinator", "--signal"):
        parser.add_argument(name)
    for name, default in (("--devices", 1), ("--process", 0), ("--size", SIZE)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if address := options.coordinator:
        jax.distributed.initialize(address, 2, options.process, coordinator_bind_address=address)
    if options.signal:
        send_on_fifth_save(signal.Signals[options.signal])
    np.savez(
        options.output, *mj.sweep(nominal, np.arange(options.size), 4, directory=options.directory)
    )


def send_on_fifth_save(number):
    """Strike while a chunk is half saved."""
    saves, sync = iter(range(SIZE)), os.fsync

    def interrupted(descriptor):
        if next(saves) == 5:
            os.kill(os.getpid(), number)
        sync(descriptor)

    os.fsync = interrupted


if __name__ == "__main__":
    main()
