import inspect

from distributed import Client, Nanny, threadpoolexecutor

from prefect_hpcdask.private import dask as private


def test_a_client_reconnects_through_the_method_that_we_replace():
    assert "await self._reconnect()" in inspect.getsource(Client._handle_report)
    assert inspect.iscoroutinefunction(inspect.unwrap(Client._close))


def test_a_nanny_hears_of_an_exit_through_the_method_that_we_wrap():
    assert "self._on_worker_exit," in inspect.getsource(Nanny._on_worker_exit_sync)
    assert list(inspect.signature(Nanny._on_worker_exit).parameters) == ["self", "exitcode"]


def test_a_thread_knows_whether_it_has_seceded():
    def secede():
        before = private.thread_state.proceed
        threadpoolexecutor.secede()
        return before, private.thread_state.proceed

    with threadpoolexecutor.ThreadPoolExecutor(1) as pool:
        assert pool.submit(secede).result() == (True, False)
