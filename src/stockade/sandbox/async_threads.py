"""Calling blocking functions from asyncio, on threads, with defined behavior on cancellation."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")


@cache
def _get_executor() -> ThreadPoolExecutor:
    """Return a dedicated pool, because a few long commands would exhaust the event loop's default pool.

    The pool creates threads only on demand.
    """
    return ThreadPoolExecutor(max_workers=4096, thread_name_prefix="stockade")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_get_executor.cache_clear)  # fork() does not copy the pool's threads.


async def run_shielded(function: Callable[[], object]) -> None:
    """Call `function`, which runs to completion even if the caller is cancelled. Use it for cleanup."""
    await asyncio.shield(asyncio.wrap_future(_get_executor().submit(function)))


async def run_with_cancel_callback(function: Callable[[], T], on_cancel: Callable[[Future[T]], object]) -> T:
    """Call `function`, and return its result.

    A thread cannot be cancelled. If the caller is cancelled after `function` has started, a second thread
    therefore calls `on_cancel` with the future of `function`.
    """
    future = _get_executor().submit(function)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        await run_shielded(lambda: future.cancel() or on_cancel(future))
        raise


async def run_with_rollback(function: Callable[[], T], roll_back: Callable[[T], object]) -> T:
    """Call `function`, and return its result. If the caller is cancelled, pass that result to `roll_back`."""
    return await run_with_cancel_callback(
        function, lambda future: future.exception() or roll_back(future.result())
    )


def run_in_daemon_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Call `function`, which may block for as long as a command runs, on a new daemon thread.

    The interpreter joins the threads of a pool at exit, so a pool thread would prevent the exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=complete_future, args=(future, function), name="stockade", daemon=True).start()
    return asyncio.wrap_future(future)


def complete_future(future: Future[T], function: Callable[[], T]) -> None:
    """Call `function` on this thread, and store its result or exception in `future`."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
