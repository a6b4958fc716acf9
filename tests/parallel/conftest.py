"""A test with an argument `world` runs on that many ranks at once. Others can call `on_ranks`."""

import inspect

import pytest

from tests.parallel.ranks import Ranks

_idle = {}


def _run(size, function, /, **arguments):
    ranks = _idle.pop(size, None) or Ranks(size)
    try:
        ranks.run(function, arguments)
    except BaseException:
        ranks.close()
        raise
    _idle[size] = ranks


def pytest_pyfunc_call(pyfuncitem):
    if "world" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    _run(arguments["world"], pyfuncitem.function, **arguments)
    return True


@pytest.fixture(params=[2, 4], ids=lambda size: f"{size}ranks")
def world(request):
    return request.param


@pytest.fixture(scope="package", autouse=True)
def on_ranks():
    yield _run
    while _idle:
        _idle.popitem()[1].close()
