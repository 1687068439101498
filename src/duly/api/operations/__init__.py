"""Every operation. Each checks what its caller may see, and leaves the work to the CLI's own code."""

from duly.api.operation import OPERATIONS
from duly.api.operations import inbox, jobs, runs, workspace

__all__ = ["OPERATIONS", "inbox", "jobs", "runs", "workspace"]
