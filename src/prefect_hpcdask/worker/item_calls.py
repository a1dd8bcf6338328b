"""For each item of a batch, a function and arguments that run it and give its value or state."""

import contextvars
import copy
import functools
import inspect
import itertools
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRunPolicy
from prefect.context import AssetContext, FlowRunContext
from prefect.exceptions import UpstreamTaskError
from prefect.utilities.annotations import quote
from prefect.utilities.callables import (
    collapse_variadic_parameters,
    get_parameter_defaults,
    parameters_to_args_kwargs,
)
from prefect.utilities.engine import resolve_inputs_sync

from prefect_hpcdask.calls.task_runs import new_task_run
from prefect_hpcdask.programs.capture import explaining
from prefect_hpcdask.protocol.cells import Blob, Packed, Stated
from prefect_hpcdask.protocol.worker import BatchSpec, PartSpec
from prefect_hpcdask.worker.arguments import Argument, Arguments, Shared
from prefect_hpcdask.worker.attempts import BatchLoop, with_attempts
from prefect_hpcdask.worker.cursor import Cursor
from prefect_hpcdask.worker.decorated import taking_positions
from prefect_hpcdask.worker.engine import run_async_task, run_task
from prefect_hpcdask.worker.not_ready import why_not_ready
from prefect_hpcdask.worker.returned import listing

WAIT_FOR = "(wait_for)"  # no parameter can have this name

ItemCall = tuple[Callable[..., Any], tuple[Any, ...]]


class Hole:
    """Marks where a column's values go among a function's arguments."""

    def __init__(self, name: str) -> None:
        self.name = name


