"""The steps and flows that this process has defined, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from celery import Task
from celery.canvas import Signature

from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.graph.contracts import Contract
from duly.graph.semaphores import RunPolicy
from duly.graph.step_policy import StepPolicy

if TYPE_CHECKING:  # Task is generic only in Celery's type stubs
    AnyTask = Task[..., Any]
else:
    AnyTask = Task
AnySignature = Signature[Any]


@dataclass(frozen=True)
class Origin:
    """Where in the user's code something was defined."""

    file: str
    line: int
    at_module_level: bool

    @classmethod
    def of(cls, frame: FrameType) -> Self:
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_locals is frame.f_globals)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class RegisteredTask(AnyTask):
    """What the engine and the worker read from a step or a flow. tasks.py adds the methods."""

    origin: Origin
    chain: Chain  # its canvas, compiled
    run_policy: RunPolicy = RunPolicy()  # the queue, priority and limits of a whole run
    # duly's own steps take shell lines and tools as arguments, so no message may name one.
    is_built_in = False


class RegisteredStep(RegisteredTask):
    function: Callable[..., Any]
    is_async: bool
    bound: bool  # defined with `bind=True`, so the function takes the step as its first argument
    policy: StepPolicy
    contract: Contract
    undo: AnySignature | None
    # For a function flow, if the type of its output depends on its node and not on its annotation.
    load_output: Callable[[Node, bytes], Any] | None = None
    masks_input = False  # it only shows or sends its input, so it gets that with secrets masked


class RegisteredFunction(RegisteredTask):
    """A flow that is a function."""

    function: Callable[..., Any]
    contract: Contract
    rerun: bool  # whether the plain tasks that it performs run again after an interruption


tasks: dict[str, RegisteredTask] = {}


def add(task: RegisteredTask) -> None:
    """A name may be reused only by a module that is reloaded, or from inside a function."""
    other = tasks.get(task.name)
    if (
        other
        and other.origin != task.origin
        and other.origin.at_module_level
        and task.origin.at_module_level
    ):
        raise DefinitionError(
            f"The name {task.name!r} is given twice, at {other.origin} and {task.origin}. "
            "Rename one."
        )
    tasks[task.name] = task


def steps() -> list[RegisteredStep]:
    return [task for task in tasks.values() if isinstance(task, RegisteredStep)]


def flows() -> list[RegisteredTask]:
    return [task for task in tasks.values() if not isinstance(task, RegisteredStep)]


def contract_of(name: str) -> Contract | None:
    task = tasks.get(name)
    return task.contract if isinstance(task, RegisteredStep | RegisteredFunction) else None
