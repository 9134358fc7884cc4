"""The exceptions that flowsim raises, and those that processors raise to steer a job."""

# The note that is added to an exception from an application's `main`.
APP_RAISED = "The application raised this, which ended the run."


class InputError(ValueError):
    """Input that flowsim cannot use. It stops the run, even from inside a processor."""


class BullMQError(Exception):
    """A call that real BullMQ refuses too, with BullMQ's message."""


class DeniedError(BullMQError):
    """A write that Redis turns down, since its memory is full or it has become a replica."""


class NotJson(TypeError):
    """A value that cannot be written as JSON, for which BullMQ throws too."""


class _JobInstruction(Exception):
    """An error with which a processor tells the worker what to do with its job."""

    default_message: str

    def __init__(self, message: str | None = None) -> None:
        super().__init__(self.default_message if message is None else message)


class UnrecoverableError(_JobInstruction, BullMQError):
    """Fails the job at once, whatever attempts it has left."""

    default_message = "bullmq:unrecoverable"


class DelayedError(_JobInstruction):
    """Tells the worker that the processor has called `job.moveToDelayed`."""

    default_message = "bullmq:movedToDelayed"


class WaitingChildrenError(_JobInstruction):
    """Tells the worker that `job.moveToWaitingChildren` has parked the job."""

    default_message = "bullmq:movedToWaitingChildren"


class WaitingError(_JobInstruction):
    """Tells the worker that the processor has called `job.moveToWait`."""

    default_message = "bullmq:movedToWait"


class RateLimitError(_JobInstruction):
    """Puts the job back in its queue without using an attempt, after `queue.rateLimit`.

    As in Node, workers know it by its default message, so give it no other.
    """

    default_message = "bullmq:rateLimitExceeded"
