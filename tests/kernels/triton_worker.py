"""Triton chooses between its interpreter and its compiler on import, so each gets processes of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def set_environment(variables):
    os.environ.update(variables)


def start_workers(count, **variables):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, initializer=set_environment, initargs=(variables,))