class ItemCalls:
    """Gives, item after item, a function and the arguments with which it runs that item."""

    def __init__(
        self,
        spec: BatchSpec,
        task: Task[..., Any],
        timeout: float | None,
        loader: Arguments,
        cursor: Cursor,
        stack: ExitStack,
    ) -> None:
        self._recipe = spec.recipe
        self._task = task = copy.copy(task)
        self._cursor = cursor
        cursor.thread.will_run(task.fn)
        yields = inspect.isasyncgenfunction(task.fn)
        if yields:
            task.fn = listing(taking_positions(task.fn))
        if task.isasync and spec.recipe.tracked:
            task.fn = explaining(task.fn if yields else taking_positions(task.fn))
        self._timeout = timeout  # which is enforced already
        self._loader = loader
        self._kept: list[Shared] = []
        self._static: tuple[PartSpec, dict[str, Argument]] | None = None
        self._signature = inspect.signature(task.fn).parameters
        defaults = get_parameter_defaults(task.fn)
        self._defaults = {name: Argument(value, False) for name, value in defaults.items()}
        stack.callback(loader.linger, self._kept)
        self._loop = None
        if task.isasync:
            self._loop = stack.enter_context(BatchLoop(with_client=spec.recipe.tracked))
            cursor.thread.cancel_coroutine = self._loop.cancel
        if not spec.recipe.tracked:
            self._attempt = with_attempts(task, self._loop)
        elif not spec.recipe.persist:
            # The default policy would hash every argument, for a key that nothing is stored under.
            task.cache_policy = NO_CACHE

        self._parts: list[Iterator[ItemCall]] = []
        for part in spec.parts:
            count = len(part.indices)
            if direct := self._direct(part):
                function, rows = direct
            else:
                function = self._run_apart
                rows = zip(itertools.repeat(part), range(count))
            self._parts.append(zip(itertools.repeat(function), rows))

    def __iter__(self) -> Iterator[ItemCall]:
        # Made one at a time: a list of 100,000 tuples would set off full garbage collections.
        return itertools.chain.from_iterable(self._parts)

    def _direct(self, part: PartSpec) -> tuple[Callable[..., Any], Any] | None:
        """Bind the arguments once for the whole part, if all that differs is positional."""
        if self._recipe.tracked or part.plain != part.columns.keys() or len(part.indices) == 1:
            return None
        try:
            static = self._static_arguments(part)
            holes = {name: Argument(Hole(name), False) for name in part.columns}
            args, kwargs = self._bind({**static, **holes})
        except Exception:
            return None  # each item will meet the same problem, and report it
        positional = {value.name for value in args if type(value) is Hole}
        if positional != set(part.columns) or any(a.unresolved for a in static.values()):
            return None
        columns = [
            part.columns[value.name] if type(value) is Hole else itertools.repeat(value)
            for value in args
        ]
        function = functools.partial(self._attempt, **kwargs) if kwargs else self._attempt
        return function, zip(*columns, strict=False)

    def _run_apart(self, part: PartSpec, position: int) -> Any:
        """In a context of its own, so that no later item sees the variables that it sets."""
        run = self._run_tracked if self._recipe.tracked else self._run_untracked
        return contextvars.copy_context().run(run, part, position)

    def _run_untracked(self, part: PartSpec, position: int) -> Any:
        arguments = self._item_arguments(part, position)
        unresolved = {name: value for name, (value, pending) in arguments.items() if pending}
        try:
            resolved = resolve_inputs_sync(unresolved)
        except UpstreamTaskError as error:
            why = why_not_ready(self._recipe.name, part, position, str(error))
            return Stated("PENDING", "NotReady", why, None)
        args, kwargs = self._bind(arguments | {k: Argument(v, False) for k, v in resolved.items()})
        return self._attempt(*args, **kwargs)

    def _run_tracked(self, part: PartSpec, position: int) -> Any:
        task, index = self._task, part.indices[position]
        context = FlowRunContext.get()
        assert context
        context.run_results.clear()
        arguments = self._item_arguments(part, position)
        wait_for = arguments.pop(WAIT_FOR, None)
        # Quoted, so that the engine does not walk a value that holds nothing to resolve.
        quoted = {k: v if pending else quote(v) for k, (v, pending) in arguments.items()}
        policy = TaskRunPolicy(
            retries=task.retries,
            retry_delay=task.retry_delay_seconds,
            retry_jitter_factor=task.retry_jitter_factor,
        )
        run = new_task_run(
            self._recipe,
            part.call + index,
            self._recipe.run_name(part.first_index + index, part.call),
            context.flow_run.id if context.flow_run else None,
            part.item_edges[position] if part.item_edges else part.edges,
            task_version=task.version,
            empirical_policy=policy,
        )
        request: dict[str, Any] = {
            "task_run": run,
            "parameters": self._collapse({name: value for name, (value, _) in arguments.items()}),
            "quoted": self._collapse(quoted),
            "wait_for": wait_for.value if wait_for and wait_for.unresolved else None,
        }
        with AssetContext(**pickle.loads(part.assets[position])) if part.assets else nullcontext():
            if self._loop:
                state = self._loop.run(run_async_task(task, self._cursor, **request))
            else:
                state = run_task(task, self._timeout, self._cursor, **request)
        if state.name == "NotReady":
            state.message = why_not_ready(self._recipe.name, part, position, state.message or "")
        return state

    def _item_arguments(self, part: PartSpec, position: int) -> dict[str, Argument]:
        arguments = dict(self._static_arguments(part))
        if self._recipe.tracked and position:
            # A fresh copy of each small value, so that no item sees another's changes to it.
            for name, cell in part.static.items():
                if type(cell) is Packed and type(cell.data) is not Blob and not cell.inputs:
                    arguments[name] = self._loader.load(name, cell)
        for name, column in part.columns.items():
            cell = column[position]
            plain = name in part.plain
            arguments[name] = Argument(cell, False) if plain else self._loader.load(name, cell)
        return arguments

    def _static_arguments(self, part: PartSpec) -> dict[str, Argument]:
        if not self._static or self._static[0] is not part:
            keep = self._kept if part.columns else None
            cells = {**part.static, **({WAIT_FOR: part.wait_for} if part.wait_for else {})}
            self._static = None
            given = {name: self._loader.load(name, cell, keep) for name, cell in cells.items()}
            self._static = part, self._defaults | given
        return self._static[1]

    def _collapse(self, parameters: dict[str, Any]) -> dict[str, Any]:
        if parameters.keys() <= self._signature.keys():
            return parameters
        return collapse_variadic_parameters(self._task.fn, parameters)

    def _bind(self, arguments: dict[str, Argument]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = {name: value for name, (value, _) in arguments.items() if name != WAIT_FOR}
        return parameters_to_args_kwargs(self._task.fn, self._collapse(values))
